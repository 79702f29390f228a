//! The cost model: how long a step takes on one rank of each stage, from the model's counts and the device's data
//! sheet.

use flowrig_program::{AttentionCost, AttentionKind};

use crate::Constant::*;
use crate::batch::{AttentionWork, Batch};
use crate::shape::{Format, Mixture, Part};
use crate::{Constant, Constants, Engine, Precision, Setup, Shape};

const ACTIVATION_BYTES: f64 = 2.0;
/// The rows and columns of a GPU's tile. On average, half a tile is wasted at each edge of an expert's product.
const GPU_TILE: [f64; 2] = [16.0, 256.0];

/// Some weights that rows are multiplied with, and the times to read them and to multiply one row at the device's
/// peaks.
#[derive(Clone, Copy, Debug, Default)]
struct Product {
    bytes: f64,
    read_seconds: f64,
    row_seconds: f64,
}

/// Some layers whose routed experts are alike.
#[derive(Clone, Copy, Debug)]
struct ExpertLayers {
    layers: f64,
    /// The weights of one expert, or the rank's part of them.
    expert: Product,
    count: f64,
    chosen: f64,
    /// The number of ranks among which whole experts are dealt out. It is one without expert parallelism.
    owners: f64,
    /// Tiles add this many rows to each expert, and this share to its columns.
    padding: [f64; 2],
}

/// The layers and indexers that see all positions, or those that a window or a budget limits. Sizes and times are the
/// means for one layer.
#[derive(Clone, Copy, Debug)]
struct AttentionLayers {
    layers: f64,
    /// What is read of a position that a query sees.
    position_bytes: f64,
    decode_pair_seconds: f64,
    prefill_pair_seconds: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct CostModel {
    layers: f64,
    /// Each fixed cost of a layer, with the number of layers that have it.
    kernels: [(Constant, f64); 4],
    /// These are in the order of [`Batch::attention`].
    attention: [AttentionLayers; 2],
    /// What all layers without a sliding window cache for a token, and what all those with one do.
    token_bytes: [f64; 2],
    pub window: usize,
    /// Each product sums the weights of its kind in all layers.
    projections: Product,
    feed_forward: Product,
    logits: Product,
    experts: Vec<ExpertLayers>,
    embedding_bytes: f64,
    /// The rank's part of one sequence's state.
    pub state_bytes: f64,
    recurrent_row_seconds: f64,
    bandwidth: f64,
    row_bytes: f64,
    /// The bytes that the gated activations of all feed-forward networks move for one row.
    gate_bytes: f64,
    all_reduces: f64,
    ranks: f64,
    stages: f64,
    steps_in_round: f64,
    step_tokens: f64,
    rank_link: f64,
    stage_link: f64,
    /// Every step takes this many times as long. It is 1, except to try what an error in the prediction would do.
    pub slowdown: f64,
}

/// Returns the time of two things that go on at once. The longer hides the shorter, unless they are about as long.
fn overlap(one: f64, other: f64) -> f64 {
    (one * one + other * other).sqrt()
}

impl std::iter::Sum for Product {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |one, other| Self {
            bytes: one.bytes + other.bytes,
            read_seconds: one.read_seconds + other.read_seconds,
            row_seconds: one.row_seconds + other.row_seconds,
        })
    }
}

impl Product {
    fn seconds(&self, reads: f64, rows: f64, read_share: f64, arithmetic_share: f64) -> f64 {
        overlap(reads * self.read_seconds / read_share, rows * self.row_seconds / arithmetic_share)
    }
}

/// Returns the formats of one part of the model, each with its share of that part's weights.
fn formats(shape: &Shape, setup: &Setup, part: Part) -> Vec<(Format, f64)> {
    if let Some(stored) = setup.checkpoint(shape) {
        return stored.shares(part).collect();
    }
    // No config describes these weights, so they are taken to be like published ones. Those keep the tables in 16 bits,
    // and with four-bit experts also the attention.
    let is_unquantized = match part {
        Part::Output | Part::Embeddings => setup.engine != Engine::Flowrig,
        Part::Attention | Part::KeysAndValues => setup.weights == Precision::Fp4 && shape.has_experts(),
        Part::FeedForward | Part::Experts => false,
    };
    vec![(if is_unquantized { Format::UNQUANTIZED } else { setup.weights.usual_format() }, 1.0)]
}

/// Returns the number of values that a rank caches for a token in one layer. Ranks that outnumber the KV heads repeat
/// them.
pub(crate) fn cached_values(layer: &AttentionCost, ranks: usize) -> f64 {
    (layer.kv_heads.div_ceil(ranks) * layer.cached_per_head) as f64
}

