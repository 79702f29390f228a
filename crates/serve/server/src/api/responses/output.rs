//! Writes each content block of a reply (a thought, a text or a tool call) as an output item of the Responses API, and
//! the block's changes as that item's stream events.

use serde_json::{Value, json};

use super::custom::InputReader;
use super::tools::{self, Targets};
use crate::Output;
use crate::api::blocks::{Block, Change, Kind};

pub(super) const IN_PROGRESS: &str = "in_progress";

/// An event's type, without the `response.` that all begin with, and its fields.
pub(super) type Event = (String, Value);

#[derive(Clone, Copy, PartialEq)]
enum ItemType {
    Reasoning,
    Message,
    Call(tools::Kind),
}

pub(super) struct Items {
    targets: Targets,
    /// This extracts the free-text input from the open block, if that block is a call to a custom tool.
    input: InputReader,
}

/// Returns `object` with the fields of `more` added.
pub(super) fn with(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

fn part(Block { kind, text }: &Block) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
    }
}

impl ItemType {
    fn id(self, output: &Output, index: usize) -> String {
        let prefix = match self {
            Self::Reasoning => "rs",
            Self::Message => "msg",
            Self::Call(tools::Kind::Function) => "fc",
            Self::Call(tools::Kind::Custom) => "ctc",
            Self::Call(tools::Kind::Search) => "tsc",
        };
        format!("{prefix}_{}{index}", output.id)
    }
}

impl Items {
    pub fn new(targets: Targets) -> Self {
        Self { targets, input: InputReader::default() }
    }

    /// Returns the type of a block's item. A call to a tool that the model has made up counts as a function call, so
    /// that the client can tell the model of its mistake.
    fn type_of(&self, block: &Block) -> ItemType {
        match &block.kind {
            Kind::Reasoning => ItemType::Reasoning,
            Kind::Text => ItemType::Message,
            Kind::Call { name, .. } => {
                ItemType::Call(self.targets.get(name).map_or(tools::Kind::Function, |target| target.kind))
            }
        }
    }

    pub fn item(&self, output: &Output, index: usize, block: &Block, status: &str) -> Value {
        let item_type = self.type_of(block);
        let text = &block.text;
        let content = || if status == IN_PROGRESS { json!([]) } else { json!([part(block)]) };
        let mut fields = match item_type {
            ItemType::Reasoning => json!({"type": "reasoning", "summary": [], "content": content()}),
            ItemType::Message => json!({"type": "message", "role": "assistant", "content": content()}),
            ItemType::Call(tools::Kind::Function) => json!({"type": "function_call", "arguments": text}),
            ItemType::Call(tools::Kind::Custom) => {
                json!({"type": "custom_tool_call", "input": InputReader::whole(text)})
            }
            ItemType::Call(tools::Kind::Search) => {
                let arguments = text.parse().unwrap_or(json!({}));
                json!({"type": "tool_search_call", "execution": "client", "arguments": arguments})
            }
        };
        if let Kind::Call { id, name } = &block.kind {
            let target = self.targets.get(name);
            fields["call_id"] = id.as_str().into();
            if item_type != ItemType::Call(tools::Kind::Search) {
                fields["name"] = target.map_or(name, |target| &target.name).as_str().into();
            }
            if let Some(namespace) = target.and_then(|target| target.namespace.as_deref()) {
                fields["namespace"] = namespace.into();
            }
        }
        with(json!({"id": item_type.id(output, index), "status": status}), fields)
    }

    /// Returns the events for one change of a block. `status` is the item's, if this change closes it.
    pub fn events(&mut self, output: &Output, change: Change, index: usize, block: &Block, status: &str) -> Vec<Event> {
        let item_type = self.type_of(block);
        let has_part = !matches!(item_type, ItemType::Call(_));
        let mut place = json!({"item_id": item_type.id(output, index), "output_index": index});
        if has_part {
            place["content_index"] = 0.into();
        }
        let placed = |(kind, fields): Event| (kind, with(place.clone(), fields));
        let of_part = |kind: &str| has_part.then(|| placed((kind.into(), json!({"part": part(block)}))));
        let of_item = |kind: &str, item: Value| Some((kind.into(), json!({"output_index": index, "item": item})));
        let events = match change {
            Change::Open => {
                self.input = InputReader::default();
                let item = self.item(output, index, block, IN_PROGRESS);
                vec![of_item("output_item.added", item), of_part("content_part.added")]
            }
            Change::Grow(more) => vec![self.growth(item_type, block, Some(more)).map(placed)],
            Change::Close => {
                let item = self.item(output, index, block, status);
                vec![
                    self.growth(item_type, block, None).map(placed),
                    ending(item_type, &item).map(placed),
                    of_part("content_part.done"),
                    of_item("output_item.done", item),
                ]
            }
        };
        events.into_iter().flatten().collect()
    }

    /// Returns the delta event for `more` text. `None` means that the block ends, which sends any input of a custom
    /// tool that is still held back.
    fn growth(&mut self, item_type: ItemType, block: &Block, more: Option<&str>) -> Option<Event> {
        let (kind, fields) = match item_type {
            ItemType::Reasoning => ("reasoning_text.delta", json!({"delta": more?})),
            ItemType::Message => ("output_text.delta", json!({"delta": more?, "logprobs": []})),
            ItemType::Call(tools::Kind::Function) => ("function_call_arguments.delta", json!({"delta": more?})),
            ItemType::Call(tools::Kind::Custom) => {
                let text = Some(self.input.read(&block.text, more.is_none())).filter(|text| !text.is_empty())?;
                ("custom_tool_call_input.delta", json!({"delta": text}))
            }
            ItemType::Call(tools::Kind::Search) => return None,
        };
        Some((kind.into(), fields))
    }
}

/// Returns the event that repeats all that the deltas of a finished item have said.
fn ending(item_type: ItemType, item: &Value) -> Option<Event> {
    let (kind, fields) = match item_type {
        ItemType::Reasoning => ("reasoning_text.done", json!({"text": item["content"][0]["text"]})),
        ItemType::Message => ("output_text.done", json!({"text": item["content"][0]["text"], "logprobs": []})),
        ItemType::Call(tools::Kind::Function) => {
            ("function_call_arguments.done", json!({"name": item["name"], "arguments": item["arguments"]}))
        }
        ItemType::Call(tools::Kind::Custom) => ("custom_tool_call_input.done", json!({"input": item["input"]})),
        ItemType::Call(tools::Kind::Search) => return None,
    };
    Some((kind.into(), fields))
}
