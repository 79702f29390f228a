//! What a caller asks for, and what it is told.

use std::sync::Arc;

use bytes::Bytes;

use crate::{BannedRuns, PlacedCrop, Sampling, Token};

/// One sequence to generate.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    /// The crops of the prompt's pictures, in their order.
    pub crops: Vec<PlacedCrop>,
    /// With this, the request gives one [`Event::Pooled`], and no tokens.
    pub pooling: Option<Pooling>,
    /// Tokens that this request has already produced elsewhere. They count as output, and are not reported again.
    pub generated: Vec<u32>,
    /// The most output tokens. With zero, the request only scores or exports its prompt.
    pub max_tokens: usize,
    pub stop_tokens: Vec<u32>,
    /// No stop token is sampled before the output has this many tokens.
    pub min_tokens: usize,
    pub banned_runs: Arc<BannedRuns>,
    pub sampling: Arc<Sampling>,
    /// Asks for each output token's log-probability, with this many of the likeliest alternatives.
    pub logprobs: Option<usize>,
    /// With `logprobs`, each output token also gets the log-probabilities of these tokens.
    pub logprob_ids: Arc<[u32]>,
    /// Asks for the log-probability of each prompt token after the first, with this many alternatives.
    pub prompt_logprobs: Option<usize>,
    /// Requests share cached prefixes only if their salts are equal.
    pub cache_salt: String,
    /// The position in a chat's prompt at which the reply to the user's last message begins, or zero. The next turn's
    /// template may rewrite all that follows, so a model with states keeps a snapshot there.
    pub turn_start: usize,
    /// Whether the caller may retract this request's samples. That takes a second state slot.
    pub may_retract: bool,
    pub claim: Claim,
    pub transfer: Transfer,
}

/// How a request's prompt is pooled, as far as that differs between the requests of one model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pooling {
    /// A mean or a maximum leaves out the positions before this, such as those of an instruction.
    pub first: usize,
    /// If a cross-encoder is given two texts, this is the position from which tokens have the second type.
    pub second_text: Option<usize>,
}

/// A request's part in split serving.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transfer {
    #[default]
    None,
    /// The request waits for another worker to send its prompt's cache contents, if at least `min_tokens` of its known
    /// tokens are not cached when it starts.
    Import { min_tokens: usize },
    /// The request reports its prompt's cache contents, from the block that holds `start`. It must not ask for tokens
    /// or scores.
    Export { start: usize },
}

/// What decides a request's place in the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    /// The client that sent the request. Clients with waiting requests get equal shares of the computed tokens.
    pub client: u32,
    /// A lower number runs first.
    pub priority: i64,
    /// The request's index among the requests that were submitted together.
    pub sibling: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The request has left the queue for the first time.
    Started { cached_tokens: usize },
    /// The request waits for the cache contents from this position on, until they have come or the import is ended.
    Importing { start: usize },
    /// The next bytes of the request's export.
    Exported(Bytes),
    /// The next prompt token with its log-probabilities, starting from the second.
    Scored(Token),
    /// The next output token. The last comes with the reason why it is the last.
    Sampled(Token, Option<Finish>),
    /// The model's output for the whole prompt, before any normalisation or activation. It ends the request.
    Pooled(Vec<f32>),
    /// The request has ended without a further token.
    Finished(Finish),
}

impl Event {
    /// Returns why the request has ended, if it has. Each request gets exactly one such event, and none after it.
    pub fn finish(&self) -> Option<Finish> {
        match *self {
            Self::Sampled(_, finish) => finish,
            Self::Pooled(_) => Some(Finish::Length),
            Self::Finished(finish) => Some(finish),
            Self::Started { .. } | Self::Importing { .. } | Self::Exported(_) | Self::Scored(_) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    StopToken,
    Length,
    Cancelled,
    /// The model's output was NaN or infinite.
    NotFinite,
}
