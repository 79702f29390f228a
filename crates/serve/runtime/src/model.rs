//! A model whose weights have been found, and the formats and sizes that it gets on some hardware.

use anyhow::{Result, bail};
use flowrig_device::backend::{Hardware, show_bytes};
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_server::ServedModel;
use flowrig_weights::Weights;
use tracing::{info, warn};

use crate::settings::{ModelSettings, Quantization};
use crate::tower::TowerToLoad;

/// The served model, a draft model, or a rank's shard. None of its weights has been read yet.
pub struct ModelToLoad<'a> {
    /// The log calls it "model" or "draft model".
    pub role: &'static str,
    pub name: &'a str,
    pub weights: &'a Weights<'a>,
    /// Only the served model has a tower, and only on the first rank.
    pub tower: Option<&'a TowerToLoad<'a>>,
    pub quantization: Option<Quantization>,
    /// No sequence is longer than this.
    pub max_len: usize,
    pub tokenizer_len: usize,
}

impl<'a> ModelToLoad<'a> {
    pub fn served(settings: &'a ModelSettings, weights: &'a Weights<'a>, model: &ServedModel) -> Self {
        Self {
            role: "model",
            name: &settings.model,
            weights,
            tower: None,
            quantization: settings.quantization,
            max_len: model.limits.max_model_len,
            tokenizer_len: model.tokenizer.id_count(),
        }
    }

    fn quantized_format(&self) -> Option<WeightFormat> {
        self.quantization.and_then(Quantization::format)
    }

    /// Returns the format of the weights, where `None` keeps each tensor's own.
    pub fn weight_format(&self, hardware: &dyn Hardware) -> Option<WeightFormat> {
        self.quantized_format().or(hardware.formats(self.weights).0.map(WeightFormat::Float))
    }

    pub fn cache_format(&self, hardware: &dyn Hardware) -> CacheFormat {
        let (float, cache) = hardware.formats(self.weights);
        cache.unwrap_or_else(|| match self.quantized_format() {
            // Quantized weights come with eight-bit activations, so a cache wider than sixteen bits would gain nothing.
            Some(_) => FloatFormat::Bf16.into(),
            None => float.unwrap_or(self.weights.format()).into(),
        })
    }

    pub(crate) fn weight_bytes(&self, hardware: &dyn Hardware) -> usize {
        hardware.weight_bytes(self.weights, self.weight_format(hardware))
    }

    /// Returns the size of one token's KV.
    pub(crate) fn token_bytes(&self, hardware: &dyn Hardware) -> usize {
        self.cache_format(hardware).head_bytes(self.weights.program.kv_values_per_token())
    }

    /// Returns the memory that the tower takes, with its buffers.
    pub(crate) fn tower_bytes(&self, hardware: &dyn Hardware) -> usize {
        self.tower.map_or(0, |tower| tower.bytes(hardware, self.weight_format(hardware)))
    }

    pub(crate) fn layer_formats(&self, hardware: &dyn Hardware) -> Vec<WeightFormat> {
        let wanted = self.weight_format(hardware);
        self.weights.distinct_formats(|linear| hardware.layer_format(linear, wanted))
    }

    /// Lists the formats that the weights are served in, as the log and the fingerprint have them.
    pub(crate) fn format_names(&self, hardware: &dyn Hardware) -> String {
        Vec::from_iter(self.layer_formats(hardware).iter().map(ToString::to_string)).join(" and ")
    }

    /// Returns the most tokens in a step.
    pub(crate) fn step_tokens(&self, hardware: &dyn Hardware, settings: &ModelSettings) -> usize {
        // A step of whole prompts ends at the first that does not fit, so it is given more room.
        let (least, factor) = if self.weights.spec.takes_whole_prompts() { (self.max_len, 2) } else { (1, 1) };
        let asked = settings.max_num_batched_tokens.map(|asked| asked.max(least));
        let default = (factor * hardware.default_step_tokens()).max(least);
        // Ranks must agree on the number, so it cannot depend on their shards, or on a tower that only one has.
        if self.weights.shard.is_some() {
            return asked.unwrap_or(default);
        }
        let wanted = asked.unwrap_or(default.max(self.tower.map_or(1, TowerToLoad::min_step_tokens)));
        hardware.max_step_tokens(&self.weights.program, wanted)
    }

    /// Returns the advice for a model that does not fit.
    pub(crate) fn smaller_weights(&self) -> &'static str {
        match self.quantized_format() {
            _ if self.tower.is_some() => "--language-model-only, --quantization or a smaller model",
            _ if self.weights.is_quantized() => "a smaller model",
            None => "--quantization int8 or a smaller model",
            Some(WeightFormat::Int8) => "--quantization int4 or a smaller model",
            Some(_) => "a smaller model",
        }
    }

    /// Logs what is about to be loaded, and returns the size of its weights and its tower.
    pub(crate) fn announce(&self, hardware: &dyn Hardware, settings: &ModelSettings) -> Result<usize> {
        let Self { role, name, weights, max_len, .. } = self;
        match self.quantization {
            Some(Quantization::Fp8) => info!("--quantization fp8 selects eight bits, which are int8"),
            Some(Quantization::Stored) if !weights.is_quantized() => {
                bail!("the {role} {name:?} is in floats, but its quantization names a kind of file; use int8 or int4")
            }
            _ => {}
        }
        let step_tokens = self.step_tokens(hardware, settings);
        if settings.max_num_batched_tokens.is_some_and(|asked| asked > step_tokens) {
            info!(
                "--max-num-batched-tokens is lowered to {step_tokens} for the {role}, which is the most that this GPU takes"
            );
        }
        if settings.max_num_batched_tokens.is_some_and(|asked| asked < step_tokens) {
            info!("--max-num-batched-tokens is raised to {step_tokens}, since a text has to fit into one step");
        }
        if weights.spec.takes_whole_prompts() && step_tokens < *max_len {
            warn!("texts above {step_tokens} tokens will be refused, since this GPU takes no more in a step");
        }
        if let Some(pooler) = weights.spec.pooler.as_ref().filter(|_| weights.shard.is_none_or(|own| own.rank() == 0)) {
            info!("pooling: {}, into a vector of length {}", pooler.pooling, pooler.width(weights.spec.hidden_size));
        }
        let bytes = self.weight_bytes(hardware);
        let size = format!("{} of {} weights", show_bytes(bytes), self.format_names(hardware));
        match weights.shard {
            Some(shard) => info!("{shard}, {size}"),
            None => info!("{role}: {name:?}, {size}, context of {max_len} tokens"),
        }
        let has_int4 = self.layer_formats(hardware).contains(&WeightFormat::Int4);
        if has_int4 && weights.shard.is_none_or(|shard| shard.rank() == 0) {
            info!("int4 is not calibrated; `flowrig quantize MODEL -q int4 -o FOLDER` is more accurate");
        }
        self.tower.inspect(|tower| tower.announce(hardware, self.weight_format(hardware)));
        Ok(bytes + self.tower_bytes(hardware))
    }
}
