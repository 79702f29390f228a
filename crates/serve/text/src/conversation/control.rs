//! Keeps a request's text from injecting control tokens, such as `<|im_start|>`, which only the template may write.
//!
//! This module decides what in a conversation to disguise while the template runs, and [`crate::masked`] says how.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};
use std::ops::Bound;

use aho_corasick::{AhoCorasick, MatchKind, PatternID};
use serde_json::Value;

use super::Conversation;
use super::pictures::is_picture;
use crate::masked::{BRACKETS, ESCAPE, is_reserved, push_masked};
use crate::template::MAX_PROMPT_BYTES;
use crate::{ReasoningFormat, TemplateError, Tokenizer};

/// The roles, field names and efforts that the fitting of a conversation compares with, even if a template does not.
const API_WORDS: &str = "system developer user assistant tool ipython observation model role content type text name id \
    tool_calls tool_call_id function arguments reasoning reasoning_content thinking description parameters properties \
    enum oneOf default none minimal xhigh max";

/// The kinds of added token, from those that any string may hold to those that only the template may write.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// This is a token such as Gemma's `<table>`, or a tag that the template looks for and that is no token at all.
    Ordinary,
    /// This is a call or thought marker that is not a special token, such as Qwen's `<tool_call>`.
    Marker,
    /// This is a thought marker that is a special token, such as Mistral's `[THINK]`.
    SpecialMarker,
    Control,
    /// This is a token that stands for a picture or a part of one.
    Picture,
}

/// A model's added tokens, sorted into kinds, and what is needed to find them and their fragments in a text.
pub(super) struct ControlTokens {
    finder: AhoCorasick,
    /// The kind of each of the finder's patterns.
    kinds: Vec<Kind>,
    suffixes: Suffixes,
    /// The control tokens that the masking of brackets does not break up.
    without_brackets: Vec<String>,
    /// The strings that the template may compare with, which must reach it unchanged.
    words: HashSet<String>,
    /// Whether the tokenizer's normalizer can make a token of a text in which the finder sees none.
    folds: bool,
    /// The characters that such a normalizer turns into brackets, each with what it becomes.
    bracket_forms: Vec<(char, &'static str)>,
}

impl ControlTokens {
    /// `source` is the template, and `plain_chat` is its rendering of a few turns without tools. The latter reveals the
    /// tokens between turns for tokenizers such as DeepSeek's, which do not list them as special.
    pub fn new(tokenizer: &Tokenizer, source: &str, plain_chat: &str) -> Self {
        let classify = |(token, is_special): (String, bool)| {
            let name = token.to_lowercase();
            let kind = match is_special {
                _ if token.trim().is_empty() => return None,
                true if name.contains("think") || ReasoningFormat::GEMMA4.has_token(token.as_bytes()) => {
                    Kind::SpecialMarker
                }
                true => Kind::Control,
                // DeepSeek's `｜DSML｜` is only the middle of a tag.
                false if token.starts_with('｜') => Kind::Marker,
                false if !token.contains(BRACKETS) => return None,
                false if name.contains("think") || name.contains("tool") => Kind::Marker,
                false if plain_chat.contains(&token) => Kind::Control,
                false if source.contains(&token) => Kind::Marker,
                false => Kind::Ordinary,
            };
            Some((token, kind))
        };
        let (mut patterns, mut kinds): (Vec<_>, Vec<_>) = tokenizer.added_tokens().filter_map(classify).unzip();
        let guarded = patterns.iter().zip(&kinds).filter(|(_, kind)| **kind != Kind::Ordinary).map(|(token, _)| token);
        let without_brackets = guarded.clone().filter(|token| !token.contains(BRACKETS)).cloned().collect();
        let suffixes = guarded.flat_map(|token| token.char_indices().map(|(start, _)| token[start..].to_lowercase()));
        let suffixes = Suffixes(suffixes.collect());
        patterns.extend(tags_in(source).filter(|tag| !suffixes.has_piece(tag)).map(String::from));
        kinds.resize(patterns.len(), Kind::Ordinary);

        let folds = tokenizer.folds_into_added_tokens();
        let bracket_forms = if folds { tokenizer.bracket_forms() } else { Vec::new() };
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .ascii_case_insensitive(folds)
            .build(&patterns);
        let finder = finder.expect("the tokenizer has built such an automaton of the same tokens");
        let words = finder.replace_all(source, &vec![" "; patterns.len()]) + " " + API_WORDS;
        let words = words.split(|next: char| !next.is_alphanumeric() && next != '_').map(String::from).collect();
        Self { finder, kinds, suffixes, without_brackets, words, folds, bracket_forms }
    }

    /// Keeps an added token from the caller's text in any conversation with pictures.
    pub fn reserve_for_pictures(&mut self, token: &str) {
        if let Some(found) = self.finder.find(token).filter(|found| found.len() == token.len()) {
            self.kinds[found.pattern()] = Kind::Picture;
        }
    }

    /// Whether a conversation's `plain` rendering is known to have just the control tokens of its `masked` one.
    pub fn are_same(&self, plain: &str, masked: &str) -> bool {
        !self.folds && self.find(plain).eq(self.find(masked))
    }

    /// Lists the control tokens and markers that the tokenizer would find in a text.
    fn find(&self, text: &str) -> impl Iterator<Item = PatternID> {
        self.finder.find_iter(text).map(|found| found.pattern()).filter(|&id| self.kinds[id] != Kind::Ordinary)
    }

