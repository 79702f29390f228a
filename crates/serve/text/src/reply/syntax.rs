//! What a request's replies may hold, and which markers follow from that.

use crate::formats::Head;
use crate::{Thought, Tokenizer, Tool, ToolFormat};

/// What one request's replies may hold besides text, and in which formats.
#[derive(Clone, Debug)]
pub struct Syntax {
    pub thought: Thought,
    pub format: ToolFormat,
    /// The tools that may be called. If there are none, nothing is read as a call.
    pub tools: Vec<Tool>,
    pub max_calls: usize,
}

impl Default for Syntax {
    fn default() -> Self {
        Self { thought: Thought::None, format: ToolFormat::Hermes, tools: Vec::new(), max_calls: usize::MAX }
    }
}

impl Syntax {
    /// Whether a token is a marker that the parser must see, even if it is special and special tokens are skipped.
    pub fn is_marker(&self, token: &[u8]) -> bool {
        let is_in = |text: &str| std::str::from_utf8(token).is_ok_and(|token| text.contains(token));
        let is_in_calls = !self.tools.is_empty() && self.format.layout().texts().any(is_in);
        is_in_calls
            || match self.format.protocol() {
                Some(protocol) => protocol.is_marker(token),
                None => self.thought.format().is_some_and(|format| format.has_token(token)),
            }
    }

    /// Returns what a token adds to the text that the parser reads.
    pub fn shown<'a>(&self, tokenizer: &'a Tokenizer, id: u32, skips_special: bool) -> &'a [u8] {
        let bytes = tokenizer.bytes(id);
        if skips_special && tokenizer.is_special(id) && !self.is_marker(bytes) { &[] } else { bytes }
    }

    /// Whether to accept calls without their marker, as models often write. A strict tool's grammar would miss those.
    pub(super) fn may_lack_marker(&self) -> bool {
        !self.tools.is_empty() && !self.tools.iter().any(|tool| tool.is_strict)
    }

    /// Lists the markers at which calls begin.
    pub(super) fn openers(&self) -> Vec<&'static str> {
        let layout = self.format.layout();
        layout.openers.iter().copied().chain(layout.call_start().filter(|_| self.may_lack_marker())).collect()
    }

    /// Lists the markers that interrupt the text.
    pub(super) fn markers_in_text(&self) -> Vec<&'static str> {
        let of_calls = if self.tools.is_empty() { Vec::new() } else { self.openers() };
        let thought = self.thought.format().filter(|format| format.may_recur());
        thought.into_iter().flat_map(|format| [format.open, format.close]).chain(of_calls).collect()
    }

    /// Returns the text with which calls begin in a thought, if they may.
    pub(super) fn call_in_thought(&self) -> Option<String> {
        let layout = self.format.layout();
        let may_call = layout.head == Head::BeforeArguments && layout.bare_start.is_none() && self.may_lack_marker();
        may_call.then(|| [layout.openers[0], layout.start, layout.before_name].concat())
    }

    pub(super) fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }
}
