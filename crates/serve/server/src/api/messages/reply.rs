//! Writes a reply as one of Anthropic's messages.

use flowrig_protocol::ApiError;
use flowrig_protocol::events::named_event;
use serde_json::{Value, json};

use crate::api::blocks::{Block, Blocks, Change, Kind};
use crate::api::writer::Writer;
use crate::{Delta, Ending, Output};

/// With `display: omitted`, the thought is put after this prefix in its block's `signature`, which clients send back
/// but do not show. The next turn's prompt then has the thought, as the cache does.
pub(super) const OMITTED_THOUGHT: &str = "omitted:";

pub(super) struct Message {
    blocks: Blocks,
    ending: Option<Ending>,
    /// As at Anthropic, cached tokens are counted apart only for a request that mentions the cache.
    counts_cache: bool,
    omits_thoughts: bool,
}

impl Message {
    pub fn new(counts_cache: bool, omits_thoughts: bool) -> Self {
        Self { blocks: Blocks::new("toolu"), ending: None, counts_cache, omits_thoughts }
    }

    fn usage(&self, output: &Output) -> Value {
        let cached = if self.counts_cache { output.usage.cached } else { 0 };
        json!({
            "input_tokens": output.usage.prompt - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": output.usage.output,
        })
    }

    /// Returns the `stop_reason` and the `stop_sequence`.
    fn stop(&self) -> (Option<&str>, Option<&str>) {
        match &self.ending {
            None => (None, None),
            Some(Ending::EndToken | Ending::StopToken(_)) => (Some("end_turn"), None),
            Some(Ending::Calls) => (Some("tool_use"), None),
            Some(Ending::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
            Some(Ending::Length | Ending::Repetition) => (Some("max_tokens"), None),
        }
    }

    fn message(&self, output: &Output) -> Value {
        json!({
            "id": format!("msg_{}", output.id),
            "type": "message",
            "role": "assistant",
            "model": output.model().name(),
            "system_fingerprint": output.model().fingerprint,
            "content": Value::from_iter(self.blocks.all.iter().map(|block| content(block, self.omits_thoughts))),
            "stop_reason": self.stop().0,
            "stop_sequence": self.stop().1,
            "usage": self.usage(output),
        })
    }
}

fn object(json: &str) -> Option<Value> {
    json.parse().ok().filter(Value::is_object)
}

fn signature(thought: &str) -> String {
    if thought.is_empty() { String::new() } else { format!("{OMITTED_THOUGHT}{thought}") }
}

fn content(Block { kind, text }: &Block, omits_thoughts: bool) -> Value {
    match kind {
        Kind::Reasoning if omits_thoughts => json!({"type": "thinking", "thinking": "", "signature": signature(text)}),
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call { id, name } => {
            let input = object(text).unwrap_or(json!({}));
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

impl Writer for Message {
    fn whole(&mut self, output: &Output, choices: Vec<Delta>) -> String {
        for delta in choices {
            self.blocks.push(output, delta.parts, true, |_, _, _| {});
            self.ending = delta.ending;
        }
        // This API cannot represent arguments that are not a JSON object, and dropping them would change the call, so
        // such a call is returned as text.
        for block in self.blocks.all.iter_mut().filter(|block| object(&block.text).is_none()) {
            if let Kind::Call { name, .. } = &block.kind {
                *block = Block { text: format!("{name}({})", block.text), kind: Kind::Text };
            }
        }
        if self.ending == Some(Ending::Calls)
            && !self.blocks.all.iter().any(|block| matches!(block.kind, Kind::Call { .. }))
        {
            self.ending = Some(Ending::EndToken);
        }
        self.message(output).to_string()
    }

    fn delta(&mut self, output: &Output, delta: Delta) -> String {
        let mut events =
            Vec::from_iter(delta.is_first.then(|| json!({"type": "message_start", "message": self.message(output)})));
        self.blocks.push(output, delta.parts, delta.ending.is_some(), |change, index, block| {
            let is_omitted = self.omits_thoughts && block.kind == Kind::Reasoning;
            if is_omitted && matches!(change, Change::Close) {
                let delta = json!({"type": "signature_delta", "signature": signature(&block.text)});
                events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
            }
            events.push(match change {
                Change::Open => {
                    json!({"type": "content_block_start", "index": index, "content_block": content(block, is_omitted)})
                }
                Change::Grow(_) if is_omitted => return,
                Change::Grow(more) => {
                    let delta = match block.kind {
                        Kind::Reasoning => json!({"type": "thinking_delta", "thinking": more}),
                        Kind::Text => json!({"type": "text_delta", "text": more}),
                        Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": more}),
                    };
                    json!({"type": "content_block_delta", "index": index, "delta": delta})
                }
                Change::Close => json!({"type": "content_block_stop", "index": index}),
            });
        });
        self.ending = delta.ending;
        events.iter().map(named_event).collect()
    }

    fn end(&mut self, output: &Output) -> String {
        let delta = json!({"stop_reason": self.stop().0, "stop_sequence": self.stop().1});
        let last = json!({"type": "message_delta", "delta": delta, "usage": self.usage(output)});
        named_event(&last) + &named_event(&json!({"type": "message_stop"}))
    }

    fn fail(&mut self, _: &Output, error: &ApiError) -> String {
        named_event(&error.anthropic_body())
    }
}
