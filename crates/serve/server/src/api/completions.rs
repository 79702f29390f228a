//! Reads and writes OpenAI's `/v1/completions`.

use std::sync::Arc;

use flowrig_protocol::{ApiError, Fields};
use flowrig_scheduler::Token;
use flowrig_text::{Syntax, Thought};
use serde::Serialize;
use serde_json::{Map, Value};

use super::choices::{self, ChoiceFormat, Lazy};
use super::encoding::read_prompts;
use super::logprobs::{self, Spelling};
use super::writer::ParsedRequest;
use crate::{Delta, Job, Output, ServedModel};

/// OpenAI and vLLM have this default too.
const DEFAULT_MAX_TOKENS: usize = 16;
/// This many of the last tokens, shared among the prompts, are decoded to see whether a prompt ends inside a thought,
/// which a thinking budget must know.
const THOUGHT_SEARCH_TOKENS: usize = 1 << 19;

pub(super) fn read(model: &ServedModel, fields: &Fields) -> Result<ParsedRequest, ApiError> {
    fields.refuse(&[("tools", &["[]"])], "needs a chat route")?;
    let echo = fields.flag("echo", false)?;
    let job = Job {
        echo,
        max_tokens: fields.count("max_tokens", usize::from(!echo)..=usize::MAX)?,
        default_max_tokens: DEFAULT_MAX_TOKENS,
        logprobs: logprobs::read_count(model, fields, "logprobs")?,
        ..Job::new(model, read_prompts(model, fields)?)
    };
    let (mut job, writer) = choices::read(model, fields, job, Completion::default())?;
    if let (Some(budget), Ok(dialect)) = (&mut job.thinking_budget, &model.dialect) {
        let mut thoughts = job.prompts.iter().map(|prompt| {
            let end = &prompt.tokens[prompt.tokens.len().saturating_sub(THOUGHT_SEARCH_TOKENS / job.prompts.len())..];
            dialect.thought(&model.tokenizer, end, "")
        });
        let thought = thoughts.next().unwrap_or(Thought::None);
        if thoughts.any(|other| other != thought) {
            let problem = "needs all prompts to end alike: before, inside or after a thought; split the request";
            return Err(ApiError::bad_field(budget.field, problem));
        }
        budget.syntax = Arc::new(Syntax { thought, format: dialect.tool_format, ..Syntax::default() });
    }
    Ok((job, writer))
}

#[derive(Clone, Default)]
struct Completion {
    /// This counts the characters in the choice's tokens so far, for `text_offset`.
    characters: usize,
    /// An echoed prompt lacks this many of those characters, such as a start token and a space that the tokenizer has
    /// added.
    hidden_characters: usize,
}

#[derive(Serialize)]
struct Logprobs<Top> {
    tokens: Vec<String>,
    /// These are `f64` like the alternatives, since clients compare the two.
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Top,
    text_offset: Vec<usize>,
}

impl ChoiceFormat for Completion {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const STREAMED_OBJECT: &str = "text_completion";
    const HAS_ONE_PROMPT: bool = false;

    fn text(&mut self, _: &Output, delta: &Delta, _: bool) -> (&'static str, Value) {
        ("text", delta.parts.text().into())
    }

    fn skip(&mut self, output: &Output, delta: &Delta) {
        if output.job.logprobs.is_some() {
            self.logprobs(output, delta, Spelling::Text);
        }
    }

    fn echo_bytes(&self, model: &ServedModel, job: &Job) -> usize {
        let echoed = job.prompts.iter().filter(|_| job.echo).flat_map(|prompt| &prompt.tokens);
        echoed.map(|&id| model.tokenizer.bytes(id).len()).sum()
    }

    fn logprobs(&mut self, output: &Output, delta: &Delta, spelling: Spelling) -> impl Serialize {
        let tokenizer = &output.model().tokenizer;
        let text = move |id| spelling.of(output, id);
        let echoed = if output.job.echo { &delta.prompt[..] } else { &[] };
        let tokens = || echoed.iter().chain(&delta.tokens);
        let characters = |token: &Token| tokenizer.bytes(token.id).iter().filter(|byte| **byte >> 6 != 0b10).count();
        if !echoed.is_empty() {
            let shown = output.echo(delta.choice).chars().count();
            self.hidden_characters = echoed.iter().map(characters).sum::<usize>().saturating_sub(shown);
        }
        let offset = |token: &Token| {
            let end = self.characters + characters(token);
            std::mem::replace(&mut self.characters, end).saturating_sub(self.hidden_characters)
        };
        let alternatives = move |(index, token): (usize, &Token)| {
            // An echoed token may have more alternatives, which `prompt_logprobs` has asked for.
            let top = output.job.logprobs.filter(|_| index < echoed.len()).unwrap_or(usize::MAX);
            let logprobs = token.logprobs.as_ref()?;
            let mut by_text = Map::new();
            // Parts of characters all read as U+FFFD. The likeliest keeps that key.
            for &(id, logprob) in logprobs.top.iter().take(top).chain([&(token.id, logprobs.own)]) {
                by_text.entry(text(id)).or_insert(logprob.into());
            }
            Some(by_text)
        };
        Logprobs {
            tokens: tokens().map(|token| text(token.id).into_owned()).collect(),
            token_logprobs: tokens().map(|token| token.logprobs.as_ref().map(|logprobs| logprobs.own.into())).collect(),
            top_logprobs: Lazy(tokens().enumerate().map(alternatives)),
            text_offset: tokens().map(offset).collect(),
        }
    }
}
