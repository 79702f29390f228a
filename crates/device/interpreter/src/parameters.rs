//! A program's parameters as plain floats. Each weight is first rounded to the format that its layer is served in.

use std::io;

use flowrig_program::LinearId;
use flowrig_quant::groups::{Row, Scheme};
use flowrig_quant::{Activation, FloatFormat, WeightFormat, int8, mxfp4};
use flowrig_weights::{Fp8Scaling, LinearWeights, Rows, Weights};

use crate::fp8;
use crate::matrix::{Matrix, dot};

/// Each list is in the order of the program's list of the same name.
pub struct Parameters {
    /// A linear layer of a mixture has an entry for each expert that is held, and any other has one.
    pub linears: Vec<Vec<Linear>>,
    pub norms: Vec<Norm>,
    pub vectors: Vec<Vec<f32>>,
}

impl Parameters {
    /// Reads the parameters, and rounds each linear layer to the format that `format_of` gives it. With
    /// `multiplies_fp8`, layers in FP8 keep their weights if they can, and round their inputs instead.
    pub(crate) fn load(
        weights: &Weights,
        format_of: impl Fn(LinearId) -> WeightFormat,
        multiplies_fp8: bool,
    ) -> io::Result<Self> {
        let program = &weights.program;
        let linear = |id| {
            let scaling = Fp8Scaling::shared_by(weights.experts(id), format_of(id)).filter(|_| multiplies_fp8);
            let format = if scaling.is_some() { WeightFormat::Float(FloatFormat::F32) } else { format_of(id) };
            weights.experts(id).map(|own| Ok(Linear::load(own, format)?.with_fp8_inputs(scaling))).collect()
        };
        let norm = |id| Ok(Norm { gains: weights.gains(id)?, epsilon: program.norms[id].epsilon });
        Ok(Self {
            linears: (0..program.linears.len()).map(linear).collect::<io::Result<_>>()?,
            norms: (0..program.norms.len()).map(norm).collect::<io::Result<_>>()?,
            vectors: weights.vectors()?,
        })
    }
}

/// A root-mean-square norm.
pub struct Norm {
    pub gains: Vec<f32>,
    pub epsilon: f32,
}

impl Norm {
    pub fn apply(&self, input: &[f32]) -> Vec<f32> {
        assert_eq!(input.len(), self.gains.len());
        let mean_square = dot(input, input) as f32 / input.len() as f32;
        let divisor = (mean_square + self.epsilon).sqrt();
        input.iter().zip(&self.gains).map(|(value, gain)| value / divisor * gain).collect()
    }
}

/// A linear layer with its bias and its activation.
pub struct Linear {
    pub(crate) weights: Matrix,
    /// There is a bias for each weight row, which is zero if the checkpoint has none.
    bias: Vec<f32>,
    activation: Activation,
    /// If this is set, the inputs are rounded to FP8.
    fp8_scaling: Option<Fp8Scaling>,
}

impl Linear {
    /// Takes the weight rows one after the other, each with `inputs` values. In a gated layer, all gates come first.
    pub fn new(inputs: usize, values: Vec<f32>, bias: Option<Vec<f32>>, activation: Activation) -> Self {
        let bias = bias.unwrap_or_else(|| vec![0.0; values.len() / inputs]);
        Self { weights: Matrix { columns: inputs, values }, bias, activation, fp8_scaling: None }
    }

    pub(crate) fn with_fp8_inputs(self, fp8_scaling: Option<Fp8Scaling>) -> Self {
        Self { fp8_scaling, ..self }
    }

    pub fn apply(&self, input: &[f32]) -> Vec<f32> {
        let rounded = self.fp8_scaling.map(|scaling| fp8::round_inputs(input, scaling));
        let input = rounded.as_deref().unwrap_or(input);
        let sum = |(row, bias): (usize, &f32)| dot(self.weights.row(row), input) as f32 + bias;
        let sums = Vec::from_iter(self.bias.iter().enumerate().map(sum));
        match self.activation {
            Activation::None => sums,
            Activation::Capped(cap) => sums.iter().map(|sum| cap * (sum / cap).tanh()).collect(),
            // Unlike `max`, a clamp keeps a NaN.
            Activation::Ungated(gate) => sums.iter().map(|&sum| gate.apply(sum, 1.0)).collect(),
            Activation::SquaredRelu => sums.iter().map(|sum| sum.clamp(0.0, f32::INFINITY).powi(2)).collect(),
            Activation::Gated(function) => {
                let (gates, values) = sums.split_at(sums.len() / 2);
                gates.iter().zip(values).map(|(&gate, &value)| function.apply(gate, value)).collect()
            }
        }
    }

    fn load(linear: &LinearWeights, format: WeightFormat) -> io::Result<Self> {
        let rows = linear.row_count();
        let inputs = linear.inputs;
        let values = match linear.rows(format)? {
            Rows::Floats(read) => {
                let mut floats = vec![0.0; rows * inputs];
                read(0..rows, &mut floats)?;
                floats.chunks(inputs).flat_map(|row| round(row, format)).collect()
            }
            Rows::Mxfp4(read) => {
                let mut blocks = vec![0; rows * inputs / mxfp4::BLOCK_LEN * mxfp4::BLOCK_BYTES];
                read(0..rows, &mut blocks)?;
                mxfp4::decode(&blocks)
            }
            Rows::Groups(scheme, read) => {
                let mut codes = vec![Row::default(); rows];
                read(0..rows, &mut codes)?;
                codes.iter().flat_map(|row| dequantize(row, &scheme, inputs)).collect()
            }
        };
        Ok(Self::new(inputs, values, linear.bias()?, linear.activation))
    }
}

/// Returns a weight row after a round trip through `format`.
fn round(row: &[f32], format: WeightFormat) -> Vec<f32> {
    match format {
        WeightFormat::Float(format) => row.iter().map(|&weight| format.round(weight)).collect(),
        WeightFormat::Int8 => int8::Row::encode(row).decode()[..row.len()].to_vec(),
        _ => unreachable!("{format} comes as codes"),
    }
}

/// Returns the weight of each input, by undoing the scheme's rotation, its padding and its order.
fn dequantize(row: &Row, scheme: &Scheme, inputs: usize) -> Vec<f32> {
    let mut stored = row.values();
    if scheme.is_rotated {
        int8::rotate(&mut stored);
    }
    let Some(order) = &scheme.order else { return stored[..inputs].to_vec() };
    let mut weights = vec![0.0; inputs];
    order.iter().zip(stored).for_each(|(&input, weight)| weights[input as usize] += weight);
    weights
}
