//! The matrices of a model, and the names by which a quantization config refers to them.
//!
//! A config does not say what its modules are called, and families differ: `mlp` in one is `block_sparse_moe` or
//! `feed_forward` in another. So each pattern is tried on names that are written with the words it uses itself.

use super::{Latent, Shape};

/// The groups of weights that a cost model treats differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The projections of attention that tensor parallelism cuts by query heads.
    Attention,
    /// The projections to keys and values, or the first ones of latent attention, of which ranks may hold copies.
    KeysAndValues,
    /// Feed-forward layers and shared experts.
    FeedForward,
    Experts,
    Output,
    Embeddings,
}

/// A piece of a module's name that families spell differently.
#[derive(Clone, Copy, PartialEq)]
enum Piece {
    Root,
    Layers,
    Attention,
    FeedForward,
    SharedExperts,
    Query,
    Key,
    Value,
    AttentionOutput,
    QueryDown,
    QueryUp,
    KvDown,
    KvUp,
    Gate,
    Up,
    Down,
    UngatedUp,
    UngatedDown,
}

/// The spellings of each piece, in the order of [`Piece`]. The first is the usual one.
const SPELLINGS: [&[&str]; 18] = [
    &[
        "model",
        "model.language_model",
        "language_model.model",
        "language_model",
        "model.decoder",
        "transformer",
        "gpt_neox",
    ],
    &["layers", "h"],
    &["self_attn", "self_attention", "attention", "attn"],
    &["mlp", "block_sparse_moe", "feed_forward", "ffn"],
    &["shared_experts", "shared_expert", "shared_mlp"],
    &["q_proj", "qkv_proj", "query_key_value", "c_attn", "wqkv", "wq"],
    &["k_proj", "qkv_proj", "query_key_value", "c_attn", "wqkv", "wk"],
    &["v_proj", "qkv_proj", "query_key_value", "c_attn", "wqkv", "wv"],
    &["o_proj", "out_proj", "c_proj", "dense", "wo"],
    &["q_a_proj", "fused_qkv_a_proj"],
    &["q_b_proj"],
    &["kv_a_proj_with_mqa", "fused_qkv_a_proj"],
    &["kv_b_proj"],
    &["gate_proj", "gate_up_proj", "w1"],
    &["up_proj", "gate_up_proj", "w3"],
    &["down_proj", "w2"],
    &["up_proj", "dense_h_to_4h", "c_fc", "fc_in", "fc1"],
    &["down_proj", "dense_4h_to_h", "c_proj", "fc_out", "fc2"],
];

/// The words of families whose spellings a pattern may match without naming them, as `.*\.w[123]` does.
fn family_words(family: &str) -> &'static str {
    match family {
        "mixtral" | "phimoe" | "minimax_m2" => "block_sparse_moe w1 w2 w3",
        "phi3" => "qkv_proj gate_up_proj",
        "qwen2_moe" => "shared_expert",
        _ => "",
    }
}

/// How a pattern refers to a layer's experts.
#[derive(Clone, Copy, PartialEq)]
enum ExpertStyle {
    /// As in `experts.0.down_proj`.
    Numbered,
    /// As in `experts.down_proj`.
    Stacked,
    /// As in `experts$`.
    Whole,
}

/// One spelling for each piece of a name.
#[derive(PartialEq)]
pub(super) struct Spelling {
    words: [&'static str; SPELLINGS.len()],
    experts: ExpertStyle,
}

fn mentions(text: &str, word: &str) -> bool {
    let is_in_word = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    text.match_indices(word)
        .any(|(at, _)| !text[..at].ends_with(is_in_word) && !text[at + word.len()..].starts_with(is_in_word))
}

impl Spelling {
    pub fn of(pattern: &str, family: &str) -> Self {
        let text = pattern.replace(r"\.", ".").replace(r"\b", " ");
        let choose = |spellings: &[&'static str]| {
            let longest_in = |text| spellings.iter().filter(|word| mentions(text, word)).max_by_key(|word| word.len());
            *longest_in(&text).or_else(|| longest_in(family_words(family))).unwrap_or(&spellings[0])
        };
        let experts = if ["experts.gate_up_proj", "experts.down_proj"].iter().any(|name| mentions(&text, name)) {
            ExpertStyle::Stacked
        } else if mentions(&text, "experts$") {
            ExpertStyle::Whole
        } else {
            ExpertStyle::Numbered
        };
        Self { words: SPELLINGS.map(choose), experts }
    }

