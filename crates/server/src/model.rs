//! A running model, with what turns text into its prompts.

use flowrig_engine::Engine;
use flowrig_text::{ChatTemplate, Tokenizer};
use serde_json::{Map, Value};

use crate::{ApiError, GenerationDefaults};

pub struct ServedModel {
    pub name: String,
    pub tokenizer: Tokenizer,
    /// Or why there is none.
    pub template: Result<ChatTemplate, String>,
    pub defaults: GenerationDefaults,
    pub engine: Engine,
}

pub struct Prompt {
    pub(crate) tokens: Vec<u32>,
    /// `None` if the caller sent tokens.
    pub(crate) text: Option<String>,
}

impl ServedModel {
    /// Takes time in proportion to the text.
    pub(crate) fn text_prompt(&self, text: String, add_special_tokens: bool) -> Result<Prompt, ApiError> {
        let limit = self.engine.limits().max_model_len;
        let too_long = |count: String| {
            ApiError::bad_request(format!(
                "This model's maximum context length is {limit} tokens, but the prompt has {count} tokens. Shorten it."
            ))
        };
        let failed = |error| ApiError::bad_request(format!("The prompt could not be tokenized: {error}."));
        if let Some(count) = self.tokenizer.far_exceeds(&text, limit).map_err(failed)? {
            return Err(too_long(format!("at least {count}")));
        }
        let tokens = self.tokenizer.encode(&text, add_special_tokens).map_err(failed)?;
        if tokens.len() > limit {
            return Err(too_long(tokens.len().to_string()));
        }
        Ok(Prompt { tokens, text: Some(text) })
    }

    /// `variables` go to the chat template. Takes time in proportion to the messages.
    pub fn chat_prompt(
        &self,
        messages: Vec<Value>,
        mut variables: Map<String, Value>,
        add_special_tokens: bool,
    ) -> Result<Prompt, ApiError> {
        let template = self.template.as_ref().map_err(|reason| {
            ApiError::bad_request(format!("This model cannot chat: {reason}. Use /v1/completions instead."))
        })?;
        variables.entry("add_generation_prompt").or_insert(true.into());
        let text = template.render(messages, variables);
        let text = text.map_err(|error| {
            ApiError::bad_field("messages", format!("could not be rendered by the chat template: {error}"))
        })?;
        self.text_prompt(text, add_special_tokens)
    }
}
