//! Finds the inputs of each linear layer whose weights need the most bits, from the weights alone.
//!
//! Calibration would measure which inputs are large. But training has adapted the weights to them, and left two marks
//! in the *column* of weights that multiplies such an input:
//!
//! - The residual stream has a few huge channels that hardly change from token to token. A sublayer's values carry
//!   information, so their columns for those channels are tiny. Rounding errors of the usual size swamp them.
//! - The layer that closes a sublayer turns a huge input into a few of those channels. Its column has a few large
//!   weights among small ones.
//!
//! A sum is never split among threads, so the orders are the same for any number of them.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use flowrig_program::{Cut, Linear, LinearId, Name};
use flowrig_quant::WeightFormat;
use flowrig_spec::Role;
use rayon::prelude::*;

use crate::linear::{InputOrder, LinearWeights};
use crate::weights::{Layers, Weights};

/// So many weight rows of values tell the size of a column to a few percent.
const SAMPLED_ROWS: usize = 1024;
/// In a mixture, those rows come from at most this many experts.
const SAMPLED_EXPERTS: usize = 16;
/// Of the modules that a layer stacks, the values are the third, after queries and keys or their like, or else the last.
const VALUE_MODULE: usize = 2;

/// The sum and the largest of the squares of each column's weights.
struct Columns {
    sums: Vec<f32>,
    peaks: Vec<f32>,
}

impl Columns {
    fn new(inputs: usize) -> Self {
        Self { sums: vec![0.0; inputs], peaks: vec![0.0; inputs] }
    }

    fn add(&mut self, layer: &LinearWeights, rows: Range<usize>) -> io::Result<()> {
        let read = layer.floats()?;
        let mut values = Vec::new();
        for first in rows.clone().step_by(layer.rows_at_once()) {
            let own = first..rows.end.min(first + layer.rows_at_once());
            values.resize(own.len() * layer.inputs, 0.0);
            read(own, &mut values)?;
            for row in values.chunks_exact(layer.inputs) {
                for ((sum, peak), weight) in self.sums.iter_mut().zip(&mut self.peaks).zip(row) {
                    let square = weight * weight;
                    *sum += square;
                    *peak = if square > *peak { square } else { *peak };
                }
            }
        }
        Ok(())
    }

    /// Returns the inputs by falling `rank`, which takes a column's sum and its peak.
    fn order(&self, rank: impl Fn(f64, f64) -> f64) -> Vec<u32> {
        let ranks =
            Vec::from_iter(self.sums.iter().zip(&self.peaks).map(|(&sum, &peak)| rank(sum.into(), peak.into())));
        let mut order = Vec::from_iter(0..ranks.len() as u32);
        order.sort_by(|&a, &b| ranks[b as usize].total_cmp(&ranks[a as usize]));
        order
    }
}

/// Orders the inputs of a layer that opens a sublayer, given it whole for each expert. Experts share their input, and
/// so its order.
fn opening_order(linear: &Linear, experts: &Layers) -> io::Result<Vec<u32>> {
    let experts = Vec::from_iter(experts.iter().filter(|expert| expert.float_format().is_some()));
    let sampled = experts.iter().step_by(experts.len().div_ceil(SAMPLED_EXPERTS));
    let module = VALUE_MODULE.min(linear.modules.len() - 1);
    let first: usize = linear.modules[..module].iter().sum();
    let count = linear.modules[module].min(SAMPLED_ROWS / sampled.len());
    let mut columns = Columns::new(linear.whole_inputs);
    for expert in sampled {
        columns.add(expert, first..first + count)?;
    }
    Ok(columns.order(|sum, _| -sum))
}

/// Orders the inputs of a layer that closes a sublayer. A single weight can matter, so this reads them all.
fn closing_order(layer: &LinearWeights) -> io::Result<Vec<u32>> {
    let mut columns = Columns::new(layer.inputs);
    columns.add(layer, 0..layer.row_count())?;
    Ok(columns.order(|sum, peak| peak / (sum * sum + f64::MIN_POSITIVE)))
}

