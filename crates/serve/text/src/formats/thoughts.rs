//! The markers with which models set off their reasoning (a *thought*).

use crate::messages::{END, END_OF_MESSAGE};

/// The markers around a thought.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasoningFormat {
    pub open: &'static str,
    pub close: &'static str,
}

/// The state of the model's reasoning at the end of the prompt, where the reply begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thought {
    /// The model may open a thought.
    Possible(ReasoningFormat),
    /// The prompt has opened a thought, so the reply starts inside it.
    Open(ReasoningFormat),
    /// The prompt has written the header of the answer, in a format that has headers.
    Answering,
    None,
}

impl ReasoningFormat {
    pub const THINK: Self = Self { open: "<think>", close: "</think>" };
    pub const MISTRAL: Self = Self { open: "[THINK]", close: "[/THINK]" };
    pub const SEED: Self = Self { open: "<seed:think>", close: "</seed:think>" };
    pub const GEMMA4: Self = Self { open: "<|channel>thought", close: "<channel|>" };
    pub const GRANITE: Self = Self { open: "Here is my thought process:", close: "Here is my response:" };
    /// This format is used only together with [`ToolFormat::Harmony`](super::ToolFormat::Harmony).
    pub const HARMONY: Self = Self { open: "<|channel|>analysis", close: END };
    /// This format is used only together with [`ToolFormat::Atem`](super::ToolFormat::Atem).
    pub const MUSE: Self = Self { open: "to=self", close: END_OF_MESSAGE };

    pub fn detect(template: &str) -> Option<Self> {
        let mut formats = [Self::GEMMA4, Self::THINK, Self::MISTRAL, Self::SEED, Self::GRANITE].into_iter();
        formats.find(|format| template.contains(format.open) || template.contains(format.close))
    }

    /// Whether the markers count within the answer too. Gemma 4 thinks again between its text and its calls, and closes
    /// thoughts that it has not opened. Other markers are ordinary words, which an answer may quote.
    pub(crate) fn may_recur(self) -> bool {
        self == Self::GEMMA4
    }

    /// Whether a token is one of the markers, or the part of one that a vocabulary may have as a token.
    pub(crate) fn has_token(self, token: &[u8]) -> bool {
        [self.open, self.close, self.open.trim_end_matches("thought")].iter().any(|marker| marker.as_bytes() == token)
    }

    /// Returns the state of reasoning after `start`, the part of the reply that the prompt has already written.
    pub(crate) fn after(self, start: &str) -> Thought {
        match (start.rfind(self.open), start.rfind(self.close)) {
            (None, None) => Thought::Possible(self),
            (open, close) if open > close => Thought::Open(self),
            _ => Thought::None,
        }
    }
}

impl Thought {
    pub fn format(self) -> Option<ReasoningFormat> {
        match self {
            Self::Possible(format) | Self::Open(format) => Some(format),
            Self::Answering | Self::None => None,
        }
    }
}
