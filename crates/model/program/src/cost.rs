//! What a program costs, counted from its operations. The planner and `flowrig bench` turn these counts into times.
//!
//! Sizes are counts of values, since their formats are chosen later. Norms and biases are too small to count.

use flowrig_spec::Role;

use crate::ids::LinearId;
use crate::operation::attention::{Attend, Index};
use crate::operation::streams::{Inject, StreamOperation, Weighting};
use crate::operation::{Operation, Store};
use crate::program::{PagedCache, Program};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cost {
    /// There is one entry for each of the program's linear layers and embedding tables, in their order.
    pub linears: Vec<LinearCost>,
    pub attention: Vec<AttentionCost>,
    /// The size of one sequence's state, which each of its spans reads and writes.
    pub state_bytes: usize,
    /// The arithmetic of all recurrent operations for one token, where a multiply-add counts as two.
    pub recurrent_operations: f64,
    /// How often a single rank adds to the residual stream. With tensor parallelism, each time takes a sum over the
    /// ranks.
    pub residual_adds: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinearCost {
    pub linear: LinearId,
    pub role: Role,
    /// The number of weights in one matrix. A float can hold it whatever sizes a config states.
    pub weights: f64,
    /// How many such matrices are held: one, or one for each expert.
    pub held: usize,
    /// How many of them a token is multiplied with: one, one for each chosen expert, or none for an embedding table.
    pub met: usize,
}

/// The cost of an operation that reads a paged cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionCost {
    pub kind: AttentionKind,
    pub window: Option<usize>,
    /// In sparse attention a query sees at most this many positions, but the cache keeps all.
    pub budget: Option<usize>,
    /// The block table of its cache.
    pub table: usize,
    pub heads: usize,
    pub kv_heads: usize,
    /// The number of values that one KV head caches for a token. It is zero where the cache is an earlier layer's.
    pub cached_per_head: usize,
    /// The number of values that one KV head reads for each position that a query sees.
    pub read_per_head: f64,
    /// The arithmetic of all heads for one query and one position that it sees, where a multiply-add counts as two.
    pub pair_operations: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionKind {
    Plain,
    Latent,
    /// Ranks do not share out an indexer's heads. Each computes all of them.
    Indexer,
}

impl AttentionCost {
    /// Returns the most positions that a query sees, if there is a limit.
    pub fn limit(&self) -> Option<usize> {
        self.window.or(self.budget)
    }

    fn of_attention(attend: &Attend, cache: &PagedCache) -> Self {
        let values = cache.key_head_size + cache.value_head_size;
        Self {
            kind: if attend.is_latent { AttentionKind::Latent } else { AttentionKind::Plain },
            window: attend.window,
            budget: attend.selection.map(|selection| selection.first_sparse_position()),
            table: cache.table,
            heads: attend.heads,
            kv_heads: cache.kv_heads,
            cached_per_head: if attend.stored.is_some() { values } else { 0 },
            read_per_head: values as f64,
            pair_operations: 2.0 * (attend.heads * (attend.query_size(cache) + cache.value_head_size)) as f64,
        }
    }

    fn of_indexer(index: &Index, cache: &PagedCache) -> Self {
        // It reads one key for each group of positions.
        let read_per_head = cache.key_head_size as f64 / index.selection.group_len as f64;
        Self {
            kind: AttentionKind::Indexer,
            window: None,
            budget: None,
            table: cache.table,
            heads: index.heads,
            kv_heads: 1,
            cached_per_head: cache.key_head_size,
            read_per_head,
            pair_operations: 2.0 * index.heads as f64 * read_per_head,
        }
    }
}

impl Program {
    /// Returns the cost of a step without any drafter, whose linear layers count as held but never met.
    pub fn cost(&self) -> Cost {
        let linears = self.linears.iter().enumerate().map(|(id, linear)| LinearCost {
            linear: id,
            role: linear.name.role,
            weights: linear.inputs() as f64 * (linear.outputs() * linear.activation.rows_per_output()) as f64,
            held: linear.experts.as_ref().map_or(1, Vec::len),
            met: 0,
        });
        let state_bytes = self.state_len() * size_of::<f32>();
        let mut cost = Cost { linears: linears.collect(), state_bytes, ..Cost::default() };
        for operation in self.forward.iter().chain(&self.head).flat_map(Operation::on_device) {
            match operation {
                Operation::Project(project) => {
                    cost.linears[project.linear].met += 1;
                    cost.residual_adds += usize::from(project.store == Store::Add);
                }
                Operation::Experts(experts) => {
                    let mixture = &self.mixtures[experts.mixture];
                    cost.linears[mixture.gate_up].met += mixture.routing.chosen;
                    cost.linears[mixture.down].met += mixture.routing.chosen;
                    cost.residual_adds += usize::from(experts.store == Store::Add);
                }
                Operation::Attend(attend) => {
                    cost.attention.push(AttentionCost::of_attention(attend, &self.paged_caches[attend.cache]));
                }
                Operation::Index(index) => {
                    cost.attention.push(AttentionCost::of_indexer(index, &self.paged_caches[index.cache]));
                }
                Operation::ProjectHeads(project) => cost.linears[project.linear].met += 1,
                Operation::Convolve(convolve) => {
                    // Each channel has a multiply-add for each position of its filter, and two gates.
                    cost.recurrent_operations +=
                        (self.buffers[convolve.output].columns * (2 * convolve.width + 2)) as f64;
                }
                Operation::Scan(scan) => {
                    let on_state = scan.operations_per_value() * self.state_caches[scan.state].len;
                    cost.recurrent_operations += (on_state + 2 * scan.width * scan.channels()) as f64;
                }
                Operation::Normalise(normalise) => {
                    // Each rank computes the layers' inputs in full, so they take no sum.
                    let role = self.norms[normalise.norm].name.role;
                    let is_whole = matches!(role, Role::LayerProjectionNorm | Role::LayerInputOutputNorm);
                    cost.residual_adds += usize::from(normalise.store == Store::Add && !is_whole);
                }
                Operation::SumSquares(_) | Operation::SelfAttend(_) | Operation::Map(_) | Operation::Pool(_) => {}
                Operation::Streams(StreamOperation::Inject(Inject {
                    scores: Some((_, Weighting::Doubled)), ..
                })) => {
                    cost.residual_adds += 1;
                }
                Operation::Streams(_) => {}
                Operation::Embed(_) | Operation::Gate(_) | Operation::Select { .. } | Operation::Exchange(_) => {}
            }
        }
        cost
    }
}
