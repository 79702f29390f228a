//! A CPU that rounds the inputs of FP8 layers as a GPU with FP8 products does. It is the reference of that GPU's check
//! at the start, where the interpreter would take minutes for a real model's layers.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_device::{Device, Executable, Settings};
use flowrig_kernels::{Kernels, Matrix, Norm, Normalisation, Store};
use flowrig_program::{Experts, LinearId, Project};
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_weights::{Fp8Scaling, Weights};

use crate::compile::Cpu;
use crate::executable::DISTINCT;
use crate::parameters::Parameters;

/// Returns a row of inputs after a round trip through FP8.
type Round = fn(&[f32], Fp8Scaling) -> Vec<f32>;

pub struct Fp8Cpu {
    pub cpu: Cpu,
    pub round: Round,
}

impl Device for Fp8Cpu {
    fn compile(&self, weights: &Weights, settings: &Settings) -> io::Result<Box<dyn Executable>> {
        let served = |id| weights.served_format(id, settings.weight_format);
        let scaling = |id| Fp8Scaling::shared_by(weights.experts(id), served(id));
        let scalings = Vec::from_iter((0..weights.program.linears.len()).map(scaling));
        // In f16, a code times its scale is off by at most 2^-11, at half the memory of f32.
        let format_of =
            |id: LinearId| scalings[id].map_or_else(|| served(id), |_| WeightFormat::Float(FloatFormat::F16));
        self.cpu.load(Arc::clone(&weights.program), settings, |kernels| {
            let mut parameters = Parameters::load(kernels, weights, format_of)?;
            parameters.fp8 = Some(Fp8Inputs { scalings: scalings.clone(), round: self.round });
            Ok(parameters)
        })
    }

    fn multiplies_fp8(&self) -> bool {
        true
    }
}

pub(crate) struct Fp8Inputs {
    /// Each linear layer that keeps its FP8 codes on the GPU has a scaling here.
    scalings: Vec<Option<Fp8Scaling>>,
    round: Round,
}

impl Fp8Inputs {
    /// Applies `norm` to `rows` of `input` and rounds them for `linear`, while `multiply` reads them.
    fn with_rounded(
        &self,
        kernels: &mut Kernels,
        (input, rows): (&mut Matrix, Range<usize>),
        norm: Option<&Norm>,
        linear: LinearId,
        multiply: impl FnOnce(&mut Kernels, &Matrix),
    ) {
        let saved = input.bytes().to_vec();
        if let Some(norm) = norm {
            let len = input.columns();
            let job = Normalisation {
                input: None,
                columns: 0..len,
                group_len: len,
                norm,
                is_centred: false,
                bias: None,
                mean_square: None,
                store: Store::Overwrite,
                factor: 1.0,
            };
            kernels.normalise(&job, rows.clone(), input);
        }
        if let Some(scaling) = self.scalings[linear] {
            for row in rows {
                let rounded = (self.round)(input.row(row), scaling);
                input.row_mut(row).copy_from_slice(&rounded);
            }
        }
        multiply(kernels, input);
        input.bytes_mut().copy_from_slice(&saved);
    }

    pub fn project(
        &self,
        kernels: &mut Kernels,
        parameters: &Parameters,
        buffers: &mut [Matrix],
        project @ &Project { input, norm, linear, output, .. }: &Project,
        rows: Range<usize>,
    ) {
        let [input, output] = buffers.get_disjoint_mut([input, output]).expect(DISTINCT);
        let norm = norm.map(|norm| &parameters.norms[norm]);
        self.with_rounded(kernels, (input, rows.clone()), norm, linear, |kernels, input| {
            parameters.project(kernels, project, (input, rows), None, output);
        });
    }

    pub fn mix(
        &self,
        kernels: &mut Kernels,
        parameters: &Parameters,
        buffers: &mut [Matrix],
        experts: &Experts,
        rows: Range<usize>,
    ) {
        let mixture = parameters.mixture(experts);
        let layers = &parameters.mixtures[experts.mixture].0;
        let routes = mixture.route(rows.clone(), &mixture.pick(kernels, &buffers[experts.scores], rows.clone()));
        let [input, inner] = buffers.get_disjoint_mut([experts.input, experts.inner]).expect(DISTINCT);
        self.with_rounded(kernels, (input, rows.clone()), mixture.norm, layers.gate_up, |kernels, input| {
            kernels.gate_experts(&routes, None, mixture.experts, input, inner);
        });
        let [inner, output] = buffers.get_disjoint_mut([experts.inner, experts.output]).expect(DISTINCT);
        let all_rows = 0..inner.rows();
        self.with_rounded(kernels, (inner, all_rows), None, layers.down, |kernels, inner| {
            mixture.finish(kernels, rows, &routes, inner, (output, experts.store));
        });
    }
}
