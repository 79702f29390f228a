//! Enforces `uniqueItems` and keeps an object's keys distinct, which no context-free grammar can do.
//!
//! Such an array or object is called a *set* here. The grammar marks one by allowing [`PROBE`] after its opening
//! bracket and its commas. A scanner follows the reply within sets, and takes out of each mask the tokens that would
//! repeat an item, or after which only a repeated item could follow. Strings, and numbers in sets, have one spelling,
//! so items are compared as texts.

use std::ops::Range;
use std::sync::Arc;

use llguidance::toktrie::{Recognizer, SimpleVob, TokTrie};
use serde_json::Value;

/// This byte never occurs in UTF-8, so a grammar that allows it can only be marking a set.
pub(super) const PROBE: u8 = 0xf8;

/// The tokens that the scanner has to try. Each list is sorted by text.
pub(super) struct Candidates {
    all: Vec<u32>,
    /// Only these can end an item that differs from all earlier ones, or begin the next.
    punctuated: Vec<u32>,
    /// These are the punctuated ones that can do so from within a string.
    quoted: Vec<u32>,
    /// These can open a container and go on to its second item.
    opening: Vec<u32>,
    probing: Vec<u32>,
}

impl Candidates {
    pub fn new(trie: &TokTrie) -> Self {
        let mut all = Vec::from_iter((0..trie.vocab_size() as u32).filter(|&id| !text(trie, id).is_empty()));
        all.sort_unstable_by_key(|&id| trie.token(id));
        let with = |earlier: &[u8], later: &[u8]| {
            let has_both = |token: &[u8]| {
                let start = token.iter().position(|byte| earlier.contains(byte));
                start.is_some_and(|start| token[start..].iter().any(|byte| later.contains(byte)))
            };
            Vec::from_iter(all.iter().copied().filter(|&id| has_both(trie.token(id))))
        };
        let [punctuated, quoted, opening, probing] =
            [with(b",]}", b",]}"), with(b"\"", b",]}"), with(b"[{", b","), with(&[PROBE], &[PROBE])];
        Self { all, punctuated, quoted, opening, probing }
    }
}

/// Returns a token's bytes. A special token has none.
fn text(trie: &TokTrie, id: u32) -> &[u8] {
    Some(trie.token(id)).filter(|token| token.first() != Some(&TokTrie::SPECIAL_TOKEN_MARKER)).unwrap_or_default()
}

#[derive(Clone)]
struct Item {
    text: Range<usize>,
    /// Objects that differ only in the order of their keys have the same sum.
    checksum: u64,
}

#[derive(Clone, Default)]
struct Container {
    is_set: bool,
    /// The finished items or keys, sorted by text.
    items: Arc<Vec<Item>>,
    /// This is where the current item or key began, if it has to be new.
    start: Option<usize>,
    /// These are the earlier items that begin as the current one does.
    rivals: Range<usize>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Within {
    #[default]
    Punctuation,
    /// The scanner is within a number, `true`, `false` or `null`.
    Bare,
    String,
    Escape,
}

/// A place in the reply. It is cheap to copy, so that many tokens can be tried from it.
#[derive(Clone, Default)]
struct Place {
    /// The containers around it, from the outermost set inwards.
    containers: Vec<Container>,
    within: Within,
    /// The length of the text up to it.
    len: usize,
}

#[derive(Clone, Default)]
pub(super) struct Scanner {
    place: Place,
    /// The outermost set so far, without white space between its parts. What lies beyond `place` is scratch space.
    text: Vec<u8>,
}

impl Scanner {
    /// Advances past a sampled token. It must be called before the parser consumes that token.
    pub fn advance(&mut self, parser: &mut impl Recognizer, trie: &TokTrie, token: u32) {
        let mut search = Search { parser, trie, text: &mut self.text };
        search.parser.trie_started("distinct");
        for &byte in text(trie, token) {
            if !search.parser.try_push_byte(byte) || !search.push(&mut self.place, byte) {
                break;
            }
        }
        search.parser.trie_finished();
        if self.place.containers.is_empty() {
            self.place = Place::default();
        }
    }

    /// Removes from `mask` the tokens that would lead to a repeated item or key, and those that hold the probe.
    pub fn restrict(
        &mut self,
        parser: &mut impl Recognizer,
        trie: &TokTrie,
        candidates: &Candidates,
        mask: &mut SimpleVob,
    ) {
        candidates.probing.iter().for_each(|&id| mask.disallow_token(id));
        let punctuated = match self.place.within {
            _ if self.place.containers.is_empty() => &candidates.opening,
            Within::String | Within::Escape => &candidates.quoted,
            Within::Punctuation | Within::Bare => &candidates.punctuated,
        };
        let punctuated = Vec::from_iter(punctuated.iter().copied().filter(|&id| mask.is_allowed(id)));
        let mut search = Search { parser, trie, text: &mut self.text };
        search.parser.trie_started("distinct");
        search.try_tokens(&self.place, &punctuated, 0, true, mask);
        if self.place.has_rivals() {
            search.try_tokens(&self.place, &candidates.all, 0, false, mask);
        }
        search.parser.trie_finished();
    }
}

impl Place {
    fn has_rivals(&self) -> bool {
        self.containers.iter().any(|container| !container.rivals.is_empty())
    }
}

struct Search<'a, R> {
    parser: &'a mut R,
    trie: &'a TokTrie,
    text: &'a mut Vec<u8>,
}

