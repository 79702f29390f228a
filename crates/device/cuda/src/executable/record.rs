//! Prepares a batch, and records the kernels of each operation on it.

use std::ops::Range;

use flowrig_device::{Batch, BatchId, phase_of};
use flowrig_program::{Ids, Operation};

use super::CudaExecutable;
use crate::attention::{AttentionPlan, Output, SegmentPlan};
use crate::convolution::{Convolutions, StatePlan};
use crate::driver::Address;
use crate::fusion;
use crate::layer_norm::LayerNorms;
use crate::linear::Embeddings;
use crate::model::Model;
use crate::nano_batches::StepSize;
use crate::norms::{NormShape, Normalisations};
use crate::pooling::Pools;
use crate::residual_streams::ResidualStreams;
use crate::rows::{Gates, Maps};
use crate::scan::ScanPlan;
use crate::stream::{Branch, Stream};

/// What `prepare` works out once for a batch, for all its operations to use.
pub(super) struct Prepared {
    rows: Range<usize>,
    pub size: StepSize,
    /// These are tables of each kind of the rows' ids, and of the rows that they are selected from.
    ids: Vec<(Ids, Address)>,
    selected: Address,
    segments: SegmentPlan,
    /// There is a plan for each block table.
    pub attention: Vec<AttentionPlan>,
    /// These are there if the batch has spans, and the program has convolutions or scans.
    states: Option<StatePlan>,
    pub scans: Option<ScanPlan>,
}

/// The kernels that need no memory of their own. Each is declared at its first use, unless the tuner has come before.
#[derive(Default)]
pub(super) struct SmallKernels {
    embeddings: Embeddings,
    convolutions: Convolutions,
    gating: Gates,
    maps: Maps,
    normalisations: Normalisations,
    layer_norms: LayerNorms,
    pools: Pools,
    residual_streams: ResidualStreams,
}

impl SmallKernels {
    pub fn declare(&mut self, stream: &mut Stream, model: &Model, operation: &Operation) {
        match operation {
            Operation::Embed(embed) => self.embeddings.declare(stream, model, embed.table),
            Operation::Convolve(convolve) => _ = self.convolutions.declare(stream, convolve),
            Operation::Streams(own) => _ = self.residual_streams.declare(stream, &model.buffers, *own),
            Operation::Normalise(own) if own.is_centred => _ = self.layer_norms.declare(stream, own),
            Operation::Normalise(own) => _ = self.normalisations.declare(stream, NormShape::of(own)),
            Operation::SumSquares(own) => _ = self.normalisations.declare(stream, NormShape::of_squares(own)),
            Operation::Gate(gate) => _ = self.gating.declare(stream, gate.function),
            Operation::Map(map) => _ = self.maps.declare(stream, map.function),
            Operation::Pool(pool) => _ = self.pools.declare(stream, pool.reduction),
            _ => {}
        }
    }
}

impl CudaExecutable {
    pub(super) fn plan(&mut self, batch: &Batch) -> Prepared {
        let stream = &mut self.stream;
        let has_states = !batch.spans.is_empty() && self.model.program.state_caches.len() > self.scans.state_caches;
        Prepared {
            rows: batch.rows.clone(),
            size: StepSize::of(batch.spans),
            ids: self.id_kinds.iter().map(|&kind| (kind, stream.table(&batch.ids(kind)))).collect(),
            selected: stream.table(&Vec::from_iter(batch.selected.iter().map(|&row| row as u32))),
            segments: SegmentPlan::new(batch),
            attention: AttentionPlan::for_tables(stream, &self.caches, batch),
            states: has_states.then(|| StatePlan::new(stream, batch, self.caches.size.states)),
            scans: self.scans.plan(stream, &self.caches, batch),
        }
    }

    pub(super) fn record_all(&mut self, operations: &[Operation], batch: BatchId) {
        for (operation, fusion) in operations.iter().zip(fusion::of_run(&self.model, operations)) {
            self.record(operation, fusion, batch);
        }
    }

    pub(super) fn record(&mut self, operation: &Operation, fusion: fusion::Fusion, batch: BatchId) {
        let Self { stream, model, small, .. } = self;
        let products = match &mut self.overlap {
            Some(overlap) if stream.branch() == Branch::Second => &mut overlap.products,
            _ => &mut self.products,
        };
        let prepared = &mut self.batches[batch];
        let rows = prepared.rows.clone();
        let _span = phase_of(&model.program, operation).map(|phase| phase.span());
        let operand = fusion.passes_on.then(|| products.passed_operand(rows.len()));
        match operation {
            _ if rows.is_empty() => {}
            Operation::Embed(embed) => {
                let &(_, ids) = prepared.ids.iter().find(|own| own.0 == embed.ids).expect("the program has such ids");
                small.embeddings.run(stream, model, embed, rows, ids, self.sampler.answers());
            }
            Operation::Project(project) => products.project(stream, model, project, rows, fusion),
            Operation::Attend(attend) => {
                let output = operand.map_or(Output::Matrix(&model.buffers[attend.output]), Output::Operand);
                self.attention.attend(stream, model, &self.caches, attend, &mut prepared.attention, output);
            }
            Operation::SelfAttend(attend) => {
                let output = operand.map_or(Output::Matrix(&model.buffers[attend.output]), Output::Operand);
                self.self_attention.attend(stream, model, attend, &mut prepared.segments, output);
            }
            Operation::Index(index) => self.indexers.run(stream, model, &self.caches, index, &mut prepared.attention),
            Operation::ProjectHeads(project) => self.head_products.run(stream, model, project, rows, operand),
            Operation::Experts(experts) => self.router.mix(stream, model, products, experts, rows),
            Operation::Normalise(_) if fusion.passes_on => {}
            Operation::Normalise(own) if own.is_centred => small.layer_norms.run(stream, model, own, rows),
            Operation::Normalise(normalise) => small.normalisations.run(stream, model, normalise, rows),
            Operation::SumSquares(squares) => small.normalisations.sum_squares(stream, model, squares, rows),
            Operation::Convolve(convolve) => {
                let plan = prepared.states.as_ref().expect("the batch has spans, and the program has states");
                small.convolutions.run(stream, model, &self.caches, convolve, plan);
            }
            Operation::Scan(scan) => {
                let plan = prepared.scans.as_ref().expect("the batch has spans, and the program has the operation");
                self.scans.run(stream, model, &self.caches, scan, plan, operand);
            }
            Operation::Gate(gate) => small.gating.run(stream, model, gate, rows, operand),
            &Operation::Streams(own) => small.residual_streams.run(stream, &model.buffers, own, rows),
            &Operation::Select { input, output } => {
                self.selection.run(stream, &model.buffers[input], prepared.selected, &model.buffers[output], rows);
            }
            Operation::Map(map) => small.maps.run(stream, model, map, rows),
            Operation::Pool(pool) => small.pools.run(stream, model, pool, rows, &prepared.segments.segments),
            Operation::Exchange(_) => unreachable!("the ranks carry out exchanges"),
        }
    }
}
