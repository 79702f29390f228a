//! The one internal request of all pooling routes, and its translation into the engine's prompts.

use std::fmt::Display;

use flowrig_protocol::ApiError;
use flowrig_scheduler::Pooling;

use super::Pooler;
use super::finishing::Finishing;
use super::pairs::Pairs;
use super::texts::Texts;
use crate::ServedModel;
use crate::job::MAX_PROMPT_TOKENS;
use crate::model::Side;

/// A job may have this much text, in which a query counts once for each of its documents.
pub(super) const MAX_TEXT_BYTES: usize = 64 << 20;

pub struct PoolingJob {
    pub(super) inputs: Inputs,
    pub(super) finishing: Finishing,
    pub(super) cache_salt: String,
    pub(super) priority: i64,
}

pub(super) enum Inputs {
    /// Each text gives one result.
    Texts(Texts),
    /// A cross-encoder scores each document together with its query.
    Pairs(Pairs),
    /// An embedder scores each document by the cosine of its embedding and its query's.
    Cosines { queries: Texts, documents: Texts },
}

pub(super) struct PooledPrompt {
    pub tokens: Vec<u32>,
    pub pooling: Pooling,
}

/// How many tokens a prompt or a part of it may have, and what becomes of a longer one.
#[derive(Clone, Copy)]
pub(super) struct Length {
    pub limit: usize,
    /// This side of a longer text is cut off. With `None`, the text is refused.
    pub cut: Option<Side>,
    /// The refusal ends with this, which says how the route is asked to truncate.
    pub remedy: &'static str,
}

/// Which of a request's inputs an error is about.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub field: &'static str,
    pub index: usize,
}

impl Place {
    /// `problem` continues a sentence that begins with the input.
    pub fn error(self, problem: impl Display) -> ApiError {
        ApiError::bad_field(self.field, format_args!("at [{}] {problem}", self.index))
    }
}

impl Length {
    pub fn refusal(self, place: Place) -> ApiError {
        let Self { limit, remedy, .. } = self;
        place.error(format_args!("makes a prompt of more than {limit} tokens, which is the limit; {remedy}"))
    }

    /// Returns how many tokens are left for text, beside those that every prompt has.
    pub fn room_beside(self, fixed: usize, place: Place) -> Result<usize, ApiError> {
        let room = self.limit.checked_sub(fixed).filter(|&room| room > 0);
        room.ok_or_else(|| place.error(format_args!("cannot be cut to fit a prompt of {} tokens", self.limit)))
    }
}

impl PoolingJob {
    pub(super) fn prompt_count(&self) -> usize {
        match &self.inputs {
            Inputs::Texts(texts) => texts.items.len(),
            Inputs::Pairs(pairs) => pairs.documents.len(),
            Inputs::Cosines { queries, documents } => queries.items.len() + documents.items.len(),
        }
    }

    /// Returns how much text has to be tokenized.
    pub(super) fn text_bytes(&self) -> usize {
        match &self.inputs {
            Inputs::Texts(texts) => texts.bytes(),
            Inputs::Pairs(pairs) => pairs.bytes(),
            Inputs::Cosines { queries, documents } => queries.bytes() + documents.bytes(),
        }
    }

    /// Tokenizes the inputs in their order, and hands each prompt to `take` as soon as it is ready.
    pub(super) fn tokenize(
        self,
        model: &ServedModel,
        mut take: impl FnMut(PooledPrompt) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let mut total = 0;
        let mut checked = |place: Place, prompt: PooledPrompt| {
            total += prompt.tokens.len();
            if total > MAX_PROMPT_TOKENS {
                return Err(place.error(format_args!("brings the request above {MAX_PROMPT_TOKENS} tokens; split it")));
            }
            if prompt.tokens.is_empty() {
                return Err(place.error("is empty"));
            }
            model.limits.check_tokens(&prompt.tokens).map_err(|refusal| {
                place.error(format_args!("is not valid: {}", refusal.to_string().trim_end_matches('.')))
            })?;
            take(prompt)
        };
        match self.inputs {
            Inputs::Texts(texts) => texts.tokenize(model, &mut checked),
            Inputs::Pairs(pairs) => pairs.tokenize(model, &mut checked),
            Inputs::Cosines { queries, documents } => {
                queries.tokenize(model, &mut checked)?;
                documents.tokenize(model, &mut checked)
            }
        }
    }

    /// Checks all that starting the job would, and returns its prompt tokens.
    pub fn check(self, model: &ServedModel) -> Result<usize, ApiError> {
        let mut tokens = 0;
        self.tokenize(model, |prompt| {
            tokens += prompt.tokens.len();
            Ok(())
        })?;
        Ok(tokens)
    }
}

pub(super) fn pooler(model: &ServedModel) -> &Pooler {
    model.pooler.as_ref().expect("only a pooling model has such jobs")
}
