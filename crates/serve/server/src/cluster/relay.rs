//! A request as a router relays it, so that another worker can continue its reply.
//!
//! The worker marks each part of the reply with its token. The next one runs those tokens through the same parsers and
//! writer, and sends only what follows.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Role, Secret, Source, Split, encode, frames};
use crate::{ApiError, Lineage, Tenant};

/// In a request, its value is the length of the [`Handover`], which stands as JSON before the client's body. In the
/// answer, it is the model digest of the worker that writes the reply.
pub const RELAY_HEADER: &str = "flowrig-relay";

/// All that would otherwise differ between two workers' replies, and how far the reply has come.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handover {
    pub id: u128,
    pub created: u64,
    /// For a request that has none.
    pub seed: u64,
    /// The cache of the router's client. The key that the worker gets may be the same for all clients.
    #[serde(default)]
    pub tenant: Tenant,
    #[serde(default)]
    pub lineage: Lineage,
    pub marks: Vec<Mark>,
    /// The digest of the model that has begun the reply. A worker with another one refuses to go on.
    pub model_digest: Option<u64>,
    pub prefill: Option<Referral>,
}

/// A choice's index, its next token, and why that is its last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark(pub(crate) u32, pub(crate) Option<u32>, pub(crate) Option<Halt>);

impl Mark {
    pub fn has_token(&self) -> bool {
        self.1.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Halt {
    StopToken,
    Length,
    /// A stop string, or a parser that has all it wants.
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

    fn verify(self, split: &Arc<Split>) -> Option<Source> {
        if split.options.secret.prove(&[b"referral", self.url.as_bytes()]) != self.proof {
            tracing::warn!("a request names a prefill worker without this worker's cluster secret, so it is not split");
            return None;
        }
        Some(Source { url: self.url, split: Arc::clone(split) })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    /// The text is empty if the reply is not streamed.
    Delta(Mark, String),
    /// The last events, or the whole body.
    End { status: u16, text: String },
}

impl Frame {
    pub(crate) fn to_bytes(&self) -> Bytes {
        let frame = encode(self);
        [&frames::head(frame.len())[..], &frame].concat().into()
    }

    pub fn parse(frame: &[u8]) -> Result<Self, String> {
        postcard::from_bytes(frame).map_err(|error| format!("it sent a damaged frame: {error}"))
    }
}

/// What a job brings from a router, or from the store of responses.
#[derive(Default)]
pub(crate) struct Origin {
    /// The reply's id and time.
    pub name: Option<(u128, u64)>,
    pub marks: Vec<Mark>,
    pub source: Option<Source>,
    pub lineage: Lineage,
}

impl Handover {
    pub(crate) fn parse(json: &[u8]) -> Result<Self, ApiError> {
        serde_json::from_slice(json)
            .map_err(|error| ApiError::bad_request(format!("The `{RELAY_HEADER}` part is not valid: {error}.")))
    }

    pub(crate) fn into_origin(self, split: Option<&Arc<Split>>) -> Origin {
        let split = split.filter(|split| split.options.role == Role::Decode);
        let source = self.prefill.zip(split).and_then(|(referral, split)| referral.verify(split));
        Origin { name: Some((self.id, self.created)), marks: self.marks, source, lineage: self.lineage }
    }
}
