//! Brings the parameters of latent attention into the form that its operations read: a matrix for each head, and rotary
//! channels that come first in a head, with those of a pair half of them apart.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_checkpoint::Error;
use flowrig_program::{Linear, Name};
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_spec::{AttentionSpec, LatentSpec, Method, ModelSpec, Role};

use crate::linear::{LinearWeights, Storage};
use crate::lookup::Lookup;
use crate::rows::Rows;
use crate::stacked::{self, Matrix};

/// The absorbed matrices of all heads. They are served in floats, however the checkpoint stores them.
pub(crate) struct HeadMatrices<'a> {
    /// This is one matrix.
    source: [Matrix<'a>; 1],
    /// It is `None` if the source has just these matrices, as they are served.
    within: Option<Joined>,
}

/// Where the matrices of one role lie in a module that makes each head's key and then its value from the latent.
#[derive(Clone)]
pub(crate) struct Joined {
    heads: usize,
    rows_per_head: usize,
    pub latent_size: usize,
    /// The weight rows of a head that belong to this role.
    own: Range<usize>,
    /// A query goes the other way through the keys' matrix.
    is_transposed: bool,
}

fn attention_of(spec: &ModelSpec, layer: Option<usize>) -> Option<(&AttentionSpec, LatentSpec)> {
    let (_, attention) = spec.attentions().find(|(own, _)| Some(*own) == layer)?;
    Some((attention, attention.latent?))
}

impl Joined {
    /// Returns `None` unless the checkpoint has the linear layer `name` in such a module.
    pub fn of(spec: &ModelSpec, name: Name) -> Option<Self> {
        if !matches!(name.role, Role::KeyUp | Role::ValueUp)
            || spec.names.of(Role::KeyUp) != spec.names.of(Role::ValueUp)
        {
            return None;
        }
        let (attention, latent) = attention_of(spec, name.layer)?;
        let rows_per_head = latent.plain_size + latent.output_head_size;
        let is_transposed = name.role == Role::KeyUp;
        let own = if is_transposed { 0..latent.plain_size } else { latent.plain_size..rows_per_head };
        Some(Self { heads: attention.heads, rows_per_head, latent_size: attention.value_head_size, own, is_transposed })
    }

    pub fn rows(&self) -> usize {
        self.heads * self.rows_per_head
    }
}

impl HeadMatrices<'_> {
    /// Returns the checkpoint's own floats, or bf16 if it has quantized the matrices.
    pub fn float_format(&self) -> FloatFormat {
        stacked::float_format(&self.source).unwrap_or(FloatFormat::Bf16)
    }

    pub fn format(&self, wanted: Option<WeightFormat>) -> WeightFormat {
        wanted
            .filter(|wanted| matches!(wanted, WeightFormat::Float(_)))
            .unwrap_or(WeightFormat::Float(self.float_format()))
    }

    /// Returns a reader of weight rows with this many `inputs`. Joined matrices are read whole here.
    pub fn rows(&self, inputs: usize) -> io::Result<Rows<'_>> {
        let Some(joined) = &self.within else { return stacked::rows(&self.source, inputs, false) };
        let Rows::Floats(read) = stacked::rows(&self.source, joined.latent_size, false)? else {
            unreachable!("floats were asked for")
        };
        let mut head = vec![0.0; joined.own.len() * joined.latent_size];
        let mut all = Vec::with_capacity(joined.heads * head.len());
        for first in (0..joined.rows()).step_by(joined.rows_per_head) {
            read(first + joined.own.start..first + joined.own.end, &mut head)?;
            match joined.is_transposed {
                true => all.extend(flowrig_quant::packed::transposed(&head, joined.latent_size)),
                false => all.extend(&head),
            }
        }
        Ok(Rows::Floats(Box::new(move |rows, values| {
            values.copy_from_slice(&all[rows.start * inputs..rows.end * inputs]);
            Ok(())
        })))
    }
}

