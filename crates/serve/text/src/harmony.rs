//! The markers of gpt-oss's harmony format, in which a reply is a series of messages: `<|start|>`, a header,
//! `<|message|>`, a body and `<|end|>`. The prompt has already written the first one's `<|start|>assistant`.

use crate::{ReasoningFormat, Thought, Tokenizer};

pub(crate) const START: &str = "<|start|>";
pub(crate) const CHANNEL: &str = "<|channel|>";
pub(crate) const CONSTRAIN: &str = "<|constrain|>";
pub(crate) const MESSAGE: &str = "<|message|>";
pub(crate) const END: &str = "<|end|>";
pub(crate) const CALL: &str = "<|call|>";
pub(crate) const RETURN: &str = "<|return|>";
pub(crate) const MARKERS: [&str; 7] = [START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN];

pub(crate) const TO: &str = "to=";
pub(crate) const FUNCTIONS: &str = "functions.";

pub(crate) fn is_in_vocabulary(tokenizer: &Tokenizer) -> bool {
    [START, CHANNEL, MESSAGE, END].iter().all(|marker| tokenizer.id(marker).is_some())
}

/// Makes `<|return|>` and `<|call|>` end a reply, and not `<|end|>`, which only separates its messages.
pub(crate) fn fit_end_tokens(tokenizer: &Tokenizer, end_tokens: &mut Vec<u32>) {
    let ends = Vec::from_iter([RETURN, CALL].iter().filter_map(|marker| tokenizer.id(marker)));
    if !ends.is_empty() {
        end_tokens.retain(|&id| Some(id) != tokenizer.id(END) && !ends.contains(&id));
        end_tokens.extend(ends);
    }
}

pub(crate) fn is_analysis(header: &str) -> bool {
    header.split_once(CHANNEL).is_some_and(|(_, channel)| channel.trim_start().starts_with("analysis"))
}

/// Returns the name after `to=` in a header, which may stand before or after the channel.
pub(crate) fn recipient(header: &str) -> Option<&str> {
    header.split(['<', '>', ' ', '\t', '\r', '\n']).find_map(|word| word.strip_prefix(TO))
}

/// Returns the state of reasoning at the end of `prompt`. Without a `format`, an analysis is text like any other.
pub(crate) fn thought(tokenizer: &Tokenizer, prompt: &[u32], format: Option<ReasoningFormat>) -> Thought {
    // Markers are sought by their ids, since a message may quote them as text.
    let markers = Vec::from_iter(MARKERS.iter().filter_map(|marker| tokenizer.id(marker)));
    let last_marker = prompt.iter().rposition(|id| markers.contains(id));
    let open = last_marker.filter(|&end| Some(prompt[end]) == tokenizer.id(MESSAGE)).and_then(|end| {
        let start = prompt[..end].iter().rposition(|&id| Some(id) == tokenizer.id(START))?;
        Some(tokenizer.decode(&prompt[start..end]))
    });
    match open {
        Some(header) => format.filter(|_| is_analysis(&header)).map_or(Thought::Answering, Thought::Open),
        None => format.map_or(Thought::None, Thought::Possible),
    }
}
