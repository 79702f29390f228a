//! What turns text into a model's prompts. It needs no weights.

use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use flowrig_scheduler::{Limits, Refusal};
use flowrig_text::{Dialect, Grammars, Tokenizer};
use serde_json::{Map, Value};

use crate::{ApiError, GenerationDefaults};

pub struct ServedModel {
    /// Requests may use any, and replies use the first.
    pub names: Vec<String>,
    /// Where it was loaded from.
    pub root: String,
    /// The `system_fingerprint` of its replies. It is empty until the weights are loaded.
    pub fingerprint: String,
    pub tokenizer: Arc<Tokenizer>,
    /// Such as `bos_token`.
    pub special_tokens: Map<String, Value>,
    /// The BOS token that every chat prompt must begin with, even if the template does not write it.
    pub chat_bos: Option<u32>,
    pub template_source: Option<String>,
    /// For the template, unless a request sets them.
    pub template_variables: Map<String, Value>,
    /// Or why there is none.
    pub dialect: Result<Dialect, String>,
    pub defaults: GenerationDefaults,
    pub limits: Limits,
    /// Built on first use, since that takes longer than the rest of a start.
    pub grammars: OnceLock<Result<Grammars, String>>,
}

pub(crate) struct Prompt {
    pub tokens: Vec<u32>,
    /// `None` if the caller sent tokens.
    pub text: Option<String>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Encoding {
    pub add_special_tokens: bool,
    /// This token is put first, unless the text already begins with it.
    pub bos: Option<u32>,
    pub keep_last: Option<usize>,
    /// The tokens will not be run, so they may exceed the context.
    pub only_counts: bool,
}

/// Tokenizing takes hundreds of times a text's size in memory.
const MAX_COUNTED_TOKENS: usize = 1 << 18;

impl Prompt {
    pub fn keeping_last(mut self, count: Option<usize>) -> Self {
        if let Some(excess @ 1..) = count.map(|count| self.tokens.len().saturating_sub(count)) {
            self.tokens.drain(..excess);
            self.text = None;
        }
        self
    }
}

impl ServedModel {
    pub fn name(&self) -> &str {
        &self.names[0]
    }

    pub(crate) fn check_name(&self, name: &str) -> Result<(), ApiError> {
        if self.names.iter().any(|known| known == name) {
            return Ok(());
        }
        let message = format!("The model `{name}` does not exist. This server has `{}`.", self.names.join("`, `"));
        Err(ApiError::new(StatusCode::NOT_FOUND, message))
    }

    /// Takes time in proportion to the text.
    pub(crate) fn text_prompt(&self, text: String, encoding: Encoding) -> Result<Prompt, ApiError> {
        let failed = |error| ApiError::bad_request(format!("The prompt could not be tokenized: {error}."));
        let limit = self.limits.max_model_len;
        let tokens = match encoding.keep_last {
            Some(count) => self.tokenizer.encode_end(&text, encoding.add_special_tokens, count),
            None => {
                let most = if encoding.only_counts { MAX_COUNTED_TOKENS.max(2 * limit) } else { limit };
                if let Some(prompt) = self.tokenizer.far_exceeds(&text, most).map_err(failed)? {
                    return Err(Refusal::PromptLength { prompt, limit }.into());
                }
                self.tokenizer.encode(&text, encoding.add_special_tokens)
            }
        };
        let tokens = self.tokenizer.with_bos(tokens.map_err(failed)?, encoding.bos);
        let prompt = Prompt { tokens, text: Some(text) }.keeping_last(encoding.keep_last);
        if prompt.tokens.len() > limit && !encoding.only_counts {
            return Err(Refusal::PromptLength { prompt: prompt.tokens.len(), limit }.into());
        }
        Ok(prompt)
    }

    pub(crate) fn grammars(&self) -> Result<&Grammars, String> {
        let grammars = self
            .grammars
            .get_or_init(|| Grammars::new(&self.tokenizer, self.limits.vocab_size, &self.defaults.end_tokens));
        grammars.as_ref().map_err(String::clone)
    }
}
