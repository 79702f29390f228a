//! A prompt as a chain of hashes. This needs no tokenizer, since texts that begin alike have tokens that begin alike.

/// A token is about four bytes of English text, and exactly four as an id.
const BYTES_PER_TOKEN: usize = size_of::<u32>();
const FIRST_BLOCK_BYTES: usize = 16 * BYTES_PER_TOKEN;
/// Blocks double in size after this many, so a long prompt has few, and a prefix is known to within a few percent.
const BLOCKS_PER_SIZE: usize = 16;
/// A picture counts as this many tokens. Its real number, from a few dozen to thousands, depends on the model.
const PICTURE_TOKENS: usize = 1024;
/// Token ids are read from this many bytes of JSON at a time.
const JSON_CHUNK_BYTES: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Prompt {
    pub(crate) tokens: usize,
    pub(crate) blocks: Vec<Block>,
}

/// A run of the prompt's bytes that is hashed as one link of the chain. It is unrelated to the blocks of the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    /// This is the hash of the whole prompt up to the end of the block.
    pub hash: u64,
    /// The block ends at this token.
    pub end: usize,
}

impl Prompt {
    /// Returns a prompt that shares no prefix with any prompt made from another `key`.
    pub fn unique(key: u64, tokens: usize) -> Self {
        let first = Block { hash: key, end: FIRST_BLOCK_BYTES / BYTES_PER_TOKEN };
        Self { tokens, blocks: Vec::from_iter((first.end <= tokens).then_some(first)) }
    }

    pub fn tokens(&self) -> usize {
        self.tokens
    }
}

pub struct PromptHasher {
    chain: [u8; 32],
    open_block: Vec<u8>,
    bytes: usize,
    blocks: Vec<Block>,
    has_pictures: bool,
}

impl PromptHasher {
    /// Prompts with different salts share nothing.
    pub fn new(salt: &str) -> Self {
        Self {
            chain: blake3::hash(salt.as_bytes()).into(),
            open_block: Vec::new(),
            bytes: 0,
            blocks: Vec::new(),
            has_pictures: false,
        }
    }

    pub fn push_text(&mut self, mut text: &[u8]) {
        while !text.is_empty() {
            let size = FIRST_BLOCK_BYTES << (self.blocks.len() / BLOCKS_PER_SIZE);
            let (taken, rest) = text.split_at(text.len().min(size - self.open_block.len()));
            self.open_block.extend_from_slice(taken);
            self.bytes += taken.len();
            text = rest;
            if self.open_block.len() == size {
                self.chain = blake3::keyed_hash(&self.chain, &self.open_block).into();
                let hash = u64::from_le_bytes(*self.chain.first_chunk().expect("a hash is longer"));
                self.blocks.push(Block { hash, end: self.bytes / BYTES_PER_TOKEN });
                self.open_block.clear();
            }
        }
    }

    pub fn push_tokens(&mut self, ids: impl Iterator<Item = u32>) {
        self.push_text(Vec::from_iter(ids.map(u32::to_le_bytes)).as_flattened());
    }

    /// Adds the numbers in a JSON array that has no strings, as [`Self::push_tokens`] would. A JSON parser takes
    /// several times as long.
    pub fn push_json_tokens(&mut self, json: &str) {
        // An id and its separator take two bytes or more, and one more place is for the id that is still being read.
        let mut ids = [[0; BYTES_PER_TOKEN]; JSON_CHUNK_BYTES / 2 + 1];
        let mut id = 0_u32;
        let mut was_digit = false;
        for chunk in json.as_bytes().chunks(JSON_CHUNK_BYTES) {
            let mut count = 0;
            // The lengths of ids cannot be predicted, so this loop has no branch on them. It stores the id at every
            // byte, and moves to the next place at the id's end.
            for byte in chunk {
                let digit = u32::from(byte.wrapping_sub(b'0'));
                let is_digit = digit < 10;
                ids[count] = id.to_le_bytes();
                count += usize::from(was_digit & !is_digit);
                id = std::hint::select_unpredictable(is_digit, id.wrapping_mul(10).wrapping_add(digit), 0);
                was_digit = is_digit;
            }
            self.push_text(ids[..count].as_flattened());
        }
    }

    /// Adds a picture by its URL or its data, whose length says nothing of its tokens.
    pub fn push_picture(&mut self, source: &[u8]) {
        let mut text = [0; PICTURE_TOKENS * BYTES_PER_TOKEN];
        blake3::Hasher::new().update(source).finalize_xof().fill(&mut text);
        self.push_text(&text);
        self.has_pictures = true;
    }

    pub fn has_pictures(&self) -> bool {
        self.has_pictures
    }

    pub fn finish(self) -> Prompt {
        Prompt { tokens: self.bytes.div_ceil(BYTES_PER_TOKEN), blocks: self.blocks }
    }
}