impl AttentionLayers {
    fn new(shape: &Shape, setup: &Setup, has_limit: bool) -> Self {
        let ranks = setup.tensor_parallel;
        let layers = || shape.attention.iter().filter(|layer| layer.limit().is_some() == has_limit);
        let count = layers().count() as f64;
        let mean = |of_layer: &dyn Fn(&AttentionCost) -> f64| layers().map(of_layer).sum::<f64>() / count.max(1.0);
        let pair_seconds = |layer: &AttentionCost, operations: f64| {
            let sharers = if layer.kind == AttentionKind::Indexer { 1 } else { ranks };
            operations / sharers as f64 / (setup.device.fp16_tflops * 1e12)
        };
        let expanded = shape.expanded_pair_operations.filter(|_| setup.engine != Engine::Flowrig);
        Self {
            layers: count,
            position_bytes: mean(&|layer| layer.kv_heads.div_ceil(ranks) as f64 * layer.read_per_head)
                * setup.cache.bytes(),
            decode_pair_seconds: mean(&|layer| pair_seconds(layer, layer.pair_operations)),
            prefill_pair_seconds: mean(&|layer| pair_seconds(layer, expanded.unwrap_or(layer.pair_operations))),
        }
    }
}

impl CostModel {
    pub fn new(shape: &Shape, setup: &Setup) -> Self {
        let device = &setup.device;
        let ranks = setup.tensor_parallel as f64;
        let bandwidth = device.bandwidth_gb_s * 1e9;
        let product = |weights: f64, part: Part| -> Product {
            let of_format = |(format, share): (Format, f64)| Product {
                bytes: share * weights * format.bytes(),
                read_seconds: share * weights * format.bytes() / bandwidth,
                row_seconds: 2.0 * share * weights / device.operations(format, setup.engine),
            };
            formats(shape, setup, part).into_iter().map(of_format).sum()
        };
        let cut_among_ranks = |part| product(shape.weights(part) / ranks, part);

        let owners = if setup.expert_parallel { ranks } else { 1.0 };
        let experts = shape.mixtures.chunk_by(PartialEq::eq).map(|alike| {
            let Mixture { count, chosen, expert_size, expert_weights } = alike[0];
            let columns = expert_size as f64 * owners / ranks;
            ExpertLayers {
                layers: alike.len() as f64,
                expert: product(expert_weights * owners / ranks, Part::Experts),
                count: count as f64,
                chosen: chosen as f64,
                owners,
                padding: if device.is_cpu() { [0.0; 2] } else { [GPU_TILE[0] / 2.0, GPU_TILE[1] / 2.0 / columns] },
            }
        });
        let has_fp8_activations = |(format, _): &(Format, f64)| {
            Precision::of(*format).on(setup.engine) == Precision::Fp8 && !format.is_weight_only()
        };
        let expert_formats = formats(shape, setup, Part::Experts).into_iter();
        let fp8_share: f64 = expert_formats.filter(has_fp8_activations).map(|(_, share)| share).sum();

        // A rank has the projections to the keys and values that it caches, and all of each router.
        let cached = |ranks| shape.attention.iter().map(|layer| cached_values(layer, ranks)).sum::<f64>();
        let kv_weights = shape.weights(Part::KeysAndValues) * cached(setup.tensor_parallel) / cached(1).max(1.0);
        let other_weights = shape.weights(Part::Attention) / ranks + shape.router_weights;
        let projections = [product(other_weights, Part::Attention), product(kv_weights, Part::KeysAndValues)];
        let token_bytes = |has_window| {
            let layers = shape.attention.iter().filter(|layer| layer.window.is_some() == has_window);
            layers.map(|layer| cached_values(layer, setup.tensor_parallel)).sum::<f64>() * setup.cache.bytes()
        };
        let link = |devices| 1e9 * if devices <= device.per_node { device.link_gb_s } else { device.network_gb_s };
        Self {
            layers: shape.layers as f64,
            kernels: [
                (LayerUs, shape.layers as f64),
                (ExpertLayerUs, shape.mixtures.len() as f64),
                (LatentLayerUs, shape.latent_layers() as f64),
                (BlockScaleLayerUs, fp8_share * shape.mixtures.len() as f64),
            ],
            attention: [false, true].map(|has_limit| AttentionLayers::new(shape, setup, has_limit)),
            token_bytes: [false, true].map(token_bytes),
            window: shape.window(),
            projections: projections.into_iter().sum(),
            feed_forward: cut_among_ranks(Part::FeedForward),
            logits: cut_among_ranks(Part::Output),
            experts: experts.collect(),
            embedding_bytes: cut_among_ranks(Part::Embeddings).bytes,
            state_bytes: shape.state_bytes as f64 / ranks,
            recurrent_row_seconds: shape.recurrent_operations / ranks / (device.fp16_tflops * 1e12),
            bandwidth,
            row_bytes: shape.hidden_size as f64 * ACTIVATION_BYTES,
            gate_bytes: shape.active_feed_forward_weights() / shape.hidden_size as f64 * ACTIVATION_BYTES / ranks,
            all_reduces: shape.residual_adds as f64,
            ranks,
            stages: setup.pipeline_parallel as f64,
            steps_in_round: setup.steps_in_round() as f64,
            step_tokens: setup.step_tokens as f64,
            rank_link: link(setup.tensor_parallel),
            stage_link: link(setup.devices()),
            slowdown: 1.0,
        }
    }