/// A layer's cut says this only where ranks share it out.
fn closes_sublayer(linear: &Linear) -> bool {
    use Role::{AttentionOutput, ConvolutionOutput, DeltaOutput, Down, MambaOutput, SharedDown};
    matches!(linear.cut, Cut::Inputs { .. })
        || matches!(
            linear.name.role,
            AttentionOutput | ConvolutionOutput | DeltaOutput | MambaOutput | Down | SharedDown
        )
}

fn is_rounded(layer: &LinearWeights) -> bool {
    layer.format(Some(WeightFormat::Int4)) == WeightFormat::Int4
}

/// One order to find: that of a linear layer, or of one of its experts if each has its own.
#[derive(Clone, Copy)]
struct Task {
    id: LinearId,
    expert: Option<usize>,
}

impl<'a> Weights<'a> {
    /// Returns the first layer of the feed-forward network whose second layer is `id`. Its outputs go nowhere else.
    fn feeder(&self, id: LinearId) -> Option<LinearId> {
        let name = self.program.linears[id].name;
        let role = match name.role {
            Role::Down => Role::GateUp,
            Role::SharedDown => Role::SharedGateUp,
            _ => return None,
        };
        self.program.linears.iter().position(|linear| linear.name == Name { role, ..name })
    }

    fn ordering_tasks(&self) -> Vec<Task> {
        let mut tasks = Vec::new();
        for (id, linear) in self.program.linears.iter().enumerate() {
            let is_int4 = |id| {
                self.experts(id).all(is_rounded)
                    && self.served_format(id, Some(WeightFormat::Int4)) == WeightFormat::Int4
            };
            // A table's rows are also looked up as they are.
            let gains = is_int4(id) && !self.linear(id).is_table && self.linear(id).widenings() > 0;
            match closes_sublayer(linear) {
                true if gains && self.feeder(id).is_none_or(is_int4) => {
                    tasks.extend((0..self.linears[id].len()).map(|expert| Task { id, expert: Some(expert) }));
                }
                false if gains => tasks.push(Task { id, expert: None }),
                _ => {}
            }
        }
        tasks
    }

    /// Returns how many orders [`Self::ordered_for_int4`] has to find.
    pub fn int4_order_count(&self) -> usize {
        self.ordering_tasks().len()
    }

    /// Returns the same model, with the inputs of its layers in the orders that suit int4. It must then be served in
    /// int4. This reads about a third of the weights on `threads`, or on all cores, and counts the orders in `found`.
    pub fn ordered_for_int4(&self, threads: Option<usize>, found: &AtomicUsize) -> io::Result<Self> {
        let tasks = self.ordering_tasks();
        let find = |&Task { id, expert }: &Task| {
            let linear = &self.program.linears[id];
            let order = match expert {
                Some(expert) => closing_order(&self.linears[id][expert]),
                None => opening_order(linear, &self.found.linears[&linear.name]),
            };
            found.fetch_add(1, Ordering::Relaxed);
            order
        };
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).build().map_err(io::Error::other)?;
        let orders = pool.install(|| tasks.par_iter().map(find).collect::<io::Result<Vec<_>>>())?;

        let mut ordered = self.clone();
        let feeders = Vec::from_iter((0..self.linears.len()).map(|id| self.feeder(id)));
        for (Task { id, expert }, inputs) in tasks.into_iter().zip(orders) {
            let mut rearrange = |id: LinearId, expert: usize, outputs: Option<&[u32]>, order: Option<InputOrder>| {
                let layer = &mut ordered.linears[id][expert];
                let outputs = (0..layer.outputs).map(|place| outputs.map_or(place, |outputs| outputs[place] as usize));
                let int4_order = order.or_else(|| layer.int4_order.clone());
                *layer = Arc::new(LinearWeights { int4_order, ..Arc::clone(layer).keep_outputs(outputs) });
            };
            for expert in expert.map_or(0..self.linears[id].len(), |expert| expert..expert + 1) {
                if let Some(feeder) = feeders[id] {
                    rearrange(feeder, expert, Some(&inputs), None);
                }
                rearrange(
                    id,
                    expert,
                    None,
                    Some(InputOrder { inputs: inputs.clone(), is_given: feeders[id].is_some() }),
                );
            }
        }
        Ok(ordered)
    }
}
