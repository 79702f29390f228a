//! Builds small programs by hand, for a GPU and for the interpreter.
//!
//! A test passes its operations straight to `run` instead of listing them in the program. Only the kernels that it
//! launches are then compiled, which takes a software adapter seconds each.

use std::sync::Arc;

use flowrig_device::parameters::HostParameters;
use flowrig_device::{Batch, Executable, Settings};
use flowrig_program::*;
use flowrig_spec::{Layout, Role};
use rand::prelude::*;

use super::{Kind, Layer, values};
use crate::selection::Scores;
use crate::{Formats, Interpreter, Parameters};

const EPSILON: f32 = 1e-5;
/// Devices make no use of a parameter's name.
const NAME: Name = Name::new(None, Role::Qkv);

pub struct Model {
    pub program: Program,
    pub settings: Settings,
    /// Each linear layer has an entry for each of its experts.
    layers: Vec<Vec<Layer>>,
    gains: Vec<Vec<f32>>,
    vectors: Vec<Vec<f32>>,
}

pub fn push<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}

impl Model {
    /// Starts a model whose buffers have this many `rows`.
    pub fn new(rows: usize) -> Self {
        let program = Program::empty(Vec::new(), 1, Layout::SINGLE);
        let settings = Formats::F32.settings(&program, rows, 0);
        Self { program, settings, layers: Vec::new(), gains: Vec::new(), vectors: Vec::new() }
    }

    /// Takes the program of a dense model whose only small parameters are norms.
    pub fn with_random_parameters(program: Program, rows: usize) -> Self {
        let random = &mut StdRng::seed_from_u64(0);
        let layer = |own: &Linear| vec![Layer::new(random, Kind::F16, [own.inputs(), own.outputs()], own.activation)];
        let layers = program.linears.iter().map(layer).collect();
        let gains = program.norms.iter().map(|norm| values(random, norm.len)).collect();
        Self { program, layers, gains, ..Self::new(rows) }
    }

    pub fn buffer(&mut self, columns: usize) -> BufferId {
        push(&mut self.program.buffers, Buffer { section: Section::Forward, columns, rows_per_token: 1 })
    }

    /// Adds a dense linear layer, or that layer of the given `experts`.
    pub fn linear(&mut self, layers: Vec<Layer>, experts: Option<Vec<usize>>) -> LinearId {
        let Layer { inputs, outputs, activation, .. } = layers[0];
        let modules = vec![outputs; activation.rows_per_output()];
        let has_bias = layers[0].bias.is_some();
        let linear =
            Linear { name: NAME, whole_inputs: inputs, modules, activation, has_bias, experts, cut: Cut::Whole };
        self.program.linears.push(linear);
        push(&mut self.layers, layers)
    }

    pub fn norm(&mut self, gains: Vec<f32>) -> NormId {
        let len = gains.len();
        self.program.norms.push(Norm {
            name: NAME,
            len,
            whole_len: len,
            first: 0,
            has_gains: true,
            offset: 0.0,
            scale: 1.0,
            epsilon: EPSILON,
        });
        push(&mut self.gains, gains)
    }

    pub fn vector(&mut self, values: Vec<f32>) -> VectorId {
        let all = 0..values.len();
        self.program.vectors.push(Vector { name: NAME, shape: vec![values.len()], kept: vec![all] });
        push(&mut self.vectors, values)
    }

    pub fn parameters(&self) -> HostParameters<'_> {
        let linears = Box::new(self.layers.iter().map(|experts| Layer::reader(experts)));
        HostParameters { linears, gains: self.gains.clone(), vectors: self.vectors.clone() }
    }

    pub fn interpreted(&self) -> Box<dyn Executable> {
        self.watched().0
    }

    pub(super) fn watched(&self) -> (Box<dyn Executable>, Scores) {
        let parameters = Parameters {
            linears: self.layers.iter().map(|experts| experts.iter().map(Layer::interpreted).collect()).collect(),
            norms: self.gains.iter().map(|gains| crate::Norm { gains: gains.clone(), epsilon: EPSILON }).collect(),
            vectors: self.vectors.clone(),
        };
        Interpreter::watched(&Arc::new(self.program.clone()), parameters, &self.settings)
    }
}

/// Runs one operation as a step of its own.
pub fn run(executable: &mut (impl Executable + ?Sized), operation: Operation, batch: &Batch) {
    let batch = executable.prepare(batch);
    executable.run(&[operation], batch).unwrap();
    executable.submit().unwrap();
}
