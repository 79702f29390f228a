//! `/v1/completions`

use flowrig_scheduler::Token;
use flowrig_text::Tokenizer;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::settings::{MAX_CHOICES, MAX_LOGPROBS};
use super::{Api, Lazy};
use crate::fields::Fields;
use crate::{ApiError, Delta, Job, Prompt, ServedModel};

/// OpenAI's, and vLLM's.
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Default)]
pub(crate) struct Completions {
    /// In the tokens of this choice so far.
    characters: usize,
}

#[derive(Serialize)]
struct Logprobs<Top> {
    tokens: Vec<String>,
    /// As wide as the alternatives, with which clients compare them.
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Top,
    text_offset: Vec<usize>,
}

impl Api for Completions {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const STREAMED_OBJECT: &str = "text_completion";

    fn job(model: &ServedModel, fields: &Fields) -> Result<Job, ApiError> {
        let echo = fields.flag("echo", false)?;
        Ok(Job {
            echo,
            max_tokens: fields.count("max_tokens", usize::from(!echo)..=usize::MAX)?,
            default_max_tokens: DEFAULT_MAX_TOKENS,
            logprobs: fields.count("logprobs", 0..=MAX_LOGPROBS)?,
            ..Job::new(model, read_prompts(model, fields)?)
        })
    }

    fn text(delta: &Delta, _: bool) -> (&'static str, Value) {
        ("text", json!(delta.text))
    }

    fn logprobs(&mut self, tokenizer: &Tokenizer, delta: &Delta) -> impl Serialize {
        let text = |id| String::from_utf8_lossy(tokenizer.bytes(id));
        let tokens = || delta.echoed.iter().chain(&delta.tokens);
        let offset = |token: &Token| {
            let begins_character = |byte: &&u8| !(0x80..0xC0).contains(*byte);
            let end = self.characters + tokenizer.bytes(token.id).iter().filter(begins_character).count();
            std::mem::replace(&mut self.characters, end)
        };
        let alternatives = move |token: &Token| {
            let (logprobs, mut by_text) = (token.logprobs.as_ref()?, Map::new());
            // Parts of characters all read as U+FFFD. The likeliest keeps that key.
            for &(id, logprob) in logprobs.top.iter().chain([&(token.id, logprobs.own)]) {
                by_text.entry(text(id)).or_insert(logprob.into());
            }
            Some(by_text)
        };
        Logprobs {
            tokens: tokens().map(|token| text(token.id).into_owned()).collect(),
            token_logprobs: tokens().map(|token| token.logprobs.as_ref().map(|logprobs| logprobs.own.into())).collect(),
            top_logprobs: Lazy(tokens().map(alternatives)),
            text_offset: tokens().map(offset).collect(),
        }
    }
}

/// A text, a list of token ids, or a list of either.
fn read_prompts(model: &ServedModel, fields: &Fields) -> Result<Vec<Prompt>, ApiError> {
    let raw = fields.raw("prompt").ok_or_else(|| ApiError::bad_field("prompt", "is required"))?;
    let first_item = raw.strip_prefix('[').and_then(|items| items.trim_start().chars().next());
    let (texts, token_lists): (Vec<String>, Vec<Vec<u32>>) = match first_item {
        None | Some('"') => (fields.list("prompt")?, Vec::new()),
        Some('[') => (Vec::new(), fields.required("prompt")?),
        Some(_) => (Vec::new(), vec![fields.required("prompt")?]),
    };
    if texts.len() + token_lists.len() > MAX_CHOICES {
        return Err(ApiError::bad_field("prompt", format!("takes at most {MAX_CHOICES} prompts")));
    }
    let add_special_tokens = fields.flag("add_special_tokens", true)?;
    let from_texts = texts.into_iter().map(|text| model.text_prompt(text, add_special_tokens));
    from_texts.chain(token_lists.into_iter().map(|tokens| Ok(Prompt { tokens, text: None }))).collect()
}
