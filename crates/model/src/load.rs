//! Puts a model on a device.

use std::io;

use flowrig_checkpoint::Tensor;
use flowrig_quant::WeightFormat;
use flowrig_scheduler::Capacity;
use flowrig_spec::{LayerSpec, ModelSpec};

use crate::decoder::{Buffers, Layer, Rotary};
use crate::{CacheSettings, Decoder, Device, LinearWeights, Projection, Weights};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// `None` keeps the checkpoint's precision.
    pub weight_format: Option<WeightFormat>,
    pub cache: CacheSettings,
    pub max_step_tokens: usize,
    /// How many tokens the tokenizer has. The output layer may have more rows, which are never drawn.
    pub tokenizer_len: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("a KV cache of {max_bytes} bytes holds no block; raise --kv-cache-memory-bytes to at least {block_bytes}")]
    CacheTooSmall { max_bytes: usize, block_bytes: usize },
    #[error("the model could not be loaded: {0}")]
    Device(#[from] io::Error),
}

impl<D: Device> Decoder<D> {
    pub fn load(device: D, weights: &Weights, settings: Settings) -> Result<Self, LoadError> {
        Loader { device, spec: weights.spec, settings }.load(weights)
    }
}

struct Loader<'a, D> {
    device: D,
    spec: &'a ModelSpec,
    settings: Settings,
}

impl<D: Device> Loader<'_, D> {
    fn linear(&mut self, weights: &LinearWeights) -> io::Result<D::Linear> {
        self.device.linear(weights, self.settings.weight_format.unwrap_or(WeightFormat::Float(weights.format())))
    }

    fn projection(&mut self, norm: Option<&Tensor>, weights: &LinearWeights) -> io::Result<Projection<D>> {
        let norm = norm.map(|gains| self.device.norm(gains.to_vec()?, self.spec.norm_epsilon)).transpose()?;
        Ok(Projection { norm, linear: self.linear(weights)? })
    }

    fn buffers(&mut self, rows: usize) -> io::Result<Buffers<D>> {
        let LayerSpec { attention, feed_forward } = &self.spec.layers[0];
        Ok(Buffers {
            hidden: self.device.buffer(rows, self.spec.hidden_size)?,
            attended: self.device.buffer(rows, attention.query_size())?,
            gated: self.device.buffer(rows, feed_forward.size)?,
        })
    }

    fn load(mut self, weights: &Weights) -> Result<Decoder<D>, LoadError> {
        let (spec, Settings { max_step_tokens: rows, cache: cache_settings, .. }) = (self.spec, self.settings);
        let (mut layers, mut rotaries) = (Vec::new(), Vec::<Rotary<D>>::new());
        for (layer, weights) in spec.layers.iter().zip(&weights.layers) {
            let frequencies = layer.attention.rope.frequencies();
            let rotary = rotaries.iter().position(|rotary| rotary.frequencies == frequencies).unwrap_or(rotaries.len());
            if rotary == rotaries.len() {
                let rotations = self.device.buffer(rows, 2 * frequencies.len())?;
                rotaries.push(Rotary { frequencies, table: Vec::new(), rotations });
            }
            layers.push(Layer {
                qkv: self.projection(Some(&weights.attention_norm), &weights.qkv)?,
                rotary,
                attention_output: self.projection(None, &weights.attention_output)?,
                gate_up: self.projection(Some(&weights.feed_forward_norm), &weights.gate_up)?,
                down: self.projection(None, &weights.down)?,
            });
        }
        let embeddings = weights.embeddings.as_ref().map(|table| self.linear(table)).transpose()?;
        let output = self.projection(Some(&weights.final_norm), &weights.output)?;

        let logit_rows = rows.min(self.device.max_logit_rows(spec.vocab_size));
        let (all_rows, qkv) = (self.buffers(rows)?, self.device.buffer(rows, weights.layers[0].qkv.rows())?);
        let (queried_rows, logits) = (self.buffers(logit_rows)?, self.device.buffer(logit_rows, spec.vocab_size)?);

        let attention: Vec<_> = spec.layers.iter().map(|layer| &layer.attention).collect();
        let (cache, blocks, block_bytes) = self.device.cache(&attention, cache_settings)?;
        if blocks == 0 {
            return Err(LoadError::CacheTooSmall { max_bytes: cache_settings.max_bytes, block_bytes });
        }
        let (block_size, vocab_size) = (cache_settings.block_size, spec.vocab_size);
        Ok(Decoder {
            device: self.device,
            embeddings,
            layers,
            output,
            rotaries,
            cache,
            cache_bytes: blocks * block_bytes,
            all_rows,
            qkv,
            queried_rows,
            logits,
            logit_rows,
            drawable: self.settings.tokenizer_len.min(vocab_size),
            capacity: Capacity { blocks, block_size, vocab_size, max_step_tokens: rows, steps_in_flight: 1 },
            submitted: None,
        })
    }
}
