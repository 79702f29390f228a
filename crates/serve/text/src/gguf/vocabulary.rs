//! Reads a GGUF file's tokens and their types, and writes the parts of a `tokenizer.json` that list them.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::keys::{KeyError, Keys, invalid};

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
            json!({
                "id": id, "content": token, "special": self.roles[id] == Role::Special, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": strips_space_after(token),
            })
        };
        self.added().map(added).collect()
    }

    /// Returns the post-processor that puts the start and end tokens around a text.
    pub fn post_processor(&self, adds_start_by_default: bool) -> Result<Value, KeyError> {
        let mut single = vec![json!({"Sequence": {"id": "A", "type_id": 0}})];
        let mut special_tokens = json!({});
        for (role, default, place) in [("eos", false, 1), ("bos", adds_start_by_default, 0)] {
            if self.keys.flag(&format!("add_{role}_token"), default)? {
                let (id, token) =
                    self.named(role).ok_or_else(|| invalid(&format!("{role}_token_id"), "a token's id"))?;
                single.insert(place, json!({"SpecialToken": {"id": role, "type_id": 0}}));
                special_tokens[role] = json!({"id": role, "ids": [id], "tokens": [token]});
            }
        }
        Ok(json!({"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": special_tokens}))
    }
}
