//! Finds every tensor that a spec needs, and checks it, before anything is loaded.

use std::collections::HashSet;

use flowrig_checkpoint::{Bytes, Dtype, Error, Tensor, Tensors};
use flowrig_quant::{Activation, mxfp4};
use flowrig_spec::{AttentionSpec, ExpertNames, FeedForwardSpec, LayerSpec, ModelSpec};

use crate::linear::Storage;
use crate::stacked::{Matrix, agree_on_order};
use crate::stored::{damaged, share_order};
use crate::weights::LayerWeights;
use crate::{GatedWeights, LinearWeights, Weights};

/// Of a cache in FP8. The integer caches find their own for each token.
const CACHE_SCALES: [&str; 3] = [".k_scale", ".v_scale", ".kv_scale"];

impl<'a> Weights<'a> {
    pub fn find(spec: &'a ModelSpec, tensors: &'a Tensors) -> Result<Self, Error> {
        let (names, mut finder) = (spec.names, Finder { spec, tensors, used: HashSet::new() });
        if spec.quantization == Default::default() && tensors.names().any(|name| name.ends_with(".qweight")) {
            let problem = "its weights are packed, but config.json has no `quantization_config`";
            let remedy = "add that field, with `quant_method` and the content of quantize_config.json";
            return Err(Error::new(tensors.path().display(), problem, remedy));
        }
        let root = finder.first_present(names.roots, |root| format!("{}{}.weight", root.decoder, names.final_norm));
        let prefix = root.decoder;
        let (inputs, outputs) = (spec.hidden_size, spec.vocab_size);
        let (embeddings, output) = finder.tables(&format!("{prefix}{}", names.embeddings), root.output)?;
        let table = |storage, activation| LinearWeights {
            is_table: true,
            ..Shape { inputs, outputs, activation }.of(storage, Vec::new())
        };
        let embeddings = embeddings.map(|storage| table(storage, Activation::None));
        let output = table(output, spec.logit_cap.map_or(Activation::None, Activation::Capped));

        let layer = |(index, layer)| finder.layer(&format!("{prefix}{}.{index}.", names.layers), layer);
        let layers = spec.layers.iter().enumerate().map(layer).collect::<Result<_, _>>()?;
        let final_norm = finder.norm(prefix, names.final_norm, spec.hidden_size)?;
        let is_foreign = |name: &str| names.foreign.iter().chain(&CACHE_SCALES).any(|part| name.contains(part));
        let mut unused: Vec<_> =
            tensors.names().filter(|name| !finder.used.contains(*name) && !is_foreign(name)).collect();
        unused.sort_unstable();
        if let Some(name) = unused.first().filter(|_| names.is_exhaustive) {
            let problem = format!("it has the tensor {name:.80?}, which is not supported");
            return Err(Error::new(tensors.path().display(), problem, "use a model of one of the supported families"));
        }
        Ok(Self { spec, shard: None, embeddings, layers, final_norm, output, unused })
    }
}

#[derive(Clone, Copy)]
struct Shape {
    inputs: usize,
    outputs: usize,
    activation: Activation,
}

impl Shape {
    fn plain(inputs: usize, outputs: usize) -> Self {
        Self { inputs, outputs, activation: Activation::None }
    }

    fn rows(self) -> usize {
        self.outputs * self.activation.rows_per_output()
    }

    fn of<'a>(self, storage: Storage<'a>, biases: Vec<Tensor<'a>>) -> LinearWeights<'a> {
        LinearWeights {
            inputs: self.inputs,
            outputs: self.outputs,
            activation: self.activation,
            storage,
            biases,
            is_table: false,
        }
    }
}

pub(crate) struct Finder<'a> {
    pub spec: &'a ModelSpec,
    pub tensors: &'a Tensors,
    used: HashSet<String>,
}

