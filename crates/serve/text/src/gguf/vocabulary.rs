//! Reads a GGUF file's tokens and their types, and writes the parts of a `tokenizer.json` that list them.

use std::cmp::Ordering;
use std::collections::HashMap;

use serde_json::{Map, Value};

use super::keys::{KeyError, Keys, invalid};
use crate::bpe;

/// This limit is far above any real vocabulary. The automaton that finds added tokens takes many times their size.
const MAX_ADDED_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Learned,
    Special,
    Added,
    /// The token only pads the vocabulary to the size of the output layer.
    Unused,
    Byte,
}

pub(super) struct Vocabulary<'a> {
    pub tokens: Vec<&'a str>,
    pub roles: Vec<Role>,
    pub ids: HashMap<&'a str, usize>,
    keys: Keys<'a>,
}

impl<'a> Vocabulary<'a> {
    pub fn read(keys: Keys<'a>) -> Result<Self, KeyError> {
        const ROLES: &str = "a number from 1 to 6 for each token";
        let tokens = keys.list("tokens", "a list of strings", Value::as_str)?;
        let roles = keys.list("token_type", ROLES, |number| match number.as_u64()? {
            1 => Some(Role::Learned),
            2 | 3 => Some(Role::Special),
            4 => Some(Role::Added),
            5 => Some(Role::Unused),
            6 => Some(Role::Byte),
            _ => None,
        })?;
        if roles.len() != tokens.len() {
            return Err(invalid("token_type", ROLES));
        }
        // If two tokens are spelled alike, the first one counts.
        let used = (0..tokens.len()).rev().filter(|&id| roles[id] != Role::Unused && !tokens[id].is_empty());
        let vocabulary = Self { ids: used.map(|id| (tokens[id], id)).collect(), tokens, roles, keys };
        match vocabulary.added().map(|(_, token)| token.len()).sum::<usize>() {
            ..=MAX_ADDED_BYTES => Ok(vocabulary),
            _ => Err(invalid("tokens", "a list with at most 1 MiB of added tokens")),
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = (usize, &'a str)> {
        self.tokens.iter().copied().enumerate().filter(|(id, token)| self.ids.get(token) == Some(id))
    }

    fn added(&self) -> impl Iterator<Item = (usize, &'a str)> {
        self.entries().filter(|&(id, _)| matches!(self.roles[id], Role::Special | Role::Added))
    }

    /// Returns the id and the text of the token that `{role}_token_id` names. Some files write -1 for none.
    pub fn named(&self, role: &str) -> Option<(usize, &'a str)> {
        let id = usize::try_from(self.keys.get(&format!("{role}_token_id"))?.as_u64()?).ok()?;
        Some((id, *self.tokens.get(id)?))
    }

    pub fn to_json(&self) -> Map<String, Value> {
        self.entries().map(|(id, token)| (token.into(), id.into())).collect()
    }

    pub fn added_tokens(&self, strips_space_after: impl Fn(&str) -> bool) -> Value {
        let added = |(id, token)| {
            let mut added = bpe::added_token(id, token, self.roles[id] == Role::Special);
            added["rstrip"] = strips_space_after(token).into();
            added
        };
        self.added().map(added).collect()
    }

    /// Returns the post-processor that puts the start and end tokens around a text.
    pub fn post_processor(&self, adds_start_by_default: bool) -> Result<Value, KeyError> {
        // Gemma 4 writes nonsense without BOS, which its first files turn off. llama.cpp overrides them too.
        let adds_start = self.keys.flag("add_bos_token", adds_start_by_default)? || self.keys.is_gemma4();
        let adds_end = self.keys.flag("add_eos_token", false)?;
        let around = |role: &str, is_added| match is_added {
            true => self.named(role).map(Some).ok_or_else(|| invalid(&format!("{role}_token_id"), "a token's id")),
            false => Ok(None),
        };
        Ok(bpe::post_processor(around("bos", adds_start)?, around("eos", adds_end)?))
    }

    pub fn listed_merges(&self) -> Result<Vec<(&'a str, &'a str)>, KeyError> {
        const MERGES: &str = "a list of pairs of tokens that make a token";
        let merges = self.keys.list("merges", MERGES, |merge| merge.as_str()?.split_once(' '))?;
        let are_valid = bpe::are_merges(&merges, |token| self.ids.contains_key(token));
        if are_valid { Ok(merges) } else { Err(invalid("merges", MERGES)) }
    }

    /// Derives the merges from an order of the ids, best first. Ties stay in the order of the ids, that of learning.
    pub fn merges_by(&self, order: impl Fn(usize, usize) -> Ordering) -> Result<Vec<(&'a str, &'a str)>, KeyError> {
        let mut learned = Vec::from_iter(self.entries().filter(|&(id, _)| self.roles[id] == Role::Learned));
        learned.sort_by(|a, b| order(a.0, b.0));
        let learned = Vec::from_iter(learned.into_iter().map(|(_, token)| token));
        let merges = bpe::merges_of(&learned, |token| self.ids.contains_key(token));
        merges.ok_or_else(|| invalid("tokens", "a list of short strings"))
    }

    /// Makes Gemma 4's markers special again. The converter makes them plain, so that llama.cpp prints them.
    pub fn restore_gemma4_markers(&mut self) {
        for (role, token) in self.roles.iter_mut().zip(&self.tokens) {
            if *role == Role::Added && (token.starts_with("<|") || token.ends_with("|>")) {
                *role = Role::Special;
            }
        }
    }
}
