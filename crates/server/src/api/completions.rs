//! OpenAI's `/v1/completions`

use flowrig_scheduler::Token;
use serde::Serialize;
use serde_json::{Map, Value};

use super::Reading;
use super::choices::{self, Lazy, Style};
use super::encoding::read_prompts;
use super::settings::MAX_LOGPROBS;
use crate::fields::Fields;
use crate::{ApiError, Delta, Job, Output, ServedModel};

/// OpenAI's, and vLLM's.
const DEFAULT_MAX_TOKENS: usize = 16;

pub(super) fn read(model: &ServedModel, fields: &Fields) -> Result<Reading, ApiError> {
    fields.refuse(&[("tools", &["[]"])], "needs a chat route")?;
    let echo = fields.flag("echo", false)?;
    let job = Job {
        echo,
        max_tokens: fields.count("max_tokens", usize::from(!echo)..=usize::MAX)?,
        default_max_tokens: DEFAULT_MAX_TOKENS,
        logprobs: fields.count("logprobs", 0..=MAX_LOGPROBS)?,
        ..Job::new(model, read_prompts(model, fields)?)
    };
    choices::read(model, fields, job, Completion::default())
}

#[derive(Clone, Default)]
struct Completion {
    /// In the tokens of this choice so far.
    characters: usize,
    /// How many of those an echoed prompt lacks, such as a start token and a space that the tokenizer has added.
    unechoed: usize,
}

#[derive(Serialize)]
struct Logprobs<Top> {
    tokens: Vec<String>,
    /// As wide as the alternatives, with which clients compare them.
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Top,
    text_offset: Vec<usize>,
}

impl Style for Completion {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const STREAMED_OBJECT: &str = "text_completion";
    const HAS_ONE_PROMPT: bool = false;

    fn text(&mut self, _: &Output, delta: &Delta, _: bool) -> (&'static str, Value) {
        ("text", delta.parts.text().into())
    }

    fn logprobs(&mut self, output: &Output, delta: &Delta) -> impl Serialize {
        let (tokenizer, top) = (&output.model().tokenizer, output.job.logprobs.unwrap_or(0));
        let text = |id| String::from_utf8_lossy(tokenizer.bytes(id));
        let echoed = if output.job.echo { &delta.prompt[..] } else { &[] };
        let tokens = || echoed.iter().chain(&delta.tokens);
        let characters = |token: &Token| tokenizer.bytes(token.id).iter().filter(|byte| **byte >> 6 != 0b10).count();
        if !echoed.is_empty() {
            let shown = output.echo(delta.choice).chars().count();
            self.unechoed = echoed.iter().map(characters).sum::<usize>().saturating_sub(shown);
        }
        let offset = |token: &Token| {
            let end = self.characters + characters(token);
            std::mem::replace(&mut self.characters, end).saturating_sub(self.unechoed)
        };
        let alternatives = move |token: &Token| {
            let (logprobs, mut by_text) = (token.logprobs.as_ref()?, Map::new());
            // Parts of characters all read as U+FFFD. The likeliest keeps that key.
            for &(id, logprob) in logprobs.top.iter().take(top).chain([&(token.id, logprobs.own)]) {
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
