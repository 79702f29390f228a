//! Reads and writes what chat and text completions have in common: a list of choices, and the usage.

use std::collections::BTreeMap;

use flowrig_protocol::events::{DONE, event};
use flowrig_protocol::fields::MAX_CHOICES;
use flowrig_protocol::{ApiError, Fields, Route};
use flowrig_scheduler::Token;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::logprobs::{self, Spelling};
use super::writer::{ParsedRequest, Writer};
use super::{settings, structured};
use crate::repetition::Repetition;
use crate::{Delta, Ending, Job, Output, ServedModel};

/// `echo` may repeat this much text over all choices. The body's limit does not bound it, since a token's text can be a
/// hundred times as long as its id.
const MAX_ECHO_BYTES: usize = 32 << 20;

/// The part of a choice that differs between the two routes. A value holds the state of one choice.
pub(super) trait ChoiceFormat: Clone + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const STREAMED_OBJECT: &str;
    /// If this is set, the fields about the prompt also stand beside the choices, where vLLM's chat API has them.
    const HAS_ONE_PROMPT: bool;

    /// Returns the name and value of the field that holds a choice's text.
    fn text(&mut self, output: &Output, delta: &Delta, is_streamed: bool) -> (&'static str, Value);

    fn logprobs(&mut self, output: &Output, delta: &Delta, spelling: Spelling) -> impl Serialize;

    /// Advances the state past `delta`, which another worker has already sent, without writing it.
    fn skip(&mut self, output: &Output, delta: &Delta);

    /// Returns the bytes that `echo` repeats from the request if each prompt has one choice.
    fn echo_bytes(&self, model: &ServedModel, job: &Job) -> usize;
}

/// A list whose items are made as they are written. As one tree, a long reply's logprobs would take gigabytes.
pub(super) struct Lazy<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Lazy<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

/// A JSON object. Its large fields are written beforehand, so that they never exist as a tree.
#[derive(Serialize)]
struct Object {
    #[serde(flatten)]
    fields: Value,
    #[serde(flatten)]
    written: BTreeMap<&'static str, Box<RawValue>>,
}

#[derive(Serialize)]
struct Envelope {
    #[serde(flatten)]
    head: Object,
    choices: Vec<Object>,
}

fn written(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("all keys are strings")
}

/// The writer of both routes.
struct Choices<S> {
    formats: Vec<S>,
    options: StreamOptions,
    /// This is the client's own id for the reply.
    request_id: Option<String>,
    spelling: Spelling,
    has_token_ids: bool,
    has_prompt_text: bool,
    /// A chunk holds this many tokens, unless it is a choice's first or last.
    stream_interval: usize,
    /// For each choice, these tokens wait for their chunk to fill.
    unsent: BTreeMap<usize, Delta>,
}

/// Reads the fields that both routes have.
pub(super) fn read(
    model: &ServedModel,
    fields: &Fields,
    mut job: Job,
    format: impl ChoiceFormat,
) -> Result<ParsedRequest, ApiError> {
    settings::read(model, fields, "stop", &mut job)?;
    job.choices_per_prompt = fields.count("n", 1..=MAX_CHOICES / job.prompts.len())?.unwrap_or(1);
    if job.choices_per_prompt * format.echo_bytes(model, &job) > MAX_ECHO_BYTES {
        let problem = format!("would repeat over {} MiB of text; split the request", MAX_ECHO_BYTES >> 20);
        return Err(ApiError::bad_field("echo", problem));
    }
    job.prompt_logprobs = logprobs::read_count(model, fields, "prompt_logprobs")?;
    job.logprob_ids = logprobs::read_ids(model, fields, &job)?;
    job.repetition = Repetition::read(fields)?;
    job.constraint = structured::read(fields, ("response_format", &fields.value("response_format")?))?;
    let writer = Choices {
        formats: vec![format; job.prompts.len() * job.choices_per_prompt],
        options: fields.get("stream_options")?.unwrap_or_default(),
        request_id: settings::read_string(fields, "request_id")?,
        spelling: Spelling::read(model, fields)?,
        has_token_ids: fields.flag("return_token_ids", false)?,
        has_prompt_text: fields.flag("return_prompt_text", false)?,
        // Tokens with logprobs are never held back, since a worker that continues the reply after a failover would not
        // have their logprobs.
        stream_interval: fields
            .count("stream_interval", 1..=usize::MAX)?
            .filter(|_| job.logprobs.is_none())
            .unwrap_or(1),
        unsent: BTreeMap::new(),
    };
    Ok((job, Box::new(writer)))
}

impl<S: ChoiceFormat> Writer for Choices<S> {
    fn whole(&mut self, output: &Output, choices: Vec<Delta>) -> String {
        serde_json::to_string(&self.message(output, &choices, false, true)).expect("all keys are strings")
    }

    fn delta(&mut self, output: &Output, delta: Delta) -> String {
        let Some(chunk) = self.fill_chunk(delta) else { return String::new() };
        event(&self.message(output, &[chunk], true, self.options.continuous_usage_stats == Some(true)))
    }