    pub fn name(&self, module: &Module) -> String {
        let word = |piece: Piece| self.words[piece as usize];
        let root = word(Piece::Root);
        let Some((layer, holder, matrix)) = module.place else {
            return match module.part {
                Part::Embeddings => format!("{root}.embed_tokens"),
                _ if root.starts_with("language_model") => "language_model.lm_head".into(),
                _ => "lm_head".into(),
            };
        };
        let (feed_forward, matrix) = (word(Piece::FeedForward), word(matrix));
        let inner = match (module.part, self.experts) {
            // Engines fuse the experts of a layer, so all have the format of the first.
            (Part::Experts, ExpertStyle::Numbered) => format!("{feed_forward}.experts.0.{matrix}"),
            (Part::Experts, ExpertStyle::Stacked) => format!("{feed_forward}.experts.{matrix}"),
            (Part::Experts, ExpertStyle::Whole) => format!("{feed_forward}.experts"),
            _ if holder == Piece::SharedExperts => format!("{feed_forward}.{}.{matrix}", word(holder)),
            _ => format!("{}.{matrix}", word(holder)),
        };
        format!("{root}.{}.{layer}.{inner}", word(Piece::Layers))
    }
}

/// One matrix, or the matching matrices of all of a layer's experts.
pub(super) struct Module {
    pub part: Part,
    pub weights: f64,
    /// The layer, the module within it that holds the matrix, and the matrix. The two tables have no such place.
    place: Option<(usize, Piece, Piece)>,
}

impl Module {
    pub fn layer(&self) -> Option<usize> {
        self.place.map(|(layer, ..)| layer)
    }

    pub fn table(shape: &Shape, part: Part) -> Self {
        Self { part, weights: shape.vocab_size as f64 * shape.hidden_size as f64, place: None }
    }

    pub fn of_layer(shape: &Shape, layer: usize, has_experts: bool) -> Vec<Self> {
        let (hidden, mut modules) = (shape.hidden_size, Vec::new());
        let mut add = |part, holder, matrix, sizes: [usize; 3]| {
            let weights = sizes.iter().map(|&size| size as f64).product();
            modules.push(Self { part, weights, place: Some((layer, holder, matrix)) });
        };
        let mut attention = |part, matrix, sizes| add(part, Piece::Attention, matrix, sizes);
        attention(Part::Attention, Piece::AttentionOutput, [shape.heads, shape.head_size, hidden]);
        match shape.latent {
            None => {
                attention(Part::Attention, Piece::Query, [hidden, shape.heads, shape.head_size]);
                attention(Part::KeysAndValues, Piece::Key, [hidden, shape.kv_heads, shape.head_size]);
                attention(Part::KeysAndValues, Piece::Value, [hidden, shape.kv_heads, shape.head_size]);
            }
            Some(Latent { kv_rank, query_rank, plain_size, rope_size }) => {
                let query = if query_rank.is_some() { Piece::QueryUp } else { Piece::Query };
                attention(Part::KeysAndValues, Piece::QueryDown, [hidden, query_rank.unwrap_or(0), 1]);
                attention(Part::Attention, query, [query_rank.unwrap_or(hidden), shape.heads, plain_size + rope_size]);
                attention(Part::KeysAndValues, Piece::KvDown, [hidden, kv_rank + rope_size, 1]);
                attention(Part::Attention, Piece::KvUp, [kv_rank, shape.heads, plain_size + shape.head_size]);
            }
        }
        let matrices: &[Piece] = if shape.is_gated {
            &[Piece::Gate, Piece::Up, Piece::Down]
        } else {
            &[Piece::UngatedUp, Piece::UngatedDown]
        };
        for &matrix in matrices {
            match shape.experts.filter(|_| has_experts) {
                None => add(Part::FeedForward, Piece::FeedForward, matrix, [hidden, shape.feed_forward_size, 1]),
                Some(experts) => {
                    add(Part::Experts, Piece::FeedForward, matrix, [hidden, experts.size, experts.count]);
                    add(Part::FeedForward, Piece::SharedExperts, matrix, [hidden, experts.shared_size, 1]);
                }
            }
        }
        modules.retain(|module| module.weights > 0.0);
        modules
    }
}
