//! What encoders have and decoders lack, and the head that gives one vector for a whole text.

use crate::{Activation, ModelSpec};

/// The kind of the norms of the residual stream. Those of heads and of a body's output are always RMS norms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    Layer { has_bias: bool },
}

/// Attention in both directions, which keeps no cache. It has as many KV heads as query heads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bidirectional {
    /// With this, a token sees only those that are at most so far before or after it.
    pub reach: Option<usize>,
    /// Whether each head has a learned bias for each bucket of distances. All layers share these.
    pub has_distance_biases: bool,
}

impl Bidirectional {
    pub const BUCKETS: usize = 32;
    /// Keys that are further away than this lie in the last bucket of their side.
    pub const MAX_DISTANCE: isize = 128;

    /// Returns the bucket of a key that lies `distance` after its query. As in T5, each of the nearest eight distances
    /// has its own, and then there are two for each doubling.
    pub fn bucket(distance: isize) -> usize {
        let side = Self::BUCKETS / 2;
        let bucket = match distance.unsigned_abs() {
            near @ ..8 => near,
            far => (far.pow(2).ilog2() as usize + 2).min(side - 1),
        };
        bucket + if distance > 0 { side } else { 0 }
    }
}

/// A text encoder adds these embeddings to those of its tokens, and normalises the sum. Its first sublayer then needs
/// no norm before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EncoderInput {
    /// The number of rows in the table of positions, if there is one.
    pub positions: Option<usize>,
    /// RoBERTa and MPNet count positions on from the id of their padding token.
    pub positions_after: Option<u32>,
    /// The number of rows in the table of token types, if there is one.
    pub types: Option<usize>,
}

/// The head of a model that gives a vector or scores for a whole text, in place of logits for each token.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolerSpec {
    pub pooling: PoolingMode,
    /// These follow the pooling, one after the other.
    pub layers: Vec<HeadLayer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolingMode {
    /// The first token, which is BERT's `[CLS]`.
    First,
    Last,
    Mean,
    Max,
}

impl std::fmt::Display for PoolingMode {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(match self {
            Self::First => "the first token",
            Self::Last => "the last token",
            Self::Mean => "the mean of the tokens",
            Self::Max => "the maximum over the tokens",
        })
    }
}

/// A layer of a pooler. Its module lies within the model's root in the checkpoint, or else outside of it.
#[derive(Clone, Debug, PartialEq)]
pub enum HeadLayer {
    Dense {
        module: String,
        outputs: usize,
        has_bias: bool,
        activation: Activation,
    },
    /// A norm of the model's own kind.
    Norm {
        module: &'static str,
    },
    /// The logits of a token for "no" and of one for "yes". The text's one score is the second less the first.
    Verdict([u32; 2]),
}

impl PoolerSpec {
    /// Returns the number of values that it gives for a text, in a model with this width.
    pub fn width(&self, hidden_size: usize) -> usize {
        self.layers.iter().fold(hidden_size, |width, layer| match layer {
            HeadLayer::Dense { outputs, .. } => *outputs,
            HeadLayer::Norm { .. } => width,
            HeadLayer::Verdict(_) => 1,
        })
    }

    pub fn gives_verdict(&self) -> bool {
        matches!(self.layers.last(), Some(HeadLayer::Verdict(_)))
    }
}

impl ModelSpec {
    pub fn is_encoder(&self) -> bool {
        self.attentions().any(|(_, attention)| attention.bidirectional.is_some())
    }

    /// Whether a text has to go through the model in one step. Only its last token can be pooled from a later one.
    pub fn takes_whole_prompts(&self) -> bool {
        self.is_encoder() || self.pooler.as_ref().is_some_and(|pooler| pooler.pooling != PoolingMode::Last)
    }
}
