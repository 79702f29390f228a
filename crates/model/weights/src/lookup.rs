//! Looks tensors up by name and shape, and remembers which were asked for, so that the rest can be reported as unused.

use std::collections::HashSet;

use flowrig_checkpoint::{Bytes, Dtype, Error, Tensor, Tensors};
use flowrig_spec::{ModelSpec, Role, Root};

pub(crate) struct Lookup<'a> {
    pub spec: &'a ModelSpec,
    pub tensors: &'a Tensors,
    pub used: HashSet<String>,
}

impl<'a> Lookup<'a> {
    pub fn tensor(&mut self, name: String, shape: &[usize]) -> Result<Tensor<'a>, Error> {
        // GGUF files may leave out an outer dimension of size one, as in a convolution's filters.
        let (outer, row) = shape.split_at(shape.len().saturating_sub(1));
        let squeezed = Vec::from_iter(outer.iter().filter(|&&size| size != 1).chain(row).copied());
        // They also fold some vectors into matrices, such as the gains of Mamba's groups.
        let is_folded = |own: &[usize]| matches!(*own, [rows, columns] if shape == [rows.saturating_mul(columns)]);
        let shape = self.tensors.shape(&name).filter(|own| *own == squeezed || is_folded(own)).unwrap_or(shape);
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

    /// Returns where the model lies within the checkpoint. One that pools may have been saved without the class around
    /// it that has the output layer, and then its names lack that class's prefix.
    pub fn root(&self) -> Root {
        let names = self.spec.names;
        let bare = |root: &Root| Some(Root { decoder: root.decoder.strip_prefix("model.")?, ..*root });
        let bare = names.roots.iter().filter(|_| self.spec.pooler.is_some()).filter_map(bare);
        let norm = names.of(if self.spec.norms_follow { Role::EmbeddingNorm } else { Role::FinalNorm });
        let has_norm = |root: &Root| norm.iter().any(|tensor| self.tensors.has(&format!("{}{tensor}", root.decoder)));
        names.roots.iter().copied().chain(bare).find(has_norm).unwrap_or(names.roots[0])
    }

    fn tensors_of<'m>(&self, module: &'m str) -> impl Iterator<Item = &'a str> + use<'a, 'm> {
        self.tensors.names().filter(move |name| name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.')))
    }

    pub fn has_module(&self, module: &str) -> bool {
        self.tensors_of(module).next().is_some()
    }

    pub fn pass_over_module(&mut self, module: &str) {
        self.used.extend(self.tensors_of(module).map(String::from));
    }

    /// Returns what the names of all layers' tensors start with.
    pub fn layers(&self, decoder: &str) -> String {
        let alternatives = self.spec.names.layers;
        let prefix = |layers: &&str| format!("{decoder}{layers}.");
        let is_present = |prefix: &String| self.tensors.names().any(|name| name.starts_with(prefix));
        alternatives.iter().map(prefix).find(is_present).unwrap_or_else(|| prefix(&alternatives[0]))
    }

    /// Counts a tensor as used, although nothing reads it.
    pub fn pass_over(&mut self, name: String) {
        self.used.insert(name);
    }

    /// Passes over what a layer that shares a cache would need for one of its own, since some checkpoints have that.
    pub fn pass_over_keys_and_values(&mut self, prefix: &str) {
        let names = self.spec.names;
        let starts = [&names.of(Role::Qkv)[1..], names.of(Role::KeyNorm)].concat();
        let is_spare = |name: &str| starts.iter().any(|start| name.starts_with(start));
        let spare = self.tensors.names().filter(|name| name.strip_prefix(prefix).is_some_and(is_spare));
        self.used.extend(spare.map(String::from));
    }

    /// Passes over the layers of a head that drafts tokens. The names of all layers start with `prefix`.
    pub fn pass_over_draft_layers(&mut self, prefix: &str) {
        let first = self.spec.layer_count();
        if self.spec.names.draft_marker.is_some_and(|marker| self.tensors.has(&format!("{prefix}{first}.{marker}"))) {
            let layer = |name: &str| name.strip_prefix(prefix)?.split_once('.')?.0.parse::<usize>().ok();
            self.used.extend(self.tensors.names().filter(|name| layer(name) >= Some(first)).map(String::from));
        }
    }
}
