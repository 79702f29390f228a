//! One of OpenAI's vocabularies, with which the token ids of a client that was written for OpenAI become text again.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};

/// This holds the bytes of each token, by its id.
#[derive(Clone, PartialEq, Eq)]
pub struct TiktokenVocabulary(Vec<Vec<u8>>);

impl TiktokenVocabulary {
    /// Reads a `.tiktoken` file, in which each line is a token in Base64 and its rank.
    pub fn parse(file: &str) -> Result<Self, String> {
        let token = |(id, line): (usize, &str)| {
            let entry = line.split_once(' ').filter(|(_, rank)| rank.trim().parse() == Ok(id));
            let bytes = entry.and_then(|(token, _)| BASE64_STANDARD.decode(token).ok());
            bytes.ok_or_else(|| format!("line {} is not a token in Base64 and the rank {id}", id + 1))
        };
        let tokens: Vec<_> = file.lines().enumerate().map(token).collect::<Result<_, _>>()?;
        if tokens.is_empty() { Err("it is empty".into()) } else { Ok(Self(tokens)) }
    }

    /// Returns the length of the ids' text in bytes, or the first id that the vocabulary lacks.
    pub fn text_len(&self, ids: &[u32]) -> Result<usize, u32> {
        ids.iter().map(|&id| self.0.get(id as usize).map(Vec::len).ok_or(id)).sum()
    }

    /// A client may have cut its text inside a character, which then becomes the replacement character.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes = Vec::from_iter(ids.iter().filter_map(|&id| self.0.get(id as usize)).flatten().copied());
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl fmt::Debug for TiktokenVocabulary {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "TiktokenVocabulary({} tokens)", self.0.len())
    }
}
