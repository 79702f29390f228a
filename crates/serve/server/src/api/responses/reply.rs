//! Writes a reply as one of OpenAI's responses.

use flowrig_protocol::ApiError;
use flowrig_protocol::events::named_event;
use flowrig_text::Part;
use serde_json::{Value, json};

use super::output::{Event, IN_PROGRESS, Items, with};
use super::tools::Targets;
use crate::api::blocks::{Block, Blocks, Change};
use crate::api::writer::Writer;
use crate::{Delta, Ending, Output};

const COMPLETED: &str = "completed";
const INCOMPLETE: &str = "incomplete";

pub(super) struct Response {
    /// These are the request's settings, which every response object repeats.
    settings: Value,
    blocks: Blocks,
    items: Items,
    has_reasoning: bool,
    status: &'static str,
    events_sent: usize,
}

impl Response {
    pub fn new(settings: Value, targets: Targets, has_reasoning: bool) -> Self {
        let blocks = Blocks::new("call");
        let items = Items::new(targets);
        Self { settings, blocks, items, has_reasoning, status: IN_PROGRESS, events_sent: 0 }
    }

    fn hide_reasoning(&self, delta: &mut Delta) {
        delta.parts.0.retain(|part| self.has_reasoning || !matches!(part, Part::Reasoning(_)));
    }

    fn response(&self, output: &Output) -> Value {
        let usage = output.usage;
        let blocks = &self.blocks.all;
        let status = |index| if index + 1 < blocks.len() || self.status == COMPLETED { COMPLETED } else { INCOMPLETE };
        let items =
            blocks.iter().enumerate().map(|(index, block)| self.items.item(output, index, block, status(index)));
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
            "system_fingerprint": output.model().fingerprint,
            "status": self.status,
            "error": null,
            "incomplete_details": (self.status == INCOMPLETE).then(|| json!({"reason": "max_output_tokens"})),
            "output": Value::from_iter(items),
            "previous_response_id": output.job.origin.lineage.previous_response_id,
            "store": output.job.origin.lineage.store,
            "usage": (self.status != IN_PROGRESS).then_some(usage),
        });
        with(response, self.settings.clone())
    }

    fn send(&mut self, events: Vec<Event>) -> String {
        let write = |(kind, fields): Event| {
            self.events_sent += 1;
            let head = json!({"type": format!("response.{kind}"), "sequence_number": self.events_sent - 1});
            named_event(&with(head, fields))
        };
        events.into_iter().map(write).collect()
    }

    fn opening(&self, output: &Output) -> Vec<Event> {
        let kinds = if self.events_sent == 0 { &["created", IN_PROGRESS][..] } else { &[] };
        kinds.iter().map(|&kind| announcement(kind, self.response(output))).collect()
    }
}

/// Returns an event that holds the whole response. `json!` would copy that, with all its tools.
fn announcement(kind: &str, response: Value) -> Event {
    (kind.into(), Value::from_iter([("response", response)]))
}

fn status_after(ending: Option<&Ending>) -> &'static str {
    ending.map_or(IN_PROGRESS, |ending| if *ending == Ending::Length { INCOMPLETE } else { COMPLETED })
}

impl Writer for Response {
    fn whole(&mut self, output: &Output, choices: Vec<Delta>) -> String {
        for mut delta in choices {
            self.hide_reasoning(&mut delta);
            self.blocks.push(output, delta.parts, true, |_, _, _| {});
            self.status = status_after(delta.ending.as_ref());
        }
        self.response(output).to_string()
    }

    fn delta(&mut self, output: &Output, mut delta: Delta) -> String {
        self.hide_reasoning(&mut delta);
        let mut all = self.opening(output);
        let mut watch = |status, change: Change, index, block: &Block| {
            all.extend(self.items.events(output, change, index, block, status))
        };
        self.blocks.push(output, delta.parts, false, |change, index, block| watch(COMPLETED, change, index, block));
        self.status = status_after(delta.ending.as_ref());
        let is_last = delta.ending.is_some();
        let status = self.status;
        self.blocks
            .push(output, Default::default(), is_last, |change, index, block| watch(status, change, index, block));
        self.send(all)
    }

    fn end(&mut self, output: &Output) -> String {
        self.send(vec![announcement(self.status, self.response(output))])
    }

    fn fail(&mut self, output: &Output, error: &ApiError) -> String {
        let mut all = self.opening(output);
        self.status = "failed";
        let code = if error.status.is_client_error() { "invalid_prompt" } else { "server_error" };
        let response = with(self.response(output), json!({"error": {"code": code, "message": error.to_string()}}));
        all.push(announcement(self.status, response));
        self.send(all)
    }
}