    /// Only the format's state is advanced. Writing the events of a million tokens would take many seconds.
    fn replay(&mut self, output: &Output, delta: Delta) {
        if let Some(chunk) = self.fill_chunk(delta) {
            self.formats[chunk.choice].skip(output, &chunk);
        }
    }

    fn end(&mut self, output: &Output) -> String {
        let has_usage = self.options.include_usage == Some(true);
        if has_usage { event(&self.message(output, &[], true, true)) + DONE } else { DONE.into() }
    }

    fn fail(&mut self, _: &Output, error: &ApiError) -> String {
        Route::Completions.error_event(error)
    }
}

impl<S: ChoiceFormat> Choices<S> {
    /// Adds `delta` to its choice's next chunk, and returns that if it is due.
    fn fill_chunk(&mut self, mut delta: Delta) -> Option<Delta> {
        if let Some(mut earlier) = self.unsent.remove(&delta.choice) {
            earlier.append(delta);
            delta = earlier;
        }
        if delta.is_first || delta.ending.is_some() || delta.tokens.len() >= self.stream_interval {
            return Some(delta);
        }
        self.unsent.insert(delta.choice, delta);
        None
    }

    fn message(&mut self, output: &Output, deltas: &[Delta], is_streamed: bool, has_usage: bool) -> Envelope {
        let fields = json!({
            "id": format!("{}-{}", S::ID_PREFIX, self.request_id.as_ref().unwrap_or(&output.id)),
            "object": if is_streamed { S::STREAMED_OBJECT } else { S::OBJECT },
            "created": output.created,
            "model": output.model().name(),
            "system_fingerprint": output.model().fingerprint,
        });
        let choices: Vec<_> = deltas.iter().map(|delta| self.choice(output, delta, is_streamed)).collect();
        let mut message = Object { fields, written: BTreeMap::new() };
        if has_usage {
            let usage = output.usage;
            message.fields["usage"] = json!({
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.output,
                "total_tokens": usage.prompt + usage.output,
                "prompt_tokens_details": {"cached_tokens": usage.cached},
            });
            if output.job.syntax.thought.format().is_some() {
                message.fields["usage"]["completion_tokens_details"] = json!({"reasoning_tokens": usage.reasoning});
            }
        }
        if let Some(delta) = deltas.first().filter(|_| S::HAS_ONE_PROMPT) {
            self.add_prompt(output, delta, &mut message);
            if self.has_prompt_text && delta.is_first && delta.choice == 0 {
                message.fields["prompt_text"] = output.echo(0).into();
            }
        }
        Envelope { head: message, choices }
    }

    fn choice(&mut self, output: &Output, delta: &Delta, is_streamed: bool) -> Object {
        let (finish_reason, stop_reason) = match &delta.ending {
            None => (None, Value::Null),
            Some(Ending::Length) => (Some("length"), Value::Null),
            Some(Ending::Repetition) => (Some("repetition"), "repetition_detected".into()),
            Some(Ending::EndToken) => (Some("stop"), Value::Null),
            Some(Ending::Calls) => (Some("tool_calls"), Value::Null),
            Some(Ending::StopToken(id)) => (Some("stop"), json!(id)),
            Some(Ending::StopString(stop)) => (Some("stop"), json!(stop)),
        };
        let format = &mut self.formats[delta.choice];
        let (name, text) = format.text(output, delta, is_streamed);
        let mut fields =
            json!({"index": delta.choice, name: null, "finish_reason": finish_reason, "stop_reason": stop_reason});
        fields[name] = text;
        if self.has_token_ids {
            fields["token_ids"] = delta.tokens.iter().map(|token| token.id).collect();
        }
        let logprobs = written(&output.job.logprobs.map(|_| format.logprobs(output, delta, self.spelling)));
        let mut choice = Object { fields, written: [("logprobs", logprobs)].into() };
        self.add_prompt(output, delta, &mut choice);
        choice
    }

    fn add_prompt(&self, output: &Output, delta: &Delta, object: &mut Object) {
        if self.has_token_ids && delta.is_first {
            object.written.insert("prompt_token_ids", written(&output.prompt(delta.choice).tokens));
        }
        if let Some(top) = output.job.prompt_logprobs.filter(|_| delta.is_first) {
            let tokens = delta.prompt.iter().map(|token| ranked(output, token, top));
            object.written.insert("prompt_logprobs", written(&Lazy(tokens)));
        }
    }
}

/// Returns a prompt token and its `top` alternatives by their ids, as an entry of `prompt_logprobs`.
fn ranked(output: &Output, token: &Token, top: usize) -> Option<Map<String, Value>> {
    let logprobs = token.logprobs.as_ref()?;
    let others = (1..).zip(logprobs.top.iter().copied().take(top));
    let entry = |(rank, (id, logprob)): (u32, (u32, f32))| {
        let text = Spelling::Text.of(output, id);
        (id.to_string(), json!({"logprob": logprob, "rank": rank, "decoded_token": text}))
    };
    Some([(logprobs.rank, (token.id, logprobs.own))].into_iter().chain(others).map(entry).collect())
}
