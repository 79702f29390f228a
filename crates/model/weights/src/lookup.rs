//! Looks tensors up by name and shape, and remembers which were asked for, so that the rest can be reported as unused.

use std::collections::HashSet;

use flowrig_checkpoint::{Bytes, Dtype, Error, Tensor, Tensors};
use flowrig_spec::ModelSpec;

pub(crate) struct Lookup<'a> {
    pub spec: &'a ModelSpec,
    pub tensors: &'a Tensors,
    pub used: HashSet<String>,
}

impl<'a> Lookup<'a> {
    pub fn tensor(&mut self, name: String, shape: &[usize]) -> Result<Tensor<'a>, Error> {
        let tensor = self.tensors.get(&name, shape)?;
        self.used.insert(name);
        Ok(tensor)
    }

    /// Returns a tensor that holds codes and not floats.
    pub fn raw(&mut self, name: String, dtype: Dtype, shape: &[usize]) -> Result<Bytes<'a>, Error> {
        let bytes = self.tensors.raw(&name, dtype, shape)?;
        self.used.insert(name);
        Ok(bytes)
    }

    pub fn bytes(&mut self, name: String, shape: &[usize]) -> Result<Bytes<'a>, Error> {
        self.raw(name, Dtype::U8, shape)
    }

    /// Counts a tensor as used, although nothing reads it.
    pub fn pass_over(&mut self, name: String) {
        self.used.insert(name);
    }
}
