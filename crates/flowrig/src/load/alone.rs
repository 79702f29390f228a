//! Loads a model without an engine around it.

use anyhow::{Result, ensure};
use flowrig_model::{Alone, Weights};

use super::{Hardware, Part, SmallFiles};
use crate::cli::ModelOptions;

impl SmallFiles {
    /// For one sequence of at most `len` tokens.
    pub fn load_alone(&self, hardware: &Hardware, options: &ModelOptions, len: usize) -> Result<Box<dyn Alone>> {
        let tensors = self.folder.tensors()?;
        let weights = Weights::find(&self.spec, &tensors)?;
        let model = hardware
            .load(options, &[Part { max_len: len, ..Part::served(options, &weights, &self.model) }], 1)?
            .remove(0);
        let held = model.max_len();
        ensure!(len <= held, "the KV cache holds {held} tokens, but {len} are needed; raise --kv-cache-memory-bytes");
        Ok(model)
    }
}
