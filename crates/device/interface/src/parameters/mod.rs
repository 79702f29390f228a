//! A program's parameters on their way to a GPU, which packs them in layouts of its own.

mod format;

use std::io;

use flowrig_quant::groups::{BLOCK, Scheme};
use flowrig_quant::{Activation, WeightFormat, power_for};
use flowrig_weights::{Fp8Rows, Fp8Scaling, LinearWeights, Rows, Weights};
pub use format::Format;
use half::f16;
use half::slice::HalfFloatSliceExt;

/// A program's parameters before they go to the GPU, in the order of the program's lists.
pub struct HostParameters<'a> {
    pub linears: Box<dyn Iterator<Item = LinearReader<'a>> + 'a>,
    pub gains: Vec<Vec<f32>>,
    pub vectors: Vec<Vec<f32>>,
}

impl<'a> HostParameters<'a> {
    pub fn of(weights: &'a Weights, wanted: Option<WeightFormat>) -> io::Result<Self> {
        let program = &weights.program;
        let reader = move |id| LinearReader::of(weights.experts(id).collect(), weights.served_format(id, wanted));
        Ok(Self {
            linears: Box::new((0..program.linears.len()).map(reader)),
            gains: (0..program.norms.len()).map(|id| weights.gains(id)).collect::<io::Result<_>>()?,
            vectors: weights.vectors()?,
        })
    }
}

/// A reader of one expert's weight rows, and their biases.
pub type ExpertRows<'a, R = Rows<'a>> = (R, Option<Vec<f32>>);

/// Reads a layer's FP8 codes as they are, for a GPU that multiplies those.
pub struct Fp8Reader<'a> {
    pub scaling: Fp8Scaling,
    pub open: Box<dyn Fn(usize) -> io::Result<ExpertRows<'a, Fp8Rows<'a>>> + Sync + 'a>,
}

/// Describes a linear layer that is still on the host, and reads it. Tests make their own, without a checkpoint.
pub struct LinearReader<'a> {
    pub inputs: usize,
    pub outputs: usize,
    pub activation: Activation,
    pub format: WeightFormat,
    /// The number of experts, which is one for a dense layer.
    pub experts: usize,
    /// If the weights come quantized in groups, each expert has a scheme here.
    pub schemes: Vec<Scheme>,
    pub open: Box<dyn Fn(usize) -> io::Result<ExpertRows<'a>> + Sync + 'a>,
    /// If the checkpoint has the layer in FP8, a GPU may take this in place of the groups that `open` rounds it to.
    pub fp8: Option<Fp8Reader<'a>>,
}

impl<'a> LinearReader<'a> {
    pub fn of(all: Vec<&'a LinearWeights>, format: WeightFormat) -> Self {
        let format = if format == WeightFormat::Mxfp4 { WeightFormat::Groups("mxfp4") } else { format };
        let &LinearWeights { inputs, outputs, activation, .. } = all[0];
        let experts = all.len();
        let schemes = all
            .iter()
            .filter(|_| matches!(format, WeightFormat::Int4 | WeightFormat::Groups(_)))
            .map(|weights| weights.scheme())
            .collect();
        let fp8 = Fp8Scaling::shared_by(all.iter().copied(), format).map(|scaling| {
            let all = all.clone();
            Fp8Reader { scaling, open: Box::new(move |expert| Ok((all[expert].fp8_rows()?, all[expert].bias()?))) }
        });
        let open = Box::new(move |expert: usize| Ok((all[expert].rows(format)?, all[expert].bias()?)));
        Self { inputs, outputs, activation, format, experts, schemes, open, fp8 }
    }

    /// Returns the GPU's format for the layer, and for each expert which rotation blocks are wide.
    pub fn layout(&self) -> (Format, Vec<Vec<bool>>) {
        let uniform = |format| (format, vec![vec![false; self.inputs.div_ceil(BLOCK)]; self.experts]);
        match self.format {
            WeightFormat::Float(_) => uniform(Format::F16),
            WeightFormat::Int8 => uniform(Format::INT8),
            WeightFormat::Int4 | WeightFormat::Mxfp4 | WeightFormat::Groups(_) => Format::covering(&self.schemes),
        }
    }
}

/// Converts a weight row to f16, scaled to the top of that range, and returns its scale. Weights in bf16 then stay
/// exact down to 2^-31 of the largest. `halves` may be longer than the row.
pub fn scaled_halves(values: &mut [f32], halves: &mut [f16]) -> f32 {
    let scale = power_for(values.iter(), 15);
    let factor = scale.recip();
    values.iter_mut().for_each(|value| *value *= factor);
    halves[..values.len()].convert_from_f32_slice(values);
    scale
}
