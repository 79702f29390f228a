//! Finds every parameter that a model's program declares, and checks its shape, before anything is loaded.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use flowrig_checkpoint::{Error, Tensors};
use flowrig_program::{Linear, Name, Program, RowIds};
use flowrig_spec::{KvSource, ModelSpec, Role, TensorNames};

use crate::linear::{LinearWeights, Storage};
use crate::lookup::Lookup;
use crate::stacked::Matrix;
use crate::stored::damaged;
use crate::weights::{Found, Weights};
use crate::{converted, grouped, latent, mamba};

/// These tensors scale or centre the inputs of attention in FP8 or NVFP4. They are not needed, since the integer caches
/// find a scale and a minimum for each token.
const CACHE_SCALES: [&str; 6] = [".q_scale", ".k_scale", ".v_scale", ".kv_scale", "_proj.k_bias", "_proj.v_bias"];
/// ModelOpt's AWQ, SmoothQuant and SVDQuant add these tensors, without which a module computes something else.
const UNSUPPORTED_TENSORS: [&str; 2] = [".pre_quant_scale", ".svdquant_lora_"];

impl<'a> Weights<'a> {
    /// Lowers the whole model, and finds its parameters among `tensors`.
    pub fn find(spec: &'a ModelSpec, tensors: &'a Tensors) -> Result<Self, Error> {
        if spec.quantization == Default::default() && tensors.names().any(|name| name.ends_with(".qweight")) {
            let problem = "its weights are packed, but config.json has no `quantization_config`";
            let remedy = "add that field, with `quant_method` and the content of quantize_config.json";
            return Err(Error::new(tensors.path().display(), problem, remedy));
        }
        let names = spec.names;
        let mut lookup = Lookup { spec, tensors, used: HashSet::new() };
        let root =
            lookup.first_present(names.roots, |root| format!("{}{}", root.decoder, names.of(Role::FinalNorm)[0]));
        let layers = lookup.layers(root.decoder);
        let prefix = |name: Name| match name.layer {
            Some(layer) => format!("{layers}{layer}."),
            None => root.decoder.to_owned(),
        };

        // The embedding table and the output layer come first, since whether they are tied decides the program.
        let embeddings = format!("{}{}", root.decoder, names.of(Role::Embeddings)[0]);
        let (embeddings, output) = lookup.tables(&embeddings, root.output)?;
        let found_spec = ModelSpec { tied_embeddings: embeddings.is_none(), ..spec.clone() };
        let program = Program::lower(&found_spec, &spec.whole());
        let mut tables = embeddings.into_iter().chain([output]);

        let mut small = HashMap::new();
        for (name, shape) in program.small_tensors() {
            let tensor = lookup.first_present(names.of(name.role), |tensor| prefix(name) + tensor);
            small.insert(name, lookup.tensor(prefix(name) + tensor, &shape)?);
        }
        let mut disk_tables = HashMap::new();
        for table in &program.disk_tables {
            // A GGUF file has its one table outside the layers.
            let outside = format!("{}{}", root.decoder, names.of(table.name.role)[0]);
            let is_outside = tensors.has(&format!("{outside}.weight")) && program.disk_tables.len() == 1;
            let module = if is_outside { outside } else { prefix(table.name) + names.of(table.name.role)[0] };
            disk_tables.insert(table.name, lookup.disk_table(&module, table)?);
            if let RowIds::Ngrams(hash) = &table.ids {
                lookup.check_hash(&prefix(table.name), hash)?;
            }
        }
        let mut linears = HashMap::new();
        let mut keep = |name, layers: Vec<_>| linears.insert(name, layers.into_iter().map(Arc::new).collect());
        for linear in program.linears.iter().filter(|linear| linear.experts.is_none()) {
            let weights = match linear.name.layer {
                _ if linear.name.is_table() => {
                    LinearWeights::new(linear, tables.next().expect("the program declares these tables"), Vec::new())
                }
                Some(layer) => lookup.dense(&prefix(linear.name), layer, linear)?,
                None => lookup.modules(root.decoder, names.of(linear.name.role), linear)?,
            };
            keep(linear.name, vec![weights]);
        }
        for mixture in &program.mixtures {
            let pair = [mixture.gate_up, mixture.down].map(|id| &program.linears[id]);
            let layers = lookup.experts(&prefix(pair[0].name), mixture.routing.experts, pair)?;
            pair.into_iter().zip(layers).for_each(|(linear, layers)| _ = keep(linear.name, layers));
        }

        for (layer, _) in spec.attentions().filter(|(_, own)| matches!(own.kv_source, KvSource::Layer(_))) {
            lookup.pass_over_keys_and_values(&prefix(Name { layer: Some(layer), role: Role::Qkv }));
        }
        lookup.pass_over_draft_layers(&layers);
        let is_foreign = |name: &str| names.foreign.iter().chain(&CACHE_SCALES).any(|part| name.contains(part));
        let mut unused =
            Vec::from_iter(tensors.names().filter(|name| !lookup.used.contains(*name) && !is_foreign(name)));
        unused.sort_unstable();
        if let Some(name) = unused.iter().find(|name| UNSUPPORTED_TENSORS.iter().any(|part| name.contains(part))) {
            let problem = format!("it has the tensor {name:.120?}, which is not supported");
            return Err(Error::new(tensors.path().display(), problem, "use a checkpoint in plain FP8 or NVFP4"));
        }
        if let Some(name) = unused.first().filter(|_| names.is_exhaustive) {
            let problem = format!("it has the tensor {name:.80?}, which is not supported");
            return Err(Error::new(tensors.path().display(), problem, "use a model of one of the supported families"));
        }
        Ok(Self::bind(
            spec,
            Arc::new(Found { spec: found_spec, linears, tensors: small, disk_tables, unused }),
            program,
        ))
    }
}

