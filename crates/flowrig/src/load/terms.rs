//! What two workers must have in common for one to use the other's KV, and give the bits that it would alone.

use anyhow::Result;
use flowrig_model::Weights;

use super::{Hardware, Part, SmallFiles};
use crate::cli::ModelOptions;

impl SmallFiles {
    pub fn kv_terms(&self, hardware: &Hardware, options: &ModelOptions) -> Result<Vec<(String, String)>> {
        let tensors = self.folder.tensors()?;
        let weights = Weights::find(&self.spec, &tensors)?;
        let (weight_format, cache_format) = hardware.formats(options, &Part::served(options, &weights, &self.model));
        let weight_formats = Vec::from_iter(weights.formats(weight_format).iter().map(ToString::to_string));
        let kernels = match hardware {
            Hardware::Cpu(cores) => cores.isa.name().into(),
            Hardware::Gpu(card) => card.adapter.identity(),
        };
        let terms = [
            ("flowrig's version", env!("CARGO_PKG_VERSION").into()),
            ("the model's files", self.folder.fingerprint()?),
            ("the device or instruction set", kernels),
            ("the weights' format", weight_formats.join(" and ")),
            ("--kv-cache-dtype", cache_format.to_string()),
            ("--block-size", options.block_tokens().to_string()),
            ("whether --max-model-len selects LongRoPE's short factors", self.has_short_rope().to_string()),
        ];
        Ok(terms.map(|(name, value)| (name.into(), value)).into())
    }
}
