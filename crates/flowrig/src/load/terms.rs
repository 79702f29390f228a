//! What two workers must have in common for one to continue the other's reply, or to use its KV.

use anyhow::Result;
use flowrig_checkpoint::Tensors;
use flowrig_model::Weights;

use super::{Hardware, Part, SmallFiles};
use crate::cli::ModelOptions;

/// A setting, by a name that users know, and its value.
type Term = (&'static str, String);

/// A fingerprint has this many hexadecimal digits.
const FINGERPRINT_DIGITS: usize = 16;

impl SmallFiles {
    /// The settings that make one checkpoint compute differently on any machine. `weights` are those of all ranks.
    pub(super) fn formats(&self, hardware: &Hardware, options: &ModelOptions, weights: &Weights) -> [Term; 3] {
        let (weight_format, cache_format) = hardware.formats(options, &Part::served(options, weights, &self.model));
        let weight_formats = Vec::from_iter(weights.formats(weight_format).iter().map(ToString::to_string));
        [
            ("the weights' format", weight_formats.join(" and ")),
            ("--kv-cache-dtype", cache_format.to_string()),
            ("whether --max-model-len selects LongRoPE's short factors", self.has_short_rope().to_string()),
        ]
    }

    /// Names the weights and their formats. It does not depend on the model's name or path, or on the machine.
    pub(super) fn system_fingerprint(&self, tensors: &Tensors, formats: &[Term]) -> Result<String> {
        let formats = Vec::from_iter(formats.iter().map(|(_, value)| value.as_str()));
        let hash = blake3::hash(format!("{} {formats:?}", self.digest(tensors)?).as_bytes());
        Ok(format!("fp_{}", &hash.to_hex()[..FINGERPRINT_DIGITS]))
    }

    /// Reads all the weights on the first call.
    fn digest(&self, tensors: &Tensors) -> Result<&str> {
        if let Some(digest) = self.digest.get() {
            return Ok(digest);
        }
        let digest = self.folder.digest(tensors)?;
        Ok(self.digest.get_or_init(|| digest))
    }

    /// All that the bits of the KV depend on.
    pub fn kv_terms(&self, hardware: &Hardware, options: &ModelOptions) -> Result<Vec<(String, String)>> {
        let tensors = self.folder.tensors()?;
        let formats = self.formats(hardware, options, &Weights::find(&self.spec, &tensors)?);
        let kernels = match hardware {
            Hardware::Cpu(cores) => cores.isa.name().into(),
            Hardware::Gpu(card) => card.adapter.identity(),
        };
        let terms = [
            ("flowrig's version", env!("CARGO_PKG_VERSION").into()),
            ("the model's files", self.digest(&tensors)?.into()),
            ("the device or instruction set", kernels),
            ("--block-size", options.block_tokens().to_string()),
        ];
        Ok(terms.into_iter().chain(formats).map(|(name, value)| (name.into(), value)).collect())
    }
}
