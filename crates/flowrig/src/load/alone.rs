//! Loads a model without an engine around it.

use anyhow::{Result, ensure};
use flowrig_model::{Alone, Weights};

use super::hardware::AnyDecoder;
use super::{Hardware, SmallFiles};
use crate::cli::ModelOptions;

impl SmallFiles {
    /// For one sequence of at most `len` tokens.
    pub fn load_alone(&self, hardware: &Hardware, options: &ModelOptions, len: usize) -> Result<Box<dyn Alone>> {
        let tensors = self.folder.tensors()?;
        let weights = Weights::find(&self.spec, &tensors)?;
        let model: Box<dyn Alone> = match hardware.load(options, &weights, 1, len, self.model.tokenizer.id_count())? {
            AnyDecoder::Cpu(decoder) => decoder,
            AnyDecoder::Gpu(decoder) => decoder,
        };
        let held = model.max_len();
        ensure!(len <= held, "the KV cache holds {held} tokens, but {len} are needed; raise --kv-cache-memory-bytes");
        Ok(model)
    }
}
