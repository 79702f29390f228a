//! What each operation computes, one row at a time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use flowrig_device::{Batch, ExpertCounter};
use flowrig_program::{BufferId, Embed, Experts, NormId, Operation, Program, Project, Store};
use flowrig_step::Span;

use crate::caches::Caches;
use crate::matrix::Matrix;
use crate::parameters::Parameters;
use crate::selection::Score;

/// Everything that operations read and write.
pub(crate) struct Machine {
    pub program: Arc<Program>,
    pub parameters: Parameters,
    pub buffers: Vec<Matrix>,
    pub caches: Caches,
    pub counters: Vec<ExpertCounter>,
    /// An indexer sends each row's scores here, where a check may listen.
    pub index_scores: Sender<Vec<Score>>,
}

/// A [`flowrig_device::Batch`] that owns its lists.
pub(crate) struct OwnedBatch {
    pub rows: Range<usize>,
    pub spans: Vec<Span>,
    pub selected: Vec<usize>,
    pub segments: Vec<Range<usize>>,
}

impl OwnedBatch {
    /// Returns each row with its span, and with its position in that span's sequence.
    pub fn positions(&self) -> impl Iterator<Item = (usize, &Span, usize)> {
        let positions = self.spans.iter().flat_map(|span| span.positions().map(move |position| (span, position)));
        self.rows.clone().zip(positions).map(|(row, (span, position))| (row, span, position))
    }
}

impl Machine {
    pub fn run(&mut self, operation: &Operation, batch: &OwnedBatch) {
        let rows = batch.rows.clone();
        match operation {
            Operation::Embed(embed) => self.embed(embed, batch),
            Operation::Project(project) => rows.for_each(|row| self.project(project, row)),
            Operation::Normalise(normalise) => rows.for_each(|row| self.normalise_columns(normalise, row)),
            Operation::SumSquares(squares) => rows.for_each(|row| self.sum_squares(squares, row)),
            Operation::Attend(attend) => self.attend(attend, batch),
            Operation::SelfAttend(attend) => self.self_attend(attend, batch),
            Operation::Index(index) => self.index(index, batch),
            Operation::ProjectHeads(project) => rows.for_each(|row| self.project_heads(project, row)),
            Operation::Convolve(convolve) => self.convolve(convolve, batch),
            Operation::Scan(scan) => self.scan(scan, batch),
            Operation::Gate(gate) => rows.for_each(|row| self.gate(gate, row)),
            Operation::Map(map) => rows.for_each(|row| self.map(map, row)),
            Operation::Pool(pool) => {
                rows.zip(&batch.segments).for_each(|(row, from)| self.pool(pool, row, from.clone()))
            }
            Operation::Experts(experts) => rows.for_each(|row| self.experts(experts, row)),
            Operation::Streams(operation) => rows.for_each(|row| self.run_on_streams(*operation, row)),
            Operation::Select { input, output } => {
                for (row, &selected) in rows.zip(&batch.selected) {
                    self.store(*output, row, Store::Overwrite, self.read(*input, selected, None));
                }
            }
            Operation::Exchange(_) => unreachable!("the ranks carry out exchanges"),
        }
    }

    fn read(&self, buffer: BufferId, row: usize, norm: Option<NormId>) -> Vec<f32> {
        self.normalise(self.buffers[buffer].row(row), norm)
    }

    pub(crate) fn normalise(&self, values: &[f32], norm: Option<NormId>) -> Vec<f32> {
        norm.map_or_else(|| values.to_vec(), |norm| self.parameters.norms[norm].apply(values))
    }

    pub(crate) fn store(&mut self, buffer: BufferId, row: usize, store: Store, result: Vec<f32>) {
        let output = self.buffers[buffer].row_mut(row);
        match store {
            Store::Overwrite => output.copy_from_slice(&result),
            Store::Add => add_scaled(output, 1.0, &result),
        }
    }

    fn embed(&mut self, embed: &Embed, batch: &OwnedBatch) {
        let held = embed.first_token as usize..embed.first_token as usize + self.program.linears[embed.table].outputs();
        for (row, token) in batch.rows.clone().zip(Batch::of_spans(0, &batch.spans).ids(embed.ids)) {
            let token = token as usize;
            let table = &self.parameters.linears[embed.table][0].weights;
            let mut embedding = vec![0.0; table.columns];
            if held.contains(&token) {
                add_scaled(&mut embedding, embed.scale, table.row(token - held.start));
            }
            self.store(embed.output, row, embed.store, embedding);
        }
    }

    fn project(&mut self, project: &Project, row: usize) {
        let input = self.read(project.input, row, project.norm);
        let result = self.parameters.linears[project.linear][0].apply(&input);
        self.store(project.output, row, project.store, result);
    }

    fn experts(&mut self, experts: &Experts, row: usize) {
        let mixture = &self.program.mixtures[experts.mixture];
        let counter = &self.counters[experts.mixture];
        let input = self.read(experts.input, row, experts.norm);
        let scores = self.buffers[experts.scores].row(row);
        let mut sum = vec![0.0; input.len()];
        for (expert, weight) in mixture.choose(scores, &self.parameters.vectors) {
            let Some(place) = counter.experts.iter().position(|&held| held == expert) else { continue };
            let inner = self.parameters.linears[mixture.gate_up][place].apply(&input);
            add_scaled(&mut sum, weight, &self.parameters.linears[mixture.down][place].apply(&inner));
            counter.add(counter.experts.iter().map(|&held| usize::from(held == expert)));
        }
        self.store(experts.output, row, experts.store, sum);
    }
}

pub(crate) fn sigmoid(value: f32) -> f32 {
    1.0 / (1.0 + (-value).exp())
}

pub(crate) fn softmax(scores: &[f32]) -> Vec<f32> {
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let weights = Vec::from_iter(scores.iter().map(|&score| f64::from(score - max).exp()));
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| (weight / total) as f32).collect()
}

pub(crate) fn add_scaled(sums: &mut [f32], scale: f32, terms: &[f32]) {
    assert_eq!(sums.len(), terms.len());
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += scale * term);
}
