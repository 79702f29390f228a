//! Writes a reply as one of OpenAI's responses.

use serde_json::{Value, json};

use crate::api::blocks::{Block, Blocks, Change, Kind};
use crate::api::{Writer, named_event};
use crate::{ApiError, Delta, Ending, Output};

const IN_PROGRESS: &str = "in_progress";
const COMPLETED: &str = "completed";
const INCOMPLETE: &str = "incomplete";

pub(super) struct Response {
    /// The request's settings, which every response object repeats.
    settings: Value,
    blocks: Blocks,
    status: &'static str,
    events_sent: usize,
}

impl Response {
    pub fn new(settings: Value) -> Self {
        Self { settings, blocks: Blocks::new("call"), status: IN_PROGRESS, events_sent: 0 }
    }

    fn response(&self, output: &Output) -> Value {
        let (usage, blocks) = (output.usage, &self.blocks.all);
        let status = |index| if index + 1 < blocks.len() || self.status == COMPLETED { COMPLETED } else { INCOMPLETE };
        let items = blocks.iter().enumerate().map(|(index, block)| item(output, index, block, status(index)));
        let usage = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.output,
        });
        let response = json!({
            "id": format!("resp_{}", output.id),
            "object": "response",
            "created_at": output.created,
            "model": output.model().name(),
            "status": self.status,
            "error": null,
            "incomplete_details": (self.status == INCOMPLETE).then(|| json!({"reason": "max_output_tokens"})),
            "output": Value::from_iter(items),
            "usage": (self.status != IN_PROGRESS).then_some(usage),
        });
        with(response, self.settings.clone())
    }

    /// Each event is the end of its type's name, and its fields.
    fn send(&mut self, events: Vec<(String, Value)>) -> String {
        let write = |(kind, fields): (String, Value)| {
            self.events_sent += 1;
            named_event(&with(
                json!({"type": format!("response.{kind}"), "sequence_number": self.events_sent - 1}),
                fields,
            ))
        };
        events.into_iter().map(write).collect()
    }

    fn opening(&self, output: &Output) -> Vec<(String, Value)> {
        let kinds = if self.events_sent == 0 { &["created", IN_PROGRESS][..] } else { &[] };
        kinds.iter().map(|&kind| (kind.into(), json!({"response": self.response(output)}))).collect()
    }
}

fn with(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

fn status_after(ending: Option<&Ending>) -> &'static str {
    ending.map_or(IN_PROGRESS, |ending| if *ending == Ending::Length { INCOMPLETE } else { COMPLETED })
}

fn item_id(output: &Output, index: usize, block: &Block) -> String {
    let prefix = match block.kind {
        Kind::Reasoning => "rs",
        Kind::Text => "msg",
        Kind::Call { .. } => "fc",
    };
    format!("{prefix}_{}{index}", output.id)
}

fn part(Block { kind, text }: &Block) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
    }
}

fn item(output: &Output, index: usize, block: &Block, status: &str) -> Value {
    let content = if status == IN_PROGRESS { json!([]) } else { json!([part(block)]) };
    let fields = match &block.kind {
        Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
        Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
        Kind::Call { id, name } => {
            json!({"type": "function_call", "call_id": id, "name": name, "arguments": block.text})
        }
    };
    with(json!({"id": item_id(output, index, block), "status": status}), fields)
}

fn events(output: &Output, change: Change, index: usize, block: &Block, status: &str) -> Vec<(String, Value)> {
    let (stream, place) = match block.kind {
        Kind::Reasoning => ("reasoning_text", json!({"content_index": 0})),
        Kind::Text => ("output_text", json!({"content_index": 0, "logprobs": []})),
        Kind::Call { .. } => ("function_call_arguments", json!({})),
    };
    let place = with(json!({"item_id": item_id(output, index, block), "output_index": index}), place);
    let whole =
        |kind: &str, status| (kind.into(), json!({"output_index": index, "item": item(output, index, block, status)}));
    let inner = |kind: String, fields| (kind, with(place.clone(), fields));
    let done = |fields| inner(format!("{stream}.done"), fields);
    match (change, &block.kind) {
        (Change::Grow(more), _) => vec![inner(format!("{stream}.delta"), json!({"delta": more}))],
        (Change::Open, Kind::Call { .. }) => vec![whole("output_item.added", IN_PROGRESS)],
        (Change::Open, _) => {
            vec![
                whole("output_item.added", IN_PROGRESS),
                inner("content_part.added".into(), json!({"part": part(block)})),
            ]
        }
        (Change::Close, Kind::Call { name, .. }) => {
            vec![done(json!({"name": name, "arguments": block.text})), whole("output_item.done", status)]
        }
        (Change::Close, _) => vec![
            done(json!({"text": block.text})),
            inner("content_part.done".into(), json!({"part": part(block)})),
            whole("output_item.done", status),
        ],
    }
}

impl Writer for Response {
    fn whole(&mut self, output: &Output, choices: Vec<Delta>) -> String {
        for delta in choices {
            self.blocks.push(output, delta.parts, true, |_, _, _| {});
            self.status = status_after(delta.ending.as_ref());
        }
        self.response(output).to_string()
    }

    fn delta(&mut self, output: &Output, delta: Delta) -> String {
        let mut all = self.opening(output);
        let mut watch =
            |status, change: Change, index, block: &Block| all.extend(events(output, change, index, block, status));
        self.blocks.push(output, delta.parts, false, |change, index, block| watch(COMPLETED, change, index, block));
        self.status = status_after(delta.ending.as_ref());
        let (is_last, status) = (delta.ending.is_some(), self.status);
        self.blocks
            .push(output, Default::default(), is_last, |change, index, block| watch(status, change, index, block));
        self.send(all)
    }

    fn end(&mut self, output: &Output) -> String {
        self.send(vec![(self.status.into(), json!({"response": self.response(output)}))])
    }

    fn fail(&mut self, output: &Output, error: &ApiError) -> String {
        let mut all = self.opening(output);
        self.status = "failed";
        let code = if error.status.is_client_error() { "invalid_prompt" } else { "server_error" };
        let response = with(self.response(output), json!({"error": {"code": code, "message": error.to_string()}}));
        all.push((self.status.into(), json!({"response": response})));
        self.send(all)
    }
}
