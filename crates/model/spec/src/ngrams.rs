//! Qwen4's n-gram layer, which Transformers calls PLE. It hashes the last few tokens into rows of a huge table.

use std::sync::Arc;

use crate::config::{ConfigError, Fields, as_index};
use crate::features::Applied;
use crate::{Body, ModelSpec, Sublayer};

const LAYERS: &str = "ple_layer_ids";
const BASE: &str = "ngram_vocab_size_base";
/// A GGUF file has the hash's constants, and not the fields that they follow from. Its translation puts them here.
pub(crate) const CONSTANTS: &str = "flowrig_ngram_constants";
/// These bound the time that the search for primes takes. The published model has one layer, and a base of 20 million.
const MAX_LAYERS: usize = 16;
const MAX_HEADS_PER_NGRAM: usize = 64;
const MAX_BASE: usize = 1 << 32;
/// A GPU's thread holds all the positions that its filter reaches in registers.
const MAX_WIDTH: usize = 8;

/// A token's embedding is one row of the table for each head of the hash. From it come a value, and a key for each
/// residual stream. Each stream gets the value as far as it agrees with its key, and also a dilated convolution
/// of that.
#[derive(Clone, Debug, PartialEq)]
pub struct NgramSpec {
    pub hash: Arc<NgramHash>,
    /// The shape of the table, which may have spare rows after those of the last head.
    pub rows: usize,
    pub columns: usize,
    /// The number of positions in a filter. They lie as far apart as the longest n-gram is long.
    pub width: usize,
}

impl NgramSpec {
    pub fn embedding_size(&self) -> usize {
        self.hash.head_sizes.len() * self.columns
    }
}

/// Each length of n-gram from two on has equally many heads, and each head has its own run of the table's rows.
#[derive(Debug, PartialEq)]
pub struct NgramHash {
    /// There is one for each token of the longest n-gram, from the last token back.
    pub multipliers: Vec<u64>,
    /// The number of rows of each head.
    pub head_sizes: Vec<u64>,
    /// This token stands in for any that lies before the sequence's start, or before its own last occurrence.
    pub end_token: u32,
}

impl NgramHash {
    pub const MAX_LEN: usize = 8;

    /// Returns the first row of each head.
    pub fn head_offsets(&self) -> impl Iterator<Item = u64> {
        self.head_sizes.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size)))
    }

    /// Appends each head's row for a `token`, given the tokens before it, the nearest first.
    pub fn rows(&self, token: u32, earlier: impl Iterator<Item = u32>, rows: &mut Vec<usize>) {
        let earlier = earlier.take_while(|&token| token != self.end_token).chain(std::iter::repeat(self.end_token));
        let heads_per_ngram = self.head_sizes.len() / (self.multipliers.len() - 1);
        let mut heads = self.head_offsets().zip(&self.head_sizes);
        let mut hash = u64::from(token).wrapping_mul(self.multipliers[0]);
        for (token, &multiplier) in earlier.zip(&self.multipliers[1..]) {
            hash ^= u64::from(token).wrapping_mul(multiplier);
            rows.extend(heads.by_ref().take(heads_per_ngram).map(|(first, size)| (first + hash % size) as usize));
        }
    }
}

/// Returns the odd multipliers of the n-gram layer with this `index`. They come from SplitMix64, and are so small that
/// no product with a token exceeds an `i64`.
fn multipliers(seed: u64, index: usize, vocab_size: usize, count: usize) -> Vec<u64> {
    const LAYER_STRIDE: u64 = 10_007;
    const GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;
    let bound = i64::MAX as u64 / vocab_size as u64 / 2;
    let draw = |number: u64| {
        let mut bits = seed.wrapping_add(LAYER_STRIDE * index as u64).wrapping_add(GAMMA.wrapping_mul(number + 2));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        2 * ((bits ^ (bits >> 31)) % bound) + 1
    };
    (0..count as u64).map(draw).collect()
}

fn primes_from(first: u64) -> impl Iterator<Item = u64> {
    (first.max(2)..).filter(|&number| (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor)))
}

