//! The matrices of a model, and the names by which a quantization config refers to them.
//!
//! A config does not say what its modules are called, and families differ: `mlp` in one is `block_sparse_moe` or
//! `feed_forward` in another. So each pattern is tried on names that are written with the words it uses itself.

/// The groups of weights that a cost model treats differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The projections that tensor parallelism cuts evenly: those of queries and outputs, or of a recurrent sublayer.
    Attention,
    /// The projections to keys and values, an indexer's, or the first ones of latent attention. Ranks may hold copies.
    KeysAndValues,
    /// Feed-forward layers and shared experts.
    FeedForward,
    Experts,
    Output,
    Embeddings,
}

/// A piece of a module's name that families spell differently.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Piece {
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
        "lfm2" | "lfm2_moe" => "feed_forward w1 w2 w3 out_proj",
        "phi3" => "qkv_proj gate_up_proj",
        "qwen2_moe" | "qwen3_next" | "qwen3_5_moe_text" | "qwen4_exp_text" | "qwen4_moe_text" => "shared_expert",
        _ => "",
    }
}

/// How a pattern refers to a layer's experts.
#[derive(Clone, Copy, PartialEq)]
enum ExpertStyle {
    /// The pattern is written as in `experts.0.down_proj`.
    Numbered,
    /// The pattern is written as in `experts.down_proj`.
    Stacked,
    /// The pattern is written as in `experts$`.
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
        let feed_forward = word(Piece::FeedForward);
        let inner = match module.name {
            Name::Table if module.part == Part::Embeddings => return format!("{root}.embed_tokens"),
            Name::Table if root.starts_with("language_model") => return "language_model.lm_head".into(),
            Name::Table => return "lm_head".into(),
            Name::Own(name) => name.into(),
            Name::Usual(_, matrix) if module.part == Part::Experts => match self.experts {
                // Engines fuse the experts of a layer, so all have the format of the first.
                ExpertStyle::Numbered => format!("{feed_forward}.experts.0.{}", word(matrix)),
                ExpertStyle::Stacked => format!("{feed_forward}.experts.{}", word(matrix)),
                ExpertStyle::Whole => format!("{feed_forward}.experts"),
            },
            Name::Usual(holder @ Piece::SharedExperts, matrix) => {
                format!("{feed_forward}.{}.{}", word(holder), word(matrix))
            }
            Name::Usual(holder, matrix) => format!("{}.{}", word(holder), word(matrix)),
        };
        let layer = module.layer.map_or(String::new(), |layer| format!("{}.{layer}.", word(Piece::Layers)));
        format!("{root}.{layer}{inner}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Name {
    /// The embedding table or the output layer.
    Table,
    /// The piece that holds the matrix within its layer, and the piece of the matrix itself.
    Usual(Piece, Piece),
    /// A name within the layer that has only the one spelling of its family.
    Own(&'static str),
}

/// One matrix, or the matching matrices of all of a layer's experts.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Module {
    pub part: Part,
    /// This is `None` outside the layers, as for the two tables.
    pub layer: Option<usize>,
    pub name: Name,
    pub weights: f64,
}

impl Module {
    pub fn table(part: Part, weights: f64) -> Self {
        Self { part, layer: None, name: Name::Table, weights }
    }
}
