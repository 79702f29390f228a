//! The text side of a served model: its names, tokenizer, chat template and limits. It needs no weights.

use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use flowrig_media::Pictures;
use flowrig_protocol::ApiError;
use flowrig_scheduler::{Limits, Refusal};
use flowrig_text::{Dialect, EncodeError, Grammars, PromptText, Tokenizer, TokenizerBudget};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::from_refusal;
use crate::{ChatSampling, GenerationDefaults, Pooler};

pub struct ServedModel {
    /// A request may use any of these names, and replies use the first.
    pub names: Vec<String>,
    /// This is the hub id or path that the model was loaded from.
    pub root: String,
    /// This is the `system_fingerprint` of its replies. It is empty until the weights are loaded.
    pub fingerprint: String,
    pub tokenizer: Arc<Tokenizer>,
    /// These are the named tokens of the tokenizer's config, such as `bos_token`.
    pub special_tokens: Map<String, Value>,
    /// Every chat prompt begins with this BOS token, even if the template does not write it.
    pub chat_bos: Option<u32>,
    pub template_source: Option<String>,
    /// The chat template gets these variables, unless a request sets them.
    pub template_variables: Map<String, Value>,
    /// This holds the compiled chat template and the formats of tool calls and thoughts, or the reason why the model
    /// cannot chat.
    pub dialect: Result<Dialect, String>,
    pub defaults: GenerationDefaults,
    pub chat_sampling: Option<ChatSampling>,
    /// A model that has this embeds or classifies its prompts, and generates nothing.
    pub pooler: Option<Pooler>,
    /// This holds the processor of pictures, or the reason why the model takes none.
    pub pictures: Result<Arc<Pictures>, String>,
    pub limits: Limits,
    /// The grammar compiler is built on first use, since that takes longer than the rest of a start.
    pub grammars: OnceLock<Result<Grammars, String>>,
}

pub(crate) struct Prompt {
    pub tokens: Vec<u32>,
    /// This is `None` if the caller sent token ids, or the prompt was truncated.
    pub text: Option<String>,
}

/// How a prompt's text becomes tokens.
#[derive(Clone, Copy, Default)]
pub(crate) struct Encoding {
    pub add_special_tokens: bool,
    /// This token is put first, unless the text already begins with it.
    pub bos: Option<u32>,
    /// A longer prompt is truncated to this many tokens.
    pub truncate_to: Option<usize>,
    /// This side loses tokens. It is the left one unless the request names a side.
    pub truncation_side: Option<Side>,
    /// If this is set, the tokens will not be run, so they may exceed the context.
    pub only_counts: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Side {
    Left,
    Right,
}

impl Encoding {
    /// Joins a prompt's tokens and the special tokens around them, and truncates the whole. As in vLLM, a request that
    /// names a side keeps those special tokens.
    pub fn truncated(self, before: &[u32], tokens: &[u32], after: &[u32]) -> Vec<u32> {
        let keep = |tokens: &[u32], count: usize| match self.truncation_side {
            Some(Side::Right) => tokens[..count.min(tokens.len())].to_vec(),
            Some(Side::Left) | None => tokens[tokens.len().saturating_sub(count)..].to_vec(),
        };
        let count = self.truncate_to.unwrap_or(usize::MAX);
        match count.checked_sub(before.len() + after.len()).filter(|_| self.truncation_side.is_some()) {
            Some(room) => [before, &keep(tokens, room), after].concat(),
            None => keep(&[before, tokens, after].concat(), count),
        }
    }
}

pub(crate) fn untokenizable(error: EncodeError) -> ApiError {
    ApiError::bad_request(format!("The prompt could not be tokenized: {error}."))
}

impl ServedModel {
    /// Returns a banned run of one token for each that the generation config suppresses.
    pub(crate) fn suppressed_runs(&self) -> impl Iterator<Item = Vec<u32>> {
        let runs = self.defaults.suppressed_tokens.iter().map(|&token| vec![token]);
        runs.filter(|run| self.limits.check_tokens(run).is_ok())
    }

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

    /// Returns how many tokens of a prompt fit beside the reply that a request with this `max_tokens` can get.
    pub(crate) fn room_for_prompt(&self, max_tokens: Option<usize>) -> usize {
        let reply = max_tokens.unwrap_or(1).min(self.defaults.max_tokens_cap.unwrap_or(usize::MAX));
        self.limits.max_sequence_len().saturating_sub(reply).max(1)
    }

    /// Returns how much work the tokenizer may do for all the prompts of one request.
    pub(crate) fn tokenizer_budget(&self) -> TokenizerBudget {
        TokenizerBudget::for_context(self.limits.max_model_len)
    }

    /// Tokenizes only as much of a text as the prompt keeps, or as shows that it is too long.
    pub(crate) fn text_prompt(
        &self,
        text: PromptText,
        encoding: Encoding,
        budget: &mut TokenizerBudget,
    ) -> Result<Prompt, ApiError> {
        let limit = if encoding.only_counts { usize::MAX } else { self.limits.max_model_len };
        let text_tokens = match (encoding.truncate_to, encoding.truncation_side) {
            (Some(count), Some(Side::Left) | None) => self.tokenizer.encode_end(&text, count, budget),
            (count, _) => self.tokenizer.encode_start(&text, count.unwrap_or(limit), budget),
        };
        let text_tokens = text_tokens.map_err(untokenizable)?;
        let (before, after) = self.tokens_around(&text_tokens, &encoding);
        let tokens = encoding.truncated(before, &text_tokens, after);
        if tokens.len() > limit {
            return Err(from_refusal(Refusal::PromptLength { prompt: tokens.len(), limit }));
        }
        let is_whole = tokens.len() == before.len() + text_tokens.len() + after.len();
        Ok(Prompt { tokens, text: is_whole.then(|| text.into()) })
    }

    /// Returns the special tokens that go before and after those of a prompt's text.
    pub(crate) fn tokens_around<'a>(&'a self, tokens: &[u32], encoding: &'a Encoding) -> (&'a [u32], &'a [u32]) {
        let (before, after) =
            if encoding.add_special_tokens { self.tokenizer.special_tokens_around(tokens) } else { Default::default() };
        let needs_bos = encoding.bos.is_some_and(|bos| before.is_empty() && !self.tokenizer.begins_with(tokens, bos));
        (if needs_bos { encoding.bos.as_slice() } else { before }, after)
    }

    pub(crate) fn grammars(&self) -> Result<&Grammars, String> {
        let grammars = self
            .grammars
            .get_or_init(|| Grammars::new(&self.tokenizer, self.limits.vocab_size, &self.defaults.end_tokens));
        grammars.as_ref().map_err(String::clone)
    }
}
