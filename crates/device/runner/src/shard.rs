//! Leaves of a model's weights what one rank holds. Nothing is read here.
//!
//! As in Megatron-LM, the first layer of each half is cut by its outputs and the second by its inputs, so that each
//! half ends in one sum over the ranks.

use std::ops::Range;

use flowrig_spec::{AttentionSpec, LayerCut, Shard};

use crate::cut::indices;
use crate::{GatedWeights, LayerWeights, LinearWeights, Weights};

impl<'a> Weights<'a> {
    pub fn cut(mut self, shard: &'a Shard) -> Self {
        let specs = &self.spec.layers[shard.layers.clone()];
        let layers = self.layers.drain(shard.layers.clone()).zip(specs.iter().zip(&shard.cuts));
        let layers = layers.map(|(layer, (spec, cut))| layer.cut(&spec.attention, cut, shard.part)).collect();
        let table = |table: LinearWeights<'a>| table.keep_outputs(&indices(shard.vocabulary.clone()));
        let (embeddings, output) = (self.embeddings.map(table), table(self.output));
        Self { spec: &shard.spec, shard: Some(shard), embeddings, layers, output, ..self }
    }
}

impl LayerWeights<'_> {
    fn cut(mut self, spec: &AttentionSpec, cut: &LayerCut, part: usize) -> Self {
        if cut.heads.len() < spec.heads {
            let channels = |first: usize, heads: &Range<usize>| {
                (first + heads.start) * spec.head_size..(first + heads.end) * spec.head_size
            };
            let (queries, keys) = (channels(0, &cut.heads), channels(spec.heads, &cut.kv_heads));
            let values = channels(spec.heads + spec.kv_heads, &cut.kv_heads);
            self.qkv = self.qkv.keep_outputs(&[queries.clone(), keys, values].map(indices).concat());
            self.attention_output = self.attention_output.keep_inputs(queries, part == 0);
        }
        let held = self.feed_forwards.into_iter().enumerate().filter(|&(expert, _)| cut.holds(part, expert));
        let feed_forwards = held.map(|(_, gated)| gated.cut(&cut.channels, part)).collect();
        Self { feed_forwards, ..self }
    }
}

impl GatedWeights<'_> {
    fn cut(self, channels: &Range<usize>, part: usize) -> Self {
        if channels.len() == self.down.inputs {
            return self;
        }
        let (down, channels) = self.down.keep_places(channels.clone(), part == 0);
        Self { gate_up: self.gate_up.keep_outputs(&channels), down }
    }
}
