//! How a router relays a request, so that another worker can continue the reply if the first is lost.
//!
//! Workers write all replies. A worker sends each piece of text with a [`Mark`] that holds its token. After a failover,
//! the next worker gets the marks so far, runs their tokens through the same parsers and writer, drops that text, and
//! sends what follows. So a router knows no API's format, and the state of a reply is never serialized.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Secret, frames};
use crate::{ApiError, Lineage, Tenant};

/// The header that marks a relayed request and its answer. In the request, its value is the length of the [`Handover`],
/// which stands as JSON before the client's body. In the answer, it is the worker's [`super::Card::model_digest`].
pub const RELAY_HEADER: &str = "flowrig-relay";
/// This header of a relayed answer holds a digest of the prompt's pictures, as the worker has read and processed them.
pub const PICTURES_HEADER: &str = "flowrig-pictures";

/// What a router sends to a worker along with a request. It fixes everything that would otherwise differ between two
/// workers' replies, and says how far the reply has come.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handover {
    pub id: u128,
    pub created: u64,
    /// This applies to a request that has no seed of its own.
    pub seed: u64,
    /// This is the tenant of the router's client. The API key that the worker gets may be the same for all clients.
    #[serde(default)]
    pub tenant: Tenant,
    #[serde(default)]
    pub lineage: Lineage,
    pub marks: Vec<Mark>,
    /// This is the digest of the model that has begun the reply. A worker with another one refuses to go on.
    pub model_digest: Option<u64>,
    /// This is the [`PICTURES_HEADER`] of the worker that has begun the reply. A worker that gets other pictures from
    /// the request, as when a URL's content has changed, refuses to go on with a 409.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pictures_digest: Option<u64>,
    pub prefill: Option<Referral>,
}

/// The record of one token of a reply: the index of the choice, the token, and why the choice ends there, if it does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark(pub u32, pub Option<u32>, pub Option<Halt>);

/// The reason why a choice ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Halt {
    StopToken,
    Length,
    /// The server has ended the choice: it has reached a stop string or a repetition, or its parser would drop all
    /// further text.
    Text,
}

/// A prefill worker's address, with the proof that a router has chosen it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Referral {
    url: String,
    proof: [u8; 32],
}

impl Referral {
    pub fn new(url: &str, secret: &Secret) -> Self {
        Self { url: url.into(), proof: secret.prove(&[b"referral", url.as_bytes()]).into() }
    }

    /// Returns the address, unless the referral was made without `secret`.
    pub fn verify(self, secret: &Secret) -> Option<String> {
        (secret.prove(&[b"referral", self.url.as_bytes()]) == self.proof).then_some(self.url)
    }
}

/// One frame of a worker's answer to a relayed request.
#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    /// This holds the events for one token. They are empty if the reply is not streamed.
    Delta(Mark, String),
    /// This holds the last events of a stream, or else the whole body.
    End { status: u16, text: String },
}

impl Frame {
    pub fn to_bytes(&self) -> Bytes {
        let frame = postcard::to_stdvec(self).expect("its lengths are known");
        [&frames::head(frame.len())[..], &frame].concat().into()
    }

    pub fn parse(frame: &[u8]) -> Result<Self, String> {
        postcard::from_bytes(frame).map_err(|error| format!("it sent a damaged frame: {error}"))
    }
}

impl Handover {
    pub fn parse(json: &[u8]) -> Result<Self, ApiError> {
        serde_json::from_slice(json)
            .map_err(|error| ApiError::bad_request(format!("The `{RELAY_HEADER}` part is not valid: {error}.")))
    }
}