impl<'a> Lookup<'a> {
    /// Finds the layer of [`Role::KeyUp`] or [`Role::ValueUp`].
    pub fn head_matrices(&mut self, prefix: &str, linear: &Linear) -> Result<LinearWeights<'a>, Error> {
        let module = format!("{prefix}{}", self.spec.names.of(linear.name.role)[0]);
        let within = Joined::of(self.spec, linear.name);
        let tensor = format!("{module}.weight");
        let source = match (&within, self.tensors.shape(&tensor)) {
            (Some(joined), _) => self.matrix(&module, joined.rows(), joined.latent_size)?,
            // GGUF files give the heads a dimension of their own.
            (None, Some([_, _, _])) => {
                let (attention, _) = attention_of(self.spec, linear.name.layer).expect("its attention is latent");
                let shape = [attention.heads, linear.whole_outputs() / attention.heads, linear.whole_inputs];
                Matrix::Tensor(self.tensor(tensor, &shape)?)
            }
            (None, _) => self.matrix(&module, linear.whole_outputs(), linear.whole_inputs)?,
        };
        Ok(LinearWeights::new(linear, Storage::Heads(HeadMatrices { source: [source], within }.into()), Vec::new()))
    }
}

/// Returns the stored places of these rotary `channels`: the first of each pair, and then the second of each.
fn rotary(channels: Range<usize>, is_interleaved: bool) -> Vec<usize> {
    match is_interleaved {
        true => channels.clone().step_by(2).chain(channels.skip(1).step_by(2)).collect(),
        false => channels.collect(),
    }
}

/// Returns the stored place of each output of a parameter, or `None` if it has no rotary channels or if `flowrig
/// quantize` has sorted them already.
fn stored_outputs(spec: &ModelSpec, name: Name) -> Option<Vec<usize>> {
    let (attention, latent) = attention_of(spec, name.layer).filter(|_| spec.quantization.method != Method::Own)?;
    let AttentionSpec { heads, head_size: rotary_size, value_head_size: latent_size, .. } = *attention;
    let query_size = latent.plain_size + rotary_size;
    let query = |head: usize| {
        let plain = head * query_size..head * query_size + latent.plain_size;
        rotary(plain.end..plain.end + rotary_size, latent.is_interleaved).into_iter().chain(plain)
    };
    let cached = |first: usize| {
        let first_key = first + latent_size;
        (first..first_key).chain(rotary(first_key..first_key + rotary_size, latent.is_interleaved))
    };
    let indexer = latent.indexer.filter(|indexer| indexer.is_interleaved);
    let indexer_head = |head: usize, size: usize| {
        let plain = head * size + rotary_size..(head + 1) * size;
        rotary(head * size..plain.start, true).into_iter().chain(plain)
    };
    Some(match (name.role, indexer) {
        (Role::QueryUp, _) => (0..heads).flat_map(query).collect(),
        (Role::KvDown, _) => cached(0).collect(),
        (Role::Qkv, _) => (0..heads).flat_map(query).chain(cached(heads * query_size)).collect(),
        (Role::IndexerQueries, Some(own)) => {
            (0..own.heads).flat_map(|head| indexer_head(head, own.head_size)).collect()
        }
        (Role::IndexerInput, Some(own)) => {
            indexer_head(0, own.head_size).chain(own.head_size..own.head_size + own.heads).collect()
        }
        (Role::IndexerNorm | Role::IndexerNormBias, Some(own)) => indexer_head(0, own.head_size).collect(),
        _ => return None,
    })
}

/// Sorts the weight rows of any linear layer that has rotary channels of latent attention.
pub(crate) fn sort_outputs<'a>(spec: &ModelSpec, name: Name, weights: LinearWeights<'a>) -> LinearWeights<'a> {
    match stored_outputs(spec, name) {
        Some(outputs) => Arc::new(weights).keep_outputs(outputs),
        None => weights,
    }
}

/// Does the same for the values of any small tensor.
pub(crate) fn sort_values(spec: &ModelSpec, name: Name, values: Vec<f32>) -> Vec<f32> {
    match stored_outputs(spec, name) {
        Some(places) => places.into_iter().map(|place| values[place]).collect(),
        None => values,
    }
}