    /// Returns the size of the weights on one rank of each stage together.
    pub fn weight_bytes(&self) -> f64 {
        let held = |alike: &ExpertLayers| alike.layers * alike.expert.bytes * (alike.count / alike.owners).ceil();
        let experts: f64 = self.experts.iter().map(held).sum();
        self.projections.bytes + self.feed_forward.bytes + self.logits.bytes + self.embedding_bytes + experts
    }

    /// Returns the size of the keys and values of a sequence of `len` tokens, on one rank of each stage together.
    pub fn sequence_bytes(&self, len: f64) -> f64 {
        let [full, sliding] = self.token_bytes;
        full * len + sliding * len.min(self.window as f64)
    }

    /// Returns the time of a step, from the start of the first stage to the end of the last.
    pub fn seconds(&self, constants: &Constants, batch: &Batch) -> f64 {
        if batch.rows == 0.0 {
            return 0.0;
        }
        // A round is one step for each stage. Its steps follow each other through the stages, so the longest sets the
        // pace.
        let batch =
            &if self.steps_in_round > 1.0 { batch.largest_part(self.steps_in_round, self.step_tokens) } else { *batch };
        let product =
            |product: &Product, rows| product.seconds(1.0, rows, constants[WeightReadShare], constants[ProductShare]);
        let moved_rows = batch.rows * (self.layers * constants[RowPasses] * self.row_bytes + self.gate_bytes);
        // Each decode row reads and writes a state. A prefill chunk does so only once, which is too little to count.
        let moved_states = 2.0 * (batch.rows - batch.prefill_rows) * self.state_bytes;
        let kernels: f64 = self.kernels.iter().map(|&(constant, layers)| layers * constants.seconds(constant)).sum();
        let layers = product(&self.projections, batch.rows)
            + product(&self.feed_forward, batch.rows)
            + self.experts.iter().map(|alike| alike.seconds(constants, batch.rows)).sum::<f64>()
            + self.attention(constants, batch)
            + batch.rows * self.recurrent_row_seconds / constants[AttentionShare]
            + (moved_rows + moved_states) / self.bandwidth
            + self.collectives(constants, batch.rows)
            + kernels;
        let launches = if batch.prefill_rows > 0.0 { kernels * constants[LaunchFactor] } else { 0.0 };
        let logits = if batch.logit_rows > 0.0 { product(&self.logits, batch.logit_rows) } else { 0.0 };
        let tokens = batch.logit_rows * constants.seconds(TokenUs);
        self.slowdown * (overlap(layers, launches) + logits + constants.seconds(StepUs) + tokens)
    }

    fn attention(&self, constants: &Constants, batch: &Batch) -> f64 {
        let of_kind = |(work, kind): (&AttentionWork, &AttentionLayers)| {
            let reading = work.reads * kind.position_bytes / self.bandwidth / constants[CacheReadShare];
            let decode = work.decode_pairs * kind.decode_pair_seconds / constants[AttentionShare];
            let prefill = work.prefill_pairs * kind.prefill_pair_seconds / constants[AttentionShare];
            kind.layers * (overlap(reading, decode) + prefill)
        };
        batch.attention.iter().zip(&self.attention).map(of_kind).sum()
    }

    /// Returns the time of a ring all-reduce after each sublayer, and of a message from each stage to the next.
    fn collectives(&self, constants: &Constants, rows: f64) -> f64 {
        let bytes = rows * self.row_bytes / constants[LinkShare];
        let latency = constants.seconds(AllReduceUs);
        let all_reduce = self.ranks.log2() * latency + 2.0 * (1.0 - self.ranks.recip()) * bytes / self.rank_link;
        self.all_reduces * all_reduce + (self.stages - 1.0) * (latency + bytes / self.stage_link)
    }
}

impl ExpertLayers {
    /// A step reads only the experts that its rows are expected to touch.
    fn seconds(&self, constants: &Constants, rows: f64) -> f64 {
        let independent_rows = 1.0 + (rows - 1.0).max(0.0) * constants[RoutingShare];
        let missed = (1.0 - self.chosen / self.count).powf(independent_rows);
        let mean_touched = self.count * (1.0 - missed) / self.owners;
        let mean_visits = rows * self.chosen / self.owners;
        // All ranks wait for the busiest, which is about this many standard deviations above the mean.
        let unevenness = self.owners.ln().sqrt() / 2.0;
        let touched = mean_touched + unevenness * (mean_touched * missed).sqrt();
        let visits = mean_visits + unevenness * mean_visits.sqrt();
        let rows = (visits + self.padding[0] * touched) * (1.0 + self.padding[1]);
        self.layers * self.expert.seconds(touched, rows, constants[WeightReadShare], constants[ExpertShare])
    }
}
