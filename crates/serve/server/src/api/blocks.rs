//! A reply as a list of content blocks that open, grow and close, which is how the Responses and Messages APIs see it.
//! They have nothing to do with the blocks of the KV cache.

use flowrig_text::{Part, Parts};
use rand::SeedableRng;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::Xoshiro256PlusPlus;

use crate::Output;

#[derive(PartialEq)]
pub(super) enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub(super) struct Block {
    pub kind: Kind,
    /// For a call, this holds its arguments.
    pub text: String,
}

pub(super) enum Change<'a> {
    Open,
    Grow(&'a str),
    Close,
}

/// Returns the id of a call. It follows from the reply's id and the call's place, so a worker that continues the reply
/// gives the same one.
pub(super) fn call_id(output: &Output, prefix: &str, choice: usize, index: usize) -> String {
    let seed = blake3::hash(format!("{} {choice} {index}", output.id).as_bytes());
    let random = |len| Alphanumeric.sample_string(&mut Xoshiro256PlusPlus::from_seed(seed.into()), len);
    // Mistral's models know only ids of nine letters and digits.
    if output.job.syntax.format.is_mistral() { random(9) } else { format!("{prefix}_{}", random(24)) }
}

pub(super) struct Blocks {
    pub all: Vec<Block>,
    call_prefix: &'static str,
}

impl Blocks {
    pub fn new(call_prefix: &'static str) -> Self {
        Self { all: Vec::new(), call_prefix }
    }

    /// Adds `parts`, and calls `on_change` with each change and its block's index. A reply that ends without any block
    /// gets an empty text.
    pub fn push(
        &mut self,
        output: &Output,
        parts: Parts,
        is_last: bool,
        mut on_change: impl FnMut(Change, usize, &Block),
    ) {
        let empty = (is_last && self.all.is_empty() && parts.0.is_empty()).then(|| Part::Text(String::new()));
        for part in parts.0.into_iter().chain(empty) {
            let (kind, text) = match part {
                Part::Reasoning(text) => (Some(Kind::Reasoning), text),
                Part::Text(text) => (Some(Kind::Text), text),
                Part::Call(name) => {
                    (Some(Kind::Call { id: call_id(output, self.call_prefix, 0, self.all.len()), name }), String::new())
                }
                Part::Arguments(text) => (None, text),
            };
            if let Some(kind) = kind.filter(|kind| self.all.last().is_none_or(|last| last.kind != *kind)) {
                self.notify(Change::Close, &mut on_change);
                self.all.push(Block { kind, text: String::new() });
                self.notify(Change::Open, &mut on_change);
            }
            if let Some(last) = self.all.last_mut().filter(|_| !text.is_empty()) {
                last.text += &text;
                self.notify(Change::Grow(&text), &mut on_change);
            }
        }
        if is_last {
            self.notify(Change::Close, &mut on_change);
        }
    }

    fn notify(&self, change: Change, on_change: &mut impl FnMut(Change, usize, &Block)) {
        if let Some(last) = self.all.last() {
            on_change(change, self.all.len() - 1, last);
        }
    }
}
