//! Finds every parameter that a model's program declares, and checks its shape, before anything is loaded.

use std::collections::HashSet;
use std::sync::Arc;

use flowrig_checkpoint::{Error, Tensors};
use flowrig_program::{Linear, Program};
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
        let root = lookup.root();
        let layers = lookup.layers(root.decoder);

        // The embedding table and the output layer come first, since whether they are tied decides the program.
        let embeddings = format!("{}{}", root.decoder, names.of(Role::Embeddings)[0]);
        let tables = match spec.pooler {
            Some(_) => vec![lookup.input_table(&embeddings, root.output)?],
            None => {
                let (embeddings, output) = lookup.tables(&embeddings, root.output)?;
                embeddings.into_iter().chain([output]).collect()
            }
        };
        let found_spec = ModelSpec { tied_embeddings: tables.len() == 1, ..spec.clone() };
        let program = Program::lower(&found_spec, &spec.whole());
        let found = lookup.parameters(&root, &program, tables)?;

        for (layer, _) in spec.attentions().filter(|(_, own)| matches!(own.kv_source, KvSource::Layer(_))) {
            lookup.pass_over_keys_and_values(&format!("{layers}{layer}."));
        }
        lookup.pass_over_draft_layers(&layers);
        let mut unused =
            Vec::from_iter(tensors.names().filter(|name| !lookup.used.contains(*name) && !lookup.is_foreign(name)));
        unused.sort_unstable();
        if let Some(name) = unused.iter().find(|name| UNSUPPORTED_TENSORS.iter().any(|part| name.contains(part))) {
            let problem = format!("it has the tensor {name:.120?}, which is not supported");
            return Err(Error::new(tensors.path().display(), problem, "use a checkpoint in plain FP8 or NVFP4"));
        }
        if let Some(name) = unused.first().filter(|_| names.is_exhaustive) {
            let problem = format!("it has the tensor {name:.80?}, which is not supported");
            return Err(Error::new(tensors.path().display(), problem, "use a model of one of the supported families"));
        }
        Ok(Self::bind(spec, Arc::new(Found { spec: found_spec, unused, ..found }), program))
    }
}

/// Returns the modules of a router: its own, and that of the shared expert's score if the checkpoint has one.
pub(crate) fn router_modules(names: &TensorNames, router: &'static str, linear: &Linear) -> Vec<&'static str> {
    let shared = if linear.modules.len() > 1 { names.of(Role::SharedScore) } else { &[] };
    [&[router], shared].concat()
}

impl<'a> Lookup<'a> {
    /// Whether a tensor belongs to something that the spec does not describe.
    pub fn is_foreign(&self, name: &str) -> bool {
        self.spec.names.foreign.iter().chain(&CACHE_SCALES).any(|part| name.contains(part))
    }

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

    /// Returns the embeddings of a model that pools, and passes over its output layer, if it has one.
    fn input_table(&mut self, embeddings: &str, output: &str) -> Result<Storage<'a>, Error> {
        let ModelSpec { vocab_size: rows, hidden_size: inputs, .. } = *self.spec;
        let module = if self.spec.tied_embeddings && !self.has_module(embeddings) { output } else { embeddings };
        self.pass_over_module(output);
        if let Some(stored) = self.stored(module, rows, inputs)? {
            return stored.order.is_none().then_some(Storage::Stored(stored)).ok_or_else(|| damaged("the embeddings"));
        }
        let mut matrix = self.matrix(module, rows, inputs)?;
        matrix.give_up_order();
        Ok(Storage::Stacked(vec![matrix]))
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
    pub fn dense(&mut self, prefix: &str, layer: usize, linear: &Linear) -> Result<LinearWeights<'a>, Error> {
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