impl<R: Recognizer> Search<'_, R> {
    /// Disallows those of `tokens` that force a repeat. They share their first `depth` bytes, which led to `place`.
    /// Unless `is_exhaustive`, a token is followed only as long as it could be the start of an earlier item.
    fn try_tokens(&mut self, place: &Place, tokens: &[u32], depth: usize, is_exhaustive: bool, mask: &mut SimpleVob) {
        let trie = self.trie;
        let (ended, mut longer) = tokens.split_at(tokens.partition_point(|&id| trie.token(id).len() == depth));
        if ended.iter().any(|&id| mask.is_allowed(id)) && !self.can_be_new(place) {
            ended.iter().for_each(|&id| mask.disallow_token(id));
        }
        while let Some(&first) = longer.first() {
            let byte = trie.token(first)[depth];
            let group = &longer[..longer.partition_point(|&id| trie.token(id)[depth] == byte)];
            longer = &longer[group.len()..];
            if self.parser.try_push_byte(byte) {
                let mut next = place.clone();
                if !self.push(&mut next, byte) {
                    group.iter().for_each(|&id| mask.disallow_token(id));
                } else if is_exhaustive || next.has_rivals() {
                    self.try_tokens(&next, group, depth + 1, is_exhaustive, mask);
                }
                self.parser.pop_bytes(1);
            }
        }
    }

    /// Says whether the grammar has a way from `place` on which each current item differs from those before it.
    fn can_be_new(&mut self, place: &Place) -> bool {
        if !place.has_rivals() {
            return true;
        }
        let is_in_string = place.within == Within::String;
        let mut has_others = false;
        // Letters come first since they mostly lead away at once, and a comma late since it leads to the next item.
        for byte in (b'-'..PROBE).chain(b'!'..b'-').chain([b' ']) {
            // A space between values changes nothing, so it is tried only where the grammar demands it.
            if self.parser.cancellation_requested() || byte == b' ' && has_others && !is_in_string {
                break;
            }
            if self.parser.try_push_byte(byte) {
                let mut next = place.clone();
                let is_found = self.push(&mut next, byte) && self.can_be_new(&next);
                self.parser.pop_bytes(1);
                if is_found {
                    return true;
                }
                has_others = true;
            }
        }
        false
    }

    /// Whether the grammar marks a set here. A user's negation may allow every byte, so a second one must be refused.
    fn is_in_set(&mut self) -> bool {
        let mut allows = |byte| {
            let is_allowed = self.parser.try_push_byte(byte);
            self.parser.pop_bytes(is_allowed.into());
            is_allowed
        };
        allows(PROBE) && !allows(PROBE + 1)
    }

    /// Takes in a byte that the parser has just accepted. Returns whether it leaves all items distinct.
    fn push(&mut self, place: &mut Place, byte: u8) -> bool {
        if place.containers.is_empty() && !b"[{".contains(&byte) {
            return true;
        }
        if let Within::String | Within::Escape = place.within {
            self.append(place, byte);
            place.within = match (place.within, byte) {
                (Within::String, b'"') => return self.end_value(place),
                (Within::String, b'\\') => Within::Escape,
                _ => Within::String,
            };
            return true;
        }
        let is_delimiter = byte.is_ascii_whitespace() || b",]}".contains(&byte);
        if place.within == Within::Bare && is_delimiter && !self.end_value(place) {
            return false;
        }
        match byte {
            _ if byte.is_ascii_whitespace() => {}
            b'[' | b'{' => {
                let is_set = self.is_in_set();
                if is_set || !place.containers.is_empty() {
                    self.append(place, byte);
                    place.containers.push(Container {
                        is_set,
                        start: is_set.then_some(place.len),
                        ..Container::default()
                    });
                }
            }
            b']' | b'}' => {
                place.containers.pop();
                self.append(place, byte);
                return self.end_value(place);
            }
            b',' => {
                self.append(place, byte);
                let container = place.containers.last_mut().expect("the place is within a container");
                // Of several options that began alike, only those that are no sets may be left.
                container.is_set = container.is_set && self.is_in_set();
                if container.is_set {
                    (container.start, container.rivals) = (Some(place.len), 0..container.items.len());
                }
            }
            _ => {
                self.append(place, byte);
                place.within = match byte {
                    b':' => Within::Punctuation,
                    b'"' => Within::String,
                    _ => Within::Bare,
                };
            }
        }
        true
    }

    fn append(&mut self, place: &mut Place, byte: u8) {
        for container in place.containers.iter_mut().filter(|container| !container.rivals.is_empty()) {
            let offset = place.len - container.start.expect("only a current item has rivals");
            let next = |item: &Item| self.text[item.text.clone()].get(offset).copied();
            let (rivals, first) = (&container.items[container.rivals.clone()], container.rivals.start);
            let below = rivals.partition_point(|item| next(item) < Some(byte));
            container.rivals = first + below..first + rivals.partition_point(|item| next(item) <= Some(byte));
        }
        self.text.truncate(place.len);
        self.text.push(byte);
        place.len += 1;
    }

    /// Returns whether the value or key that has just ended is new, or need not be.
    fn end_value(&mut self, place: &mut Place) -> bool {
        place.within = Within::Punctuation;
        let Some(container) = place.containers.last_mut() else { return true };
        let Some(start) = container.start.take() else { return true };
        container.rivals = 0..0;
        let (text, text_of) = (&self.text[start..place.len], |item: &Item| &self.text[item.text.clone()]);
        let Err(index) = container.items.binary_search_by_key(&text, text_of) else { return false };
        let checksum = text.iter().fold(0, |sum: u64, &byte| sum.wrapping_add(u64::from(byte).wrapping_pow(7)));
        let parse = |text| serde_json::from_slice::<Value>(text).ok();
        let is_reordered = |item: &Item| item.checksum == checksum && parse(text_of(item)) == parse(text);
        if b"[{".contains(&text[0]) && container.items.iter().any(is_reordered) {
            return false;
        }
        Arc::make_mut(&mut container.items).insert(index, Item { text: start..place.len, checksum });
        true
    }
}
