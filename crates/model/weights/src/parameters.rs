//! Looks up each parameter of a program, once it is known where the model lies within its checkpoint.

use std::collections::HashMap;
use std::sync::Arc;

use flowrig_checkpoint::Error;
use flowrig_program::{Name, Program, RowIds};
use flowrig_spec::{HeadLayer, ModelSpec, Role, Root};

use crate::linear::{LinearWeights, Storage};
use crate::lookup::Lookup;
use crate::weights::Found;

/// Returns the name of a small tensor, given one of the names of its role. Those of a LayerNorm name its gains.
pub(crate) fn small_tensor(name: Name, of_role: &str) -> String {
    match of_role.rsplit_once('.') {
        Some((module, "gamma")) if name.is_bias => format!("{module}.beta"),
        Some((module, _)) if name.is_bias => format!("{module}.bias"),
        _ => of_role.into(),
    }
}

/// Returns the module of a layer of the model's pooler. A verdict is read from the output layer, and so has none.
pub(crate) fn head_module(spec: &ModelSpec, index: usize) -> Option<&str> {
    match &spec.pooler.as_ref()?.layers[index] {
        HeadLayer::Dense { module, .. } => Some(module),
        HeadLayer::Norm { module } => Some(module),
        HeadLayer::Verdict(_) => None,
    }
}

impl<'a> Lookup<'a> {
    /// Finds all that `program` declares but the `tables` of tokens, which are given in the program's order.
    pub fn parameters(&mut self, root: &Root, program: &Program, tables: Vec<Storage<'a>>) -> Result<Found<'a>, Error> {
        let layers = self.layers(root.decoder);
        let prefix = |name: Name| match name.layer {
            Some(layer) => format!("{layers}{layer}."),
            None => root.decoder.to_owned(),
        };
        self.parameters_under(root, prefix, program, tables)
    }

    /// Does the same, given what the name of each parameter's tensor starts with.
    pub fn parameters_under(
        &mut self,
        root: &Root,
        prefix: impl Fn(Name) -> String,
        program: &Program,
        tables: Vec<Storage<'a>>,
    ) -> Result<Found<'a>, Error> {
        let names = self.spec.names;
        let mut small = HashMap::new();
        for (name, shape) in program.small_tensors() {
            let tensor = match name.role {
                Role::Head(index) => self.head_module(root, index) + ".weight",
                role => prefix(name) + *self.first_present(names.of(role), |tensor| prefix(name) + tensor),
            };
            small.insert(name, self.tensor(small_tensor(name, &tensor), &shape)?);
        }
        let mut disk_tables = HashMap::new();
        for table in &program.disk_tables {
            // A GGUF file has its one table outside the layers.
            let outside = format!("{}{}", root.decoder, names.of(table.name.role)[0]);
            let is_outside = self.tensors.has(&format!("{outside}.weight")) && program.disk_tables.len() == 1;
            let module = if is_outside { outside } else { prefix(table.name) + names.of(table.name.role)[0] };
            disk_tables.insert(table.name, self.disk_table(&module, table)?);
            if let RowIds::Ngrams(hash) = &table.ids {
                self.check_hash(&prefix(table.name), hash)?;
            }
        }
        let mut tables = tables.into_iter();
        let mut linears = HashMap::new();
        let mut keep = |name, layers: Vec<_>| linears.insert(name, layers.into_iter().map(Arc::new).collect());
        for linear in program.linears.iter().filter(|linear| linear.experts.is_none()) {
            let weights = match (linear.name.layer, linear.name.role) {
                _ if linear.name.is_table() => {
                    LinearWeights::new(linear, tables.next().expect("the program declares these tables"), Vec::new())
                }
                (Some(layer), _) => self.dense(&prefix(linear.name), layer, linear)?,
                (None, Role::Head(index)) => self.modules("", &[&self.head_module(root, index)], linear)?,
                (None, role) => self.modules(&prefix(linear.name), names.of(role), linear)?,
            };
            keep(linear.name, vec![weights]);
        }
        for mixture in &program.mixtures {
            let pair = [mixture.gate_up, mixture.down].map(|id| &program.linears[id]);
            let layers = self.experts(&prefix(pair[0].name), mixture.routing.experts, pair)?;
            pair.into_iter().zip(layers).for_each(|(linear, layers)| _ = keep(linear.name, layers));
        }
        Ok(Found {
            spec: self.spec.clone(),
            linears,
            tensors: small,
            head_order: None,
            disk_tables,
            unused: Vec::new(),
            drafter: None,
        })
    }

    /// Returns the full name of the module of a layer of the pooler.
    fn head_module(&self, root: &Root, index: usize) -> String {
        let within_root = |module: &str| format!("{}{module}", root.decoder);
        match head_module(self.spec, index) {
            Some(module) if self.has_module(&within_root(module)) => within_root(module),
            Some(module) => module.into(),
            None if self.has_module(root.output) || !self.spec.tied_embeddings => root.output.into(),
            None => within_root(self.spec.names.of(Role::Embeddings)[0]),
        }
    }
}