impl<'a> Finder<'a> {
    /// If the checkpoint has none, the first choice is the one to name in the error.
    fn first_present<T>(&self, choices: &'static [T], tensor: impl Fn(&T) -> String) -> &'static T {
        let is_scaled = |name: &str| name.strip_suffix(".weight").is_some_and(|module| self.is_scaled(module));
        let is_present = |name: String| self.tensors.has(&name) || is_scaled(&name);
        choices.iter().find(|choice| is_present(tensor(choice))).unwrap_or(&choices[0])
    }

    pub fn tensor(&mut self, name: String, shape: &[usize]) -> Result<Tensor<'a>, Error> {
        let tensor = self.tensors.get(&name, shape)?;
        self.used.insert(name);
        Ok(tensor)
    }

    pub fn raw(&mut self, name: String, dtype: Dtype, shape: &[usize]) -> Result<Bytes<'a>, Error> {
        let bytes = self.tensors.raw(&name, dtype, shape)?;
        self.used.insert(name);
        Ok(bytes)
    }

    pub fn bytes(&mut self, name: String, shape: &[usize]) -> Result<Bytes<'a>, Error> {
        self.raw(name, Dtype::U8, shape)
    }

    pub fn pass_over(&mut self, name: String) {
        self.used.insert(name);
    }

    fn matrix(&mut self, module: &str, rows: usize, inputs: usize) -> Result<Matrix<'a>, Error> {
        Ok(match self.scaled(module, rows, inputs)? {
            Some(scaled) => Matrix::Scaled(scaled.into()),
            None => Matrix::Tensor(self.tensor(format!("{module}.weight"), &[rows, inputs])?),
        })
    }

    fn norm(&mut self, prefix: &str, module: &str, len: usize) -> Result<Tensor<'a>, Error> {
        self.tensor(format!("{prefix}{module}.weight"), &[len])
    }

    fn norms(&mut self, prefix: &str, [first, second]: [&str; 2], len: usize) -> Result<[Tensor<'a>; 2], Error> {
        Ok([self.norm(prefix, first, len)?, self.norm(prefix, second, len)?])
    }

    /// The embeddings, unless the output layer is their table too, and the output layer.
    fn tables(&mut self, embeddings: &str, output: &str) -> Result<(Option<Storage<'a>>, Storage<'a>), Error> {
        let (rows, inputs, is_tied) = (self.spec.vocab_size, self.spec.hidden_size, self.spec.tied_embeddings);
        if let Some(output) = self.stored(output, rows, inputs)? {
            let embeddings = self.stored(embeddings, rows, inputs)?;
            if embeddings.is_none() && !is_tied || embeddings.iter().chain([&output]).any(|table| table.order.is_some())
            {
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

    /// Either each of the `modules` has its number of `rows`, or one has them all.
    fn linear(
        &mut self,
        prefix: &str,
        (modules, rows): (&[&str], &[usize]),
        shape: Shape,
        bias: bool,
    ) -> Result<LinearWeights<'a>, Error> {
        let (mut parts, mut biases, all) = (Vec::new(), Vec::new(), [shape.rows()]);
        let stored = self.stored(&format!("{prefix}{}", modules[0]), shape.rows(), shape.inputs)?;
        for (module, &rows) in modules.iter().zip(if modules.len() == 1 { &all } else { rows }) {
            if stored.is_none() {
                parts.push(self.matrix(&format!("{prefix}{module}"), rows, shape.inputs)?);
            }
            if bias {
                biases.push(self.tensor(format!("{prefix}{module}.bias"), &[rows])?);
            }
        }
        agree_on_order(&mut parts);
        Ok(shape.of(stored.map_or(Storage::Stacked(parts), Storage::Stored), biases))
    }

    fn module(&mut self, prefix: &str, module: &str, shape: Shape, bias: bool) -> Result<LinearWeights<'a>, Error> {
        self.linear(prefix, (&[module], &[]), shape, bias)
    }

    fn qkv(&mut self, prefix: &str, spec: &AttentionSpec) -> Result<LinearWeights<'a>, Error> {
        let (names, queries, keys) = (self.spec.names, spec.query_size(), spec.kv_size());
        let shape = Shape::plain(self.spec.hidden_size, queries + 2 * keys);
        let mut qkv = self.linear(prefix, (names.qkv, &[queries, keys, keys]), shape, spec.qkv_bias)?;
        if let (true, Storage::Stacked(parts)) = (names.has_paired_heads, &mut qkv.storage) {
            let tensors = parts.iter_mut().filter_map(Matrix::tensor_mut);
            let rotated = tensors.take(2).chain(qkv.biases.iter_mut().take(2));
            rotated.for_each(|tensor| *tensor = tensor.with_paired_heads(spec.head_size));
        }
        Ok(qkv)
    }

    fn layer(&mut self, prefix: &str, layer: &LayerSpec) -> Result<LayerWeights<'a>, Error> {
        let (names, hidden, LayerSpec { attention, feed_forward, .. }) =
            (self.spec.names, self.spec.hidden_size, layer);
        let output = Shape::plain(attention.query_size(), hidden);
        let router = self.router(prefix, feed_forward)?;
        let sinks = || format!("{prefix}{}", names.sinks);
        Ok(LayerWeights {
            attention_norm: self.norm(prefix, names.attention_norm, hidden)?,
            qkv: self.qkv(prefix, attention)?,
            head_norms: attention
                .head_norms
                .then(|| self.norms(prefix, names.head_norms, attention.head_size))
                .transpose()?,
            sinks: attention.sinks.then(|| self.tensor(sinks(), &[attention.heads])).transpose()?,
            attention_output: self.module(prefix, names.attention_output, output, attention.output_bias)?,
            feed_forward_norm: self.norm(prefix, names.feed_forward_norm, hidden)?,
            feed_forwards: match &router {
                None => vec![self.gated(prefix, names.gate_up, names.down, feed_forward)?],
                Some(router) => self.experts(prefix, router.outputs, feed_forward)?,
            },
            router,
            output_norms: layer.output_norms.then(|| self.norms(prefix, names.output_norms, hidden)).transpose()?,
        })
    }

    fn gated_shapes(&self, &FeedForwardSpec { size, gate, .. }: &FeedForwardSpec) -> (Shape, Shape) {
        let hidden = self.spec.hidden_size;
        (Shape { inputs: hidden, outputs: size, activation: Activation::Gated(gate) }, Shape::plain(size, hidden))
    }

    fn gated(
        &mut self,
        prefix: &str,
        gate_up: &[&str],
        down: &str,
        spec: &FeedForwardSpec,
    ) -> Result<GatedWeights<'a>, Error> {
        let shapes = self.gated_shapes(spec);
        Ok(GatedWeights {
            gate_up: self.linear(prefix, (gate_up, &[spec.size; 2]), shapes.0, spec.bias)?,
            down: self.module(prefix, down, shapes.1, spec.bias)?,
        })
    }

    fn router(&mut self, prefix: &str, spec: &FeedForwardSpec) -> Result<Option<LinearWeights<'a>>, Error> {
        let Some(routing) = spec.routing else { return Ok(None) };
        let module = self.first_present(self.spec.names.routers, |module| format!("{prefix}{module}.weight"));
        self.module(prefix, module, Shape::plain(self.spec.hidden_size, routing.experts), routing.bias).map(Some)
    }

    fn experts(&mut self, prefix: &str, count: usize, spec: &FeedForwardSpec) -> Result<Vec<GatedWeights<'a>>, Error> {
        let names = self.first_present(self.spec.names.experts, |names| match names {
            ExpertNames::Separate { experts, down, .. } => format!("{prefix}{experts}.0.{down}.weight"),
            ExpertNames::Stacked { down, .. } | ExpertNames::Interleaved { down, .. } => format!("{prefix}{down}"),
            ExpertNames::StackedModules { down, .. } => format!("{prefix}{down}.weight"),
        });
        let shapes = self.gated_shapes(spec);
        let expert = |index| match names {
            ExpertNames::Separate { experts, gate_up, down } => {
                self.gated(&format!("{prefix}{experts}.{index}."), gate_up, down, spec)
            }
            ExpertNames::Stacked { gate_up, down } => Ok(GatedWeights {
                gate_up: self.stacked(format!("{prefix}{gate_up}"), index, count, shapes.0)?,
                down: self.stacked(format!("{prefix}{down}"), index, count, shapes.1)?,
            }),
            ExpertNames::StackedModules { gate_up, down } => Ok(GatedWeights {
                gate_up: self.stacked_modules(prefix, gate_up, (index, count), shapes.0, spec.bias)?,
                down: self.stacked_modules(prefix, &[down], (index, count), shapes.1, spec.bias)?,
            }),
            ExpertNames::Interleaved { gate_up, down } => Ok(GatedWeights {
                gate_up: self.interleaved(format!("{prefix}{gate_up}"), index, count, shapes.0)?,
                down: self.interleaved(format!("{prefix}{down}"), index, count, shapes.1)?,
            }),
        };
        let mut experts = (0..count).map(expert).collect::<Result<Vec<_>, _>>()?;
        agree_on_order(experts.iter_mut().flat_map(|expert| expert.gate_up.matrices()));
        agree_on_order(experts.iter_mut().flat_map(|expert| expert.down.matrices()));
        share_order(&mut experts).ok_or_else(|| damaged(&format!("the experts of `{prefix}`")))?;
        Ok(experts)
    }

    fn stacked(&mut self, name: String, index: usize, count: usize, shape: Shape) -> Result<LinearWeights<'a>, Error> {
        let tensor = self.tensor(name, &[count, shape.rows(), shape.inputs])?;
        Ok(shape.of(Storage::Stacked(vec![Matrix::Tensor(tensor.part(index, count))]), Vec::new()))
    }

    fn stacked_modules(
        &mut self,
        prefix: &str,
        modules: &[&str],
        (index, count): (usize, usize),
        shape: Shape,
        bias: bool,
    ) -> Result<LinearWeights<'a>, Error> {
        let (mut parts, mut biases, Shape { inputs, outputs, .. }) = (Vec::new(), Vec::new(), shape);
        for module in modules {
            let all = self.tensor(format!("{prefix}{module}.weight"), &[count, outputs, inputs])?;
            parts.push(Matrix::Tensor(all.part(index, count)));
            if bias {
                biases.push(self.tensor(format!("{prefix}{module}.bias"), &[count, outputs])?.part(index, count));
            }
        }
        Ok(shape.of(Storage::Stacked(parts), biases))
    }

    fn interleaved(
        &mut self,
        name: String,
        index: usize,
        count: usize,
        shape: Shape,
    ) -> Result<LinearWeights<'a>, Error> {
        let (rows, codes) = (shape.rows(), format!("{name}_blocks"));
        let bias = self.tensor(format!("{name}_bias"), &[count, rows])?.part(index, count);
        let storage = if self.tensors.has(&codes) {
            if !shape.inputs.is_multiple_of(mxfp4::BLOCK_LEN) {
                let problem = format!("its rows of {} weights are not whole blocks of MXFP4", shape.inputs);
                return Err(Error::new(codes, problem, "check that config.json is this model's"));
            }
            let blocks = shape.inputs / mxfp4::BLOCK_LEN;
            Storage::Mxfp4 {
                codes: self.bytes(codes, &[count, rows, blocks, mxfp4::CODE_BYTES])?.part(index, count),
                exponents: self.bytes(format!("{name}_scales"), &[count, rows, blocks])?.part(index, count),
            }
        } else {
            Storage::Transposed(self.tensor(name, &[count, shape.inputs, rows])?.part(index, count))
        };
        Ok(shape.of(storage, vec![bias]))
    }
}