/// Returns the modules of a router: its own, and that of the shared expert's score if the checkpoint has one.
pub(crate) fn router_modules(names: &TensorNames, router: &'static str, linear: &Linear) -> Vec<&'static str> {
    let shared = if linear.modules.len() > 1 { names.of(Role::SharedScore) } else { &[] };
    [&[router], shared].concat()
}

impl<'a> Lookup<'a> {
    /// Returns the first alternative whose `tensor` the checkpoint has, or else the first, for an error to name.
    pub fn first_present<T>(&self, alternatives: &'static [T], tensor: impl Fn(&T) -> String) -> &'static T {
        let is_scaled = |name: &str| name.strip_suffix(".weight").is_some_and(|module| self.is_scaled(module));
        let is_present = |name: String| self.tensors.has(&name) || is_scaled(&name);
        alternatives.iter().find(|alternative| is_present(tensor(alternative))).unwrap_or(&alternatives[0])
    }

    pub fn matrix(&mut self, module: &str, rows: usize, inputs: usize) -> Result<Matrix<'a>, Error> {
        Ok(match self.scaled(module, rows, inputs)? {
            Some(scaled) => Matrix::Scaled(scaled.into()),
            None => Matrix::Tensor(self.tensor(format!("{module}.weight"), &[rows, inputs])?),
        })
    }

    /// Returns the embeddings, unless the output layer is their table too, and the output layer.
    fn tables(&mut self, embeddings: &str, output: &str) -> Result<(Option<Storage<'a>>, Storage<'a>), Error> {
        let ModelSpec { vocab_size: rows, hidden_size: inputs, tied_embeddings: is_tied, .. } = *self.spec;
        if let Some(output) = self.stored(output, rows, inputs)? {
            let embeddings = self.stored(embeddings, rows, inputs)?;
            let is_reordered = embeddings.iter().chain([&output]).any(|table| table.order.is_some());
            if embeddings.is_none() && !is_tied || is_reordered {
                return Err(damaged("the embeddings"));
            }
            return Ok((embeddings.map(Storage::Stored), Storage::Stored(output)));
        }
        let mut table = |module: &str| {
            let mut matrix = self.matrix(module, rows, inputs)?;
            matrix.give_up_order();
            Ok::<_, Error>(matrix)
        };
        let (embeddings, output) = match (table(embeddings), table(output)) {
            (embeddings, output) if !is_tied => (Some(embeddings?), output?),
            // As in Transformers, two tables that differ are both used, whatever the config says.
            (Ok(embeddings), Ok(output)) if !embeddings.equals(&output)? => (Some(embeddings), output),
            // A tied table may be saved under either name, or both.
            (embeddings, output) => (None, embeddings.or_else(|error| output.map_err(|_| error))?),
        };
        Ok((embeddings.map(|table| Storage::Stacked(vec![table])), Storage::Stacked(vec![output])))
    }

    /// Finds a layer whose weight rows lie in these `modules`.
    pub fn modules(&mut self, prefix: &str, modules: &[&str], linear: &Linear) -> Result<LinearWeights<'a>, Error> {
        let modules = linear.used_modules(modules);
        let stored =
            self.stored(&format!("{prefix}{}", modules[0]), linear.modules.iter().sum(), linear.whole_inputs)?;
        let (mut matrices, mut biases) = (Vec::new(), Vec::new());
        for (module, rows) in modules.iter().zip(linear.rows_of_modules(modules.len())) {
            if stored.is_none() {
                matrices.push(self.matrix(&format!("{prefix}{module}"), rows, linear.whole_inputs)?);
            }
            if linear.has_bias {
                biases.push(self.tensor(format!("{prefix}{module}.bias"), &[rows])?);
            }
        }
        Matrix::agree_on_order(&mut matrices);
        Ok(LinearWeights::new(linear, stored.map_or(Storage::Stacked(matrices), Storage::Stored), biases))
    }

    /// Finds a linear layer that belongs to no expert.
    fn dense(&mut self, prefix: &str, layer: usize, linear: &Linear) -> Result<LinearWeights<'a>, Error> {
        let names = self.spec.names;
        let modules = match linear.name.role {
            Role::Router => {
                let router = self.first_present(names.routers, |name| format!("{prefix}{name}.weight"));
                router_modules(names, router, linear)
            }
            Role::KeyUp | Role::ValueUp => return self.head_matrices(prefix, linear),
            role => names.of(role).into(),
        };
        let mut weights = self.modules(prefix, &modules, linear)?;
        if names.grouped_by_head.contains(&linear.name.role) {
            weights = Arc::new(weights).keep_outputs(grouped::stored_rows(self.spec, layer));
        }
        if let Some(rows) = mamba::stored_rows(self.spec, linear.name) {
            weights = Arc::new(weights).keep_outputs(rows);
        }
        match (linear.name.role, converted::tiled(self.spec, layer)) {
            (Role::DeltaInput, Some((net, tiling))) => {
                weights = Arc::new(weights).keep_outputs(converted::stored_rows(net, tiling));
            }
            (Role::DeltaOutput, Some((_, tiling))) => {
                converted::untile_inputs(&mut weights, tiling, &format!("{prefix}{}", modules[0]))?;
            }
            _ => {}
        }
        if linear.name.role == Role::Qkv && names.has_paired_heads {
            let (_, attention) = self.spec.attentions().find(|(own, _)| *own == layer).expect("it has queries");
            weights.unpair_heads(attention.head_size);
        }
        Ok(latent::sort_outputs(self.spec, linear.name, weights))
    }
}
