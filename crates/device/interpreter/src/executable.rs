//! The interpreter behind the interface of a device.

use std::io;
use std::ops::Range;
use std::sync::{Arc, mpsc};

use flowrig_device::sampling::{self, VectorMath};
use flowrig_device::{Answer, Batch, BatchId, Device, Executable, ExpertCounter, Limits, Settings, Submission};
use flowrig_program::{Buffer, BufferId, Operation, Program, VectorId};
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_step::{CacheEntry, Query};
use flowrig_weights::Weights;

use crate::caches::Caches;
use crate::matrix::Matrix;
use crate::operations::{Machine, OwnedBatch};
use crate::parameters::Parameters;
use crate::selection::Scores;

/// The device that computes each operation by its definition.
pub struct Interpreter;

impl Device for Interpreter {
    fn compile(&self, weights: &Weights, settings: &Settings) -> io::Result<Box<dyn Executable>> {
        Ok(Self::compile_beside(self, weights, settings)?.0)
    }
}

/// The interpreter with the products of a device that multiplies FP8 codes.
pub struct Fp8Interpreter;

impl Device for Fp8Interpreter {
    fn compile(&self, weights: &Weights, settings: &Settings) -> io::Result<Box<dyn Executable>> {
        Ok(Interpreter::compile_beside(self, weights, settings)?.0)
    }

    fn multiplies_fp8(&self) -> bool {
        true
    }
}

/// The interpreter with exactly the checkpoint's weights, even those that devices have to round, such as FP8.
pub(crate) struct Unrounded;

impl Device for Unrounded {
    fn compile(&self, weights: &Weights, settings: &Settings) -> io::Result<Box<dyn Executable>> {
        let parameters = Parameters::load(weights, |_| WeightFormat::Float(FloatFormat::F32), false)?;
        Ok(Interpreter::with_parameters(&weights.program, parameters, settings))
    }
}

impl Interpreter {
    /// Compiles a program that a test has built by hand, and that has no checkpoint.
    pub fn with_parameters(program: &Arc<Program>, parameters: Parameters, settings: &Settings) -> Box<dyn Executable> {
        Self::watched(program, parameters, settings).0
    }

    /// Compiles a program with the products that `device` has, and also returns where the scores of its indexers will
    /// arrive.
    pub(crate) fn compile_beside(
        device: &dyn Device,
        weights: &Weights,
        settings: &Settings,
    ) -> io::Result<(Box<dyn Executable>, Scores)> {
        let format_of = |id| weights.served_format(id, settings.weight_format);
        let parameters = Parameters::load(weights, format_of, device.multiplies_fp8())?;
        Ok(Self::watched(&weights.program, parameters, settings))
    }

    pub(crate) fn watched(
        program: &Arc<Program>,
        parameters: Parameters,
        settings: &Settings,
    ) -> (Box<dyn Executable>, Scores) {
        let (index_scores, scores) = mpsc::channel();
        let rows = settings.max_step_tokens;
        let allocate = |buffer: &Buffer| Matrix::filled(rows * buffer.rows_per_token, buffer.columns, f32::NAN);
        let machine = Machine {
            program: Arc::clone(program),
            parameters,
            buffers: program.buffers.iter().map(allocate).collect(),
            caches: Caches::new(program, &settings.cache),
            counters: ExpertCounter::for_mixtures(program),
            index_scores,
        };
        (Box::new(Interpreted { machine, head_rows: rows, batches: Vec::new(), answers: Vec::new() }), scores)
    }
}

struct Interpreted {
    machine: Machine,
    head_rows: usize,
    /// The batches and the answers of the step so far.
    batches: Vec<OwnedBatch>,
    answers: Vec<Answer>,
}

impl Executable for Interpreted {
    fn limits(&self) -> Limits {
        Limits { cache: self.machine.caches.size, head_rows: self.head_rows, runs_ahead: false }
    }

    fn expert_counters(&self) -> Vec<ExpertCounter> {
        self.machine.counters.clone()
    }

    fn prepare(&mut self, batch @ Batch { rows, spans, selected, .. }: &Batch) -> BatchId {
        let segments = batch.all_segments();
        self.batches.push(OwnedBatch {
            rows: rows.clone(),
            spans: spans.to_vec(),
            selected: selected.to_vec(),
            segments,
        });
        self.batches.len() - 1
    }

    fn run(&mut self, operations: &[Operation], batch: BatchId) -> io::Result<()> {
        operations.iter().for_each(|operation| self.machine.run(operation, &self.batches[batch]));
        Ok(())
    }

    fn sample(&mut self, logits: BufferId, queries: &[&Query], tokenizer_len: usize) {
        for (row, query) in queries.iter().enumerate() {
            let logits = self.machine.buffers[logits].row(row);
            self.answers.push(sampling::answer(&ScalarMath, logits, query, tokenizer_len));
        }
    }

    fn sample_among(&mut self, logits: BufferId, queries: &[&Query], token_ids: VectorId) {
        let first = self.answers.len();
        self.sample(logits, queries, self.machine.parameters.vectors[token_ids].len());
        sampling::name_tokens(&mut self.answers[first..], &self.machine.parameters.vectors[token_ids]);
    }

    fn submit(&mut self) -> io::Result<Submission> {
        self.batches.clear();
        Ok(Box::new(std::mem::take(&mut self.answers)))
    }

    fn wait(&mut self, step: Submission) -> io::Result<Vec<Answer>> {
        Ok(*step.downcast().expect("the step was submitted here"))
    }

    fn read_rows(&mut self, buffer: BufferId, rows: Range<usize>) -> io::Result<Vec<f32>> {
        Ok(self.machine.buffers[buffer].rows(rows).to_vec())
    }

    fn write_rows(&mut self, buffer: BufferId, rows: Range<usize>, values: &[f32]) {
        self.machine.buffers[buffer].rows_mut(rows).copy_from_slice(values);
    }

    fn read_cache(&mut self, entries: &[CacheEntry]) -> io::Result<Vec<u8>> {
        let bytes_of = |&entry| bytemuck::cast_slice::<_, u8>(self.machine.caches.entry(entry)).to_vec();
        Ok(Vec::from_iter(entries.iter().map(bytes_of)).concat())
    }

    fn write_cache(&mut self, entry: CacheEntry, bytes: &[u8]) {
        bytemuck::cast_slice_mut(self.machine.caches.entry(entry)).copy_from_slice(bytes);
    }
}

struct ScalarMath;

impl VectorMath for ScalarMath {
    fn max(&self, logits: &[f32]) -> f32 {
        let has_nan = logits.iter().any(|logit| logit.is_nan());
        if has_nan { f32::NAN } else { logits.iter().copied().fold(f32::NEG_INFINITY, f32::max) }
    }

    fn exponentiate(&self, logits: &[f32], max: f32, scale: f32, weights: &mut [f32]) -> f32 {
        weights.iter_mut().zip(logits).for_each(|(weight, logit)| *weight = ((logit - max) * scale).exp());
        weights.iter().copied().map(f64::from).sum::<f64>() as f32
    }
}
