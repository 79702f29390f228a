//! Renders a query and a document with a reranker's template, which takes them as two messages with those roles.

use serde_json::{Map, Value, json};

use super::{ContentFormat, Conversation, Dialect};
use crate::PromptText;
use crate::template::FUEL;

/// Qwen3's rerankers are published with the chat template of their base model. This is the prompt of their model card.
pub const QWEN3_RERANKER_TEMPLATE: &str = include_str!("qwen3_reranker.jinja");

/// Whether a template looks for the roles of a pair.
pub fn is_pair_template(source: &str) -> bool {
    let names = |role: &str| source.contains(&format!("\"{role}\"")) || source.contains(&format!("'{role}'"));
    names("query") && names("document")
}

impl Dialect {
    /// Renders a pair, so that what the caller wrote is ordinary text. `system` is left out if it is empty.
    pub fn pair_prompt(
        &self,
        system: &str,
        [query, document]: [&str; 2],
        variables: Map<String, Value>,
        defaults: &Map<String, Value>,
    ) -> Result<PromptText, String> {
        let message = |(role, text): (&str, &str)| match self.content_format {
            Some(ContentFormat::Parts) => json!({"role": role, "content": [{"type": "text", "text": text}]}),
            _ => json!({"role": role, "content": text}),
        };
        let turns = [("system", system), ("query", query), ("document", document)];
        let messages = turns.into_iter().skip(system.is_empty().into()).map(message).collect();
        let mut fuel = FUEL;
        self.guarded(Conversation { messages, variables, ..Conversation::default() }, defaults, |pair| {
            let text = self.without_tools.template.render_with_fuel(pair.messages, pair.variables, &mut fuel);
            text.map(PromptText::from).map_err(|error| error.to_string())
        })
    }
}
