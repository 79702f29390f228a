//! Reads the fields that ask for logprobs, and writes the tokens in a list of logprobs as text or as ids.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use flowrig_protocol::{ApiError, Fields};
use flowrig_scheduler::Token;

use crate::{Job, Output, ServedModel};

/// `logprob_token_ids` may have this many ids, as in vLLM.
const MAX_LOGPROB_IDS: usize = 256;

/// Reads a number of alternatives. As in vLLM, -1 asks for the whole vocabulary.
pub(super) fn read_count(model: &ServedModel, fields: &Fields, name: &'static str) -> Result<Option<usize>, ApiError> {
    let vocab_size = model.limits.vocab_size;
    let count = if fields.raw(name) == Some("-1") { Some(vocab_size) } else { fields.count(name, 0..=usize::MAX)? };
    match (count, model.defaults.max_logprobs) {
        (Some(count), most) if count > most => {
            let problem = format!("asks for {count} alternatives, but the server's --max-logprobs is {most}");
            Err(ApiError::bad_field(name, problem))
        }
        _ => Ok(count.map(|count| count.min(vocab_size))),
    }
}

/// Reads `logprob_token_ids` into a job that already has its `logprobs` and `max_tokens`.
pub(super) fn read_ids(model: &ServedModel, fields: &Fields, job: &Job) -> Result<Arc<[u32]>, ApiError> {
    let refuse = |problem: &str| Err(ApiError::bad_field("logprob_token_ids", problem));
    let mut ids: Vec<u32> = fields.tree("logprob_token_ids")?.unwrap_or_default();
    if ids.len() > MAX_LOGPROB_IDS || model.limits.check_tokens(&ids).is_err() {
        return refuse(&format!("takes at most {MAX_LOGPROB_IDS} ids below {}", model.limits.vocab_size));
    }
    if !ids.is_empty() && job.logprobs.is_none() {
        return refuse("needs `logprobs` to be set");
    }
    if !ids.is_empty() && job.max_tokens == Some(0) {
        return refuse("applies to output tokens, so it needs `max_tokens` to be at least 1");
    }
    let mut seen = HashSet::new();
    ids.retain(|&id| seen.insert(id));
    Ok(ids.into())
}

#[derive(Clone, Copy)]
pub(super) enum Spelling {
    Text,
    /// A token is spelled `token_id:N`, which tells apart those that are only parts of characters.
    Id,
}

impl Spelling {
    pub fn read(model: &ServedModel, fields: &Fields) -> Result<Self, ApiError> {
        let as_ids = fields.flag("return_tokens_as_token_ids", model.defaults.returns_tokens_as_ids)?;
        Ok(if as_ids { Self::Id } else { Self::Text })
    }

    pub fn of(self, output: &Output, id: u32) -> Cow<'_, str> {
        match self {
            Self::Text => String::from_utf8_lossy(output.model().tokenizer.bytes(id)),
            Self::Id => format!("token_id:{id}").into(),
        }
    }
}

/// Returns the ids and log-probabilities that a chat lists beside an output token. As in vLLM, the list for
/// `logprob_token_ids` begins with the token itself.
pub(super) fn alternatives<'a>(job: &Job, token: &'a Token) -> impl Iterator<Item = (u32, f32)> + use<'a> {
    let own = token.logprobs.as_ref().filter(|_| !job.logprob_ids.is_empty()).map(|logprobs| (token.id, logprobs.own));
    let top = token.logprobs.iter().flat_map(|logprobs| &logprobs.top).copied();
    own.into_iter().chain(top.filter(move |&(id, _)| own.is_none() || id != token.id))
}
