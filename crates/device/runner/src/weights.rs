//! A model's tensors, sorted by their use and still in their files.

use flowrig_checkpoint::Tensor;
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_spec::{ModelSpec, Shard};

use crate::LinearWeights;

/// A dense feed-forward layer, or one expert.
pub struct GatedWeights<'a> {
    pub gate_up: LinearWeights<'a>,
    pub down: LinearWeights<'a>,
}

pub struct LayerWeights<'a> {
    pub attention_norm: Tensor<'a>,
    pub qkv: LinearWeights<'a>,
    pub head_norms: Option<[Tensor<'a>; 2]>,
    pub sinks: Option<Tensor<'a>>,
    pub attention_output: LinearWeights<'a>,
    pub feed_forward_norm: Tensor<'a>,
    pub router: Option<LinearWeights<'a>>,
    /// One, unless there is a router.
    pub feed_forwards: Vec<GatedWeights<'a>>,
    pub output_norms: Option<[Tensor<'a>; 2]>,
}

pub struct Weights<'a> {
    pub spec: &'a ModelSpec,
    /// `None` if they are whole.
    pub shard: Option<&'a Shard>,
    /// `None` if the output layer is the table too.
    pub embeddings: Option<LinearWeights<'a>>,
    pub layers: Vec<LayerWeights<'a>>,
    pub final_norm: Tensor<'a>,
    pub output: LinearWeights<'a>,
    pub(crate) unused: Vec<&'a str>,
}

impl Weights<'_> {
    /// Tensors of the checkpoint that the config has no use for.
    pub fn unused(&self) -> &[&str] {
        &self.unused
    }

    /// The format of the checkpoint's attention layers. Sixteen bits lose nothing that quantized ones have kept.
    pub fn format(&self) -> FloatFormat {
        self.layers[0].qkv.float_format().unwrap_or(FloatFormat::Bf16)
    }

    pub fn is_quantized(&self) -> bool {
        self.linears().any(|linear| linear.float_format().is_none())
    }

    /// Routers aside, which are tiny.
    pub fn linears(&self) -> impl Iterator<Item = &LinearWeights<'_>> {
        let attention = self.layers.iter().flat_map(|layer| [&layer.qkv, &layer.attention_output]);
        let feed_forwards = self.layers.iter().flat_map(|layer| &layer.feed_forwards);
        let tables = self.embeddings.iter().chain([&self.output]).filter(|table| table.outputs > 0);
        attention.chain(feed_forwards.flat_map(|gated| [&gated.gate_up, &gated.down])).chain(tables)
    }

    /// The size of the weights as served, in `format` or else in the checkpoint's own.
    pub fn bytes(&self, format: Option<WeightFormat>) -> usize {
        self.linears().map(|linear| linear.bytes(format)).sum()
    }

    /// The formats that they are then served in.
    pub fn formats(&self, format: Option<WeightFormat>) -> Vec<WeightFormat> {
        self.linears().map(|linear| linear.format(format)).fold(Vec::new(), |mut formats, format| {
            if !formats.contains(&format) {
                formats.push(format);
            }
            formats
        })
    }
}
