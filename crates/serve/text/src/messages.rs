//! The markers of gpt-oss's harmony format and of Muse's. In both, a reply is a series of messages: `<|start|>`, a
//! header, `<|message|>`, a body and an end marker. The prompt has written the first one's `<|start|>assistant`.

use crate::{ReasoningFormat, Thought, Tokenizer};

pub(crate) const START: &str = "<|start|>";
pub(crate) const MESSAGE: &str = "<|message|>";
pub(crate) const TO: &str = "to=";

pub(crate) const CHANNEL: &str = "<|channel|>";
pub(crate) const CONSTRAIN: &str = "<|constrain|>";
pub(crate) const END: &str = "<|end|>";
const CALL: &str = "<|call|>";
const RETURN: &str = "<|return|>";
pub(crate) const FUNCTIONS: &str = "functions.";

pub(crate) const END_OF_MESSAGE: &str = "<|eom|>";
const END_OF_TURN: &str = "<|eot|>";

pub(crate) struct Protocol {
    pub markers: &'static [&'static str],
    /// This is the header of a thought, and the marker that ends any message but the last.
    pub thought: ReasoningFormat,
    /// The header of the answer.
    pub answer: &'static str,
    /// The markers that end a reply.
    reply_ends: &'static [&'static str],
}

pub(crate) const HARMONY: Protocol = Protocol {
    markers: &[START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN],
    thought: ReasoningFormat::HARMONY,
    answer: "<|channel|>final",
    reply_ends: &[RETURN, CALL],
};

pub(crate) const MUSE: Protocol = Protocol {
    markers: &[START, MESSAGE, END_OF_MESSAGE, END_OF_TURN],
    thought: ReasoningFormat::MUSE,
    answer: " to=user",
    reply_ends: &[END_OF_TURN],
};

/// Returns the name after `to=` in a header, which may stand before or after the channel.
pub(crate) fn recipient(header: &str) -> Option<&str> {
    header.split(['<', '>', ' ', '\t', '\r', '\n']).find_map(|word| word.strip_prefix(TO))
}

impl Protocol {
    pub fn is_marker(&self, token: &[u8]) -> bool {
        self.markers.iter().any(|marker| marker.as_bytes() == token)
    }

    pub fn is_in_vocabulary(&self, tokenizer: &Tokenizer) -> bool {
        [START, MESSAGE, self.thought.close].iter().all(|marker| tokenizer.id(marker).is_some())
    }

    /// Makes the markers that end a reply its end tokens, and not the one that only separates its messages.
    pub fn fit_end_tokens(&self, tokenizer: &Tokenizer, end_tokens: &mut Vec<u32>) {
        let ends = Vec::from_iter(self.reply_ends.iter().filter_map(|marker| tokenizer.id(marker)));
        if !ends.is_empty() {
            end_tokens.retain(|&id| Some(id) != tokenizer.id(self.thought.close) && !ends.contains(&id));
            end_tokens.extend(ends);
        }
    }

    pub fn is_thought(&self, header: &str) -> bool {
        match self.thought.open.strip_prefix(CHANNEL) {
            Some(name) => header.split_once(CHANNEL).is_some_and(|(_, channel)| channel.trim_start().starts_with(name)),
            None => recipient(header) == recipient(self.thought.open),
        }
    }

    /// Returns the state of reasoning at the end of `prompt`. Without a `format`, a thought is text like any other.
    pub fn thought_after(&self, tokenizer: &Tokenizer, prompt: &[u32], format: Option<ReasoningFormat>) -> Thought {
        // Markers are sought by their ids, since a message may quote them as text.
        let markers = Vec::from_iter(self.markers.iter().filter_map(|marker| tokenizer.id(marker)));
        let last_marker = prompt.iter().rposition(|id| markers.contains(id));
        let open = last_marker.filter(|&end| Some(prompt[end]) == tokenizer.id(MESSAGE)).and_then(|end| {
            let start = prompt[..end].iter().rposition(|&id| Some(id) == tokenizer.id(START))?;
            Some(tokenizer.decode(&prompt[start..end]))
        });
        match open {
            Some(header) => format.filter(|_| self.is_thought(&header)).map_or(Thought::Answering, Thought::Open),
            None => format.map_or(Thought::None, Thought::Possible),
        }
    }
}