    /// Returns a masked copy of a conversation, or `None` if nothing in it could be part of a control token.
    /// If the caller `is_trusted`, whole tokens stay, except those of pictures.
    pub fn mask(&self, conversation: &Conversation, is_trusted: bool) -> Result<Option<Conversation>, TemplateError> {
        let always_allowed = if is_trusted { Kind::Control } else { Kind::Ordinary };
        let mut masker = Masker { tokens: self, always_allowed, has_masked: false, bytes: 0 };
        let Conversation { messages, tools, variables, continues } = conversation;
        let masked = Conversation {
            messages: messages.iter().map(|message| masker.message(message)).collect(),
            tools: tools.iter().map(|tool| masker.value(tool, Kind::Marker)).collect(),
            variables: variables
                .iter()
                .map(|(name, value)| (name.clone(), masker.value(value, Kind::Marker)))
                .collect(),
            continues: *continues,
        };
        if masker.bytes > MAX_PROMPT_BYTES {
            Err(TemplateError::TooCostly)
        } else {
            Ok(masker.has_masked.then_some(masked))
        }
    }

    /// Whether the text around a string could complete a token that has none of the string's brackets in it. A template
    /// may write `<|` and `|>` around a name, for example.
    fn is_piece(&self, text: &str) -> bool {
        let ends_token =
            |token: &String| token.char_indices().skip(1).any(|(start, _)| text.starts_with(&token[start..]));
        let is_short = text.len() <= self.finder.max_pattern_len();
        let may_fold = self.folds && !text.is_ascii();
        !text.is_empty()
            && (is_short && self.suffixes.has_piece(text) || may_fold || self.without_brackets.iter().any(ends_token))
            && !self.words.contains(text)
    }
}

/// Holds every suffix of every token that is not ordinary, in lower case, since a template may change a string's case.
struct Suffixes(BTreeSet<String>);

impl Suffixes {
    /// Whether a text is a substring of one of the tokens.
    fn has_piece(&self, text: &str) -> bool {
        let text = text.to_lowercase();
        let mut later = self.0.range::<str, _>((Bound::Included(text.as_str()), Bound::Unbounded));
        later.next().is_some_and(|suffix| suffix.starts_with(&text))
    }
}

/// Lists the words in brackets in a template, such as `</think>`, by which it may split a message.
fn tags_in(source: &str) -> impl Iterator<Item = &str> {
    source.match_indices(['<', '[']).filter_map(|(start, _)| {
        let inside = &source[start + 1..];
        let len = inside.find(|next: char| !next.is_alphanumeric() && !"/_-:|".contains(next))?;
        (len > 0 && inside[len..].starts_with(['>', ']'])).then(|| &source[start..start + len + 2])
    })
}

/// Copies the strings of one conversation with masks in place, and notes whether that changed anything.
struct Masker<'a> {
    tokens: &'a ControlTokens,
    always_allowed: Kind,
    has_masked: bool,
    /// The length of all strings so far. Masks make a text up to three times as long.
    bytes: usize,
}

impl Masker<'_> {
    /// Masks a message. Instructions and earlier replies may hold markers, but a user's or a tool's text may not.
    fn message(&mut self, message: &Value) -> Value {
        let Some(fields) = message.as_object() else { return self.value(message, Kind::Ordinary) };
        let may_mark = ["system", "developer", "assistant"].iter().any(|role| message["role"] == *role);
        let field = |(name, value): (&String, &Value)| {
            let allowed = match name.as_str() {
                _ if !may_mark => Kind::Ordinary,
                "content" | "reasoning" | "reasoning_content" | "thinking" => Kind::SpecialMarker,
                _ => Kind::Marker,
            };
            (self.string(name, Kind::Ordinary), self.value(value, allowed))
        };
        fields.iter().map(field).collect()
    }

    /// Masks every string in a value, except for whole tokens of the kinds up to `allowed`.
    fn value(&mut self, value: &Value, allowed: Kind) -> Value {
        match value {
            _ if is_picture(value) => value.clone(),
            Value::String(text) => self.string(text, allowed).into(),
            Value::Array(items) => items.iter().map(|item| self.value(item, allowed)).collect(),
            Value::Object(map) => {
                map.iter().map(|(key, item)| (self.string(key, allowed), self.value(item, allowed))).collect()
            }
            _ => value.clone(),
        }
    }

    fn string(&mut self, text: &str, allowed: Kind) -> String {
        if self.bytes > MAX_PROMPT_BYTES {
            return String::new();
        }
        // The normalizer would turn these into brackets after masking, so they are turned and masked here.
        let mut text = Cow::from(text);
        for &(form, bracket) in &self.tokens.bracket_forms {
            if text.contains(form) {
                text = text.replace(form, bracket).into();
            }
        }
        let (space, text) = text.split_at(text.len() - text.trim_start().len());
        let mut masked = String::with_capacity(space.len() + text.len()) + space;
        if self.tokens.is_piece(text.trim_end()) && !text.starts_with(BRACKETS) && !text.starts_with(is_reserved) {
            masked.push(ESCAPE);
        }
        let mut done = 0;
        for found in self.tokens.finder.find_iter(text) {
            let token = &text[found.range()];
            push_masked(&mut masked, &text[done..found.start()]);
            done = found.end();
            if self.tokens.kinds[found.pattern()] <= allowed.max(self.always_allowed) {
                masked += token;
            } else if token.contains(BRACKETS) {
                push_masked(&mut masked, token);
            } else {
                masked.extend(token.chars().flat_map(|character| [ESCAPE, character]));
            }
        }
        push_masked(&mut masked, &text[done..]);
        self.has_masked |= masked.len() != space.len() + text.len();
        self.bytes += masked.len();
        masked
    }
}
