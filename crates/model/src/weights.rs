//! Finds every tensor that a spec needs, and checks it, before anything is loaded.

use std::collections::HashSet;
use std::io;
use std::ops::Range;

use flowrig_checkpoint::{Error, Tensor, Tensors};
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_spec::{LayerSpec, ModelSpec};

/// Matrices with the same inputs, stacked into one linear layer.
pub struct LinearWeights<'a> {
    parts: Vec<Tensor<'a>>,
    biases: Vec<Tensor<'a>>,
    /// Whether the first half of the rows are gates: the layer then gives `silu(gate) * value`.
    pub gated: bool,
}

impl LinearWeights<'_> {
    pub fn inputs(&self) -> usize {
        self.parts[0].columns
    }

    pub fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }

    /// The format that loses nothing of the checkpoint's.
    pub(crate) fn format(&self) -> FloatFormat {
        self.parts.iter().fold(self.parts[0].format, |format, part| format.covering(part.format))
    }

    pub fn read_rows(&self, rows: Range<usize>, values: &mut [f32]) -> io::Result<()> {
        let mut first = 0;
        for part in &self.parts {
            let (start, end) = (rows.start.max(first), rows.end.min(first + part.rows));
            if start < end {
                let values = &mut values[(start - rows.start) * part.columns..(end - rows.start) * part.columns];
                part.read_rows(start - first..end - first, values)?;
            }
            first += part.rows;
        }
        Ok(())
    }

    /// One value for each row.
    pub fn bias(&self) -> io::Result<Option<Vec<f32>>> {
        let parts = self.biases.iter().map(Tensor::to_vec).collect::<io::Result<Vec<_>>>()?;
        Ok((!parts.is_empty()).then(|| parts.concat()))
    }
}

pub(crate) struct LayerWeights<'a> {
    pub attention_norm: Tensor<'a>,
    pub qkv: LinearWeights<'a>,
    pub attention_output: LinearWeights<'a>,
    pub feed_forward_norm: Tensor<'a>,
    pub gate_up: LinearWeights<'a>,
    pub down: LinearWeights<'a>,
}

/// A model's tensors, still in their files.
pub struct Weights<'a> {
    pub(crate) spec: &'a ModelSpec,
    /// `None` if the output layer is the table too.
    pub(crate) embeddings: Option<LinearWeights<'a>>,
    pub(crate) layers: Vec<LayerWeights<'a>>,
    pub(crate) final_norm: Tensor<'a>,
    pub(crate) output: LinearWeights<'a>,
    unused: Vec<&'a str>,
}

impl<'a> Weights<'a> {
    pub fn find(spec: &'a ModelSpec, tensors: &'a Tensors) -> Result<Self, Error> {
        let (names, mut finder) = (spec.names, Finder { spec, tensors, used: HashSet::new() });
        let mut table = |name: &str| finder.linear("", &[(name, spec.vocab_size)], spec.hidden_size, false);
        let (embeddings, output) = match (table(names.embeddings), table(names.output)) {
            (embeddings, output) if !spec.tied_embeddings => (Some(embeddings?), output?),
            // As in Transformers, two tables that differ are both used, whatever the config says.
            (Ok(embeddings), Ok(output)) if !embeddings.parts[0].equals(&output.parts[0])? => {
                (Some(embeddings), output)
            }
            // A tied table may be saved under either name, or both.
            (embeddings, output) => (None, embeddings.or_else(|error| output.map_err(|_| error))?),
        };
        let layers = spec.layers.iter().enumerate().map(|(index, layer)| finder.layer(index, layer));
        let layers = layers.collect::<Result<_, _>>()?;
        let final_norm = finder.norm("", names.final_norm)?;
        // Old checkpoints store RoPE's frequencies, which follow from the config.
        let is_redundant = |name: &str| name.ends_with(".inv_freq");
        let mut unused: Vec<_> =
            tensors.names().filter(|name| !finder.used.contains(*name) && !is_redundant(name)).collect();
        unused.sort_unstable();
        Ok(Self { spec, embeddings, layers, final_norm, output, unused })
    }

    /// Tensors of the checkpoint that the config has no use for.
    pub fn unused(&self) -> &[&str] {
        &self.unused
    }

    /// The format of the checkpoint's layers.
    pub fn format(&self) -> FloatFormat {
        self.layers[0].qkv.format()
    }

    /// The size of the weights as served, in `format` or else in the checkpoint's own.
    pub fn bytes(&self, format: Option<WeightFormat>) -> usize {
        let layers =
            self.layers.iter().flat_map(|layer| [&layer.qkv, &layer.attention_output, &layer.gate_up, &layer.down]);
        let bytes = |linear: &LinearWeights| {
            linear.rows() * linear.inputs() * format.map_or(linear.format().bytes(), WeightFormat::bytes_per_weight)
        };
        layers.chain(&self.embeddings).chain([&self.output]).map(bytes).sum()
    }
}

struct Finder<'a> {
    spec: &'a ModelSpec,
    tensors: &'a Tensors,
    used: HashSet<String>,
}

impl<'a> Finder<'a> {
    fn tensor(&mut self, name: String, shape: &[usize]) -> Result<Tensor<'a>, Error> {
        let tensor = self.tensors.get(&name, shape)?;
        self.used.insert(name);
        Ok(tensor)
    }

    fn norm(&mut self, prefix: &str, module: &str) -> Result<Tensor<'a>, Error> {
        self.tensor(format!("{prefix}{module}.weight"), &[self.spec.hidden_size])
    }

    /// Stacks `modules`, each given with its number of rows.
    fn linear(
        &mut self,
        prefix: &str,
        modules: &[(&str, usize)],
        inputs: usize,
        bias: bool,
    ) -> Result<LinearWeights<'a>, Error> {
        let mut linear = LinearWeights { parts: Vec::new(), biases: Vec::new(), gated: false };
        for &(module, rows) in modules {
            linear.parts.push(self.tensor(format!("{prefix}{module}.weight"), &[rows, inputs])?);
            if bias {
                linear.biases.push(self.tensor(format!("{prefix}{module}.bias"), &[rows])?);
            }
        }
        Ok(linear)
    }

    fn layer(
        &mut self,
        index: usize,
        LayerSpec { attention, feed_forward }: &LayerSpec,
    ) -> Result<LayerWeights<'a>, Error> {
        let (names, hidden) = (self.spec.names, self.spec.hidden_size);
        let prefix = &format!("{}.{index}.", names.layers);
        let (queries, keys) = (attention.query_size(), attention.kv_size());
        let qkv = [(names.query, queries), (names.key, keys), (names.value, keys)];
        let gate_up = [(names.gate, feed_forward.size), (names.up, feed_forward.size)];
        Ok(LayerWeights {
            attention_norm: self.norm(prefix, names.attention_norm)?,
            qkv: self.linear(prefix, &qkv, hidden, attention.bias)?,
            attention_output: self.linear(prefix, &[(names.attention_output, hidden)], queries, attention.bias)?,
            feed_forward_norm: self.norm(prefix, names.feed_forward_norm)?,
            gate_up: LinearWeights { gated: true, ..self.linear(prefix, &gate_up, hidden, feed_forward.bias)? },
            down: self.linear(prefix, &[(names.down, hidden)], feed_forward.size, feed_forward.bias)?,
        })
    }
}