fn size_within(config: &Fields, name: &str, least: usize, most: usize) -> Result<usize, ConfigError> {
    match config.index(name)?.ok_or_else(|| config.missing(name))? {
        size if (least..=most).contains(&size) => Ok(size),
        _ => Err(config.unsupported(name, format!("a number from {least} to {most} there"))),
    }
}

/// Of several end tokens, the hash takes the first.
fn end_token(config: &Fields, vocab_size: usize) -> Result<u32, ConfigError> {
    const NAME: &str = "eos_token_id";
    let value = config.get(NAME).ok_or_else(|| config.missing(NAME))?;
    let token = as_index(value.get(0).unwrap_or(value)).filter(|&token| token < vocab_size);
    token.map(|token| token as u32).ok_or_else(|| config.invalid(NAME, "a token of the vocabulary"))
}

/// Reads the n-gram layer that has this `index` among them.
fn ngram_layer(config: &Fields, spec: &ModelSpec, index: usize) -> Result<NgramSpec, ConfigError> {
    let len = size_within(config, "ngram_size", 2, NgramHash::MAX_LEN)?;
    let heads = (len - 1) * size_within(config, "heads_per_ngram", 1, MAX_HEADS_PER_NGRAM)?;
    let size = config.size("ple_embed_dim")?.unwrap_or(spec.hidden_size);
    if !size.is_multiple_of(heads) {
        return Err(config.invalid("ple_embed_dim", format!("a multiple of the {heads} heads of all n-grams")));
    }
    let (multipliers, head_sizes, rows) = match config.object(CONSTANTS)? {
        Some(constants) => {
            let list = |name, len, most: u64| {
                let number = |value: &serde_json::Value| value.as_u64().filter(|number| (1..=most).contains(number));
                let list = constants.list(name, &format!("numbers from 1 to {most}"), number)?;
                list.filter(|list| list.len() == len).ok_or_else(|| constants.invalid(name, format!("{len} numbers")))
            };
            let multipliers = list("layer_multipliers", len, i64::MAX as u64 / spec.vocab_size as u64)?;
            let head_sizes = list("head_vocab_sizes", heads, MAX_BASE as u64)?;
            let rows = size_within(&constants, "rows", head_sizes.iter().sum::<u64>() as usize, usize::MAX)?;
            (multipliers, head_sizes, rows)
        }
        None => {
            let seed = config.index("seed")?.ok_or_else(|| config.missing("seed"))? as u64;
            let base = size_within(config, BASE, 1, MAX_BASE)? as u64;
            let head_sizes = Vec::from_iter(primes_from(base).skip(index * heads).take(heads));
            let multiple = config.required_size("make_ngram_vocab_size_divisible_by")?;
            let rows = (head_sizes.iter().sum::<u64>() as usize).next_multiple_of(multiple);
            (multipliers(seed, index, spec.vocab_size, len), head_sizes, rows)
        }
    };
    Ok(NgramSpec {
        hash: Arc::new(NgramHash { multipliers, head_sizes, end_token: end_token(config, spec.vocab_size)? }),
        rows,
        columns: size / heads,
        width: size_within(config, "ple_conv_kernel_size", 2, MAX_WIDTH)?,
    })
}

/// Starts each layer that the config lists, counting from one, with an n-gram layer.
pub(crate) fn ngram_layers(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let count = spec.layer_count();
    let layer = |value| as_index(value)?.checked_sub(1).filter(|&layer| layer < count);
    let mut layers = config.list(LAYERS, &format!("numbers from 1 to {count}"), layer)?.unwrap_or_default();
    layers.sort_unstable();
    layers.dedup();
    if layers.len() > MAX_LAYERS {
        return Err(config.unsupported(LAYERS, format!("at most {MAX_LAYERS} such layers")));
    }
    for (index, layer) in layers.into_iter().enumerate() {
        let first = spec.sublayers.partition_point(|sublayer| sublayer.layer < layer);
        let body = Body::Ngrams(ngram_layer(config, spec, index)?);
        spec.sublayers.insert(first, Sublayer { body, ..spec.sublayers[first].clone() });
    }
    Ok(())
}
