//! How long a step takes: operations, bytes, experts touched and collectives, on one rank of each stage.

use flowrig_spec::{Experts, Format, Latent, Part, Shape};

use crate::Constant::*;
use crate::batch::{Batch, Sight};
use crate::{Constant, Constants, Engine, Precision, Setup};

const ACTIVATION_BYTES: f64 = 2.0;
/// Rows and columns. On average, half a tile is wasted at an expert's edge.
const GPU_TILE: [f64; 2] = [16.0, 256.0];

/// Weights that each row goes through, with the times at the device's peaks.
#[derive(Clone, Copy, Debug, Default)]
struct Product {
    bytes: f64,
    read_seconds: f64,
    row_seconds: f64,
}

#[derive(Clone, Copy, Debug)]
struct Routed {
    layers: f64,
    /// One expert, or the rank's part of it.
    expert: Product,
    count: f64,
    chosen: f64,
    /// Among which whole experts are dealt out.
    owners: f64,
    /// What tiles add to an expert's rows, and in proportion to its columns.
    padding: [f64; 2],
}

#[derive(Clone, Debug)]
pub(crate) struct CostModel {
    layers: f64,
    /// The layers that have each fixed cost.
    kernels: [(Constant, f64); 4],
    /// Without and with the window.
    layers_by_sight: [f64; 2],
    pub window: usize,
    /// Of all layers.
    projections: Product,
    feed_forward: Product,
    logits: Product,
    routed: Option<Routed>,
    embedding_bytes: f64,
    /// For one position in one layer.
    pub cache_bytes: f64,
    stream_pair_seconds: f64,
    prompt_pair_seconds: f64,
    bandwidth: f64,
    row_bytes: f64,
    /// What the gates of all layers move for a row.
    gate_bytes: f64,
    ranks: f64,
    stages: f64,
    steps_in_round: f64,
    step_tokens: f64,
    rank_link: f64,
    stage_link: f64,
}

/// Of two things that go on at once, but not wholly so where they take about as long.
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

/// Those of a layer that are cut among the ranks, and those that each has whole.
fn projection_weights(shape: &Shape, kv_heads_per_rank: f64) -> (f64, f64) {
    let [hidden, heads, head_size] = [shape.hidden_size, shape.heads, shape.head_size].map(|size| size as f64);
    let Some(Latent { kv_rank, query_rank, plain_size, rope_size }) = shape.latent else {
        return (2.0 * hidden * heads * head_size, 2.0 * hidden * kv_heads_per_rank * head_size);
    };
    let queries = query_rank.map_or(hidden, |rank| rank as f64) * (plain_size + rope_size) as f64;
    let expansion = kv_rank as f64 * (plain_size as f64 + head_size);
    (
        heads * (queries + expansion + head_size * hidden),
        hidden * (query_rank.unwrap_or(0) + kv_rank + rope_size) as f64,
    )
}

/// Those that one token is multiplied with.
pub fn active_weights(shape: &Shape) -> f64 {
    let (cut, whole) = projection_weights(shape, shape.kv_heads as f64);
    let routed = shape.experts.map_or(0, |all| all.layers * (all.chosen * all.size + all.shared_size));
    let dense = (shape.layers() - shape.experts.map_or(0, |all| all.layers)) * shape.feed_forward_size;
    let columns = matrices(shape) * (routed + dense) as f64 + shape.vocab_size as f64;
    shape.layers() as f64 * (cut + whole) + columns * shape.hidden_size as f64
}

fn matrices(shape: &Shape) -> f64 {
    if shape.is_gated { 3.0 } else { 2.0 }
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
        Part::Attention | Part::KeysAndValues => setup.weights == Precision::Fp4 && shape.experts.is_some(),
        Part::FeedForward | Part::Experts => false,
    };
    vec![(if is_unquantized { Format::UNQUANTIZED } else { setup.weights.usual_format() }, 1.0)]
}

impl CostModel {
    pub fn new(shape: &Shape, setup: &Setup) -> Self {
        let (device, ranks) = (&setup.device, setup.tensor_parallel as f64);
        let (bandwidth, hidden, layers) =
            (device.bandwidth_gb_s * 1e9, shape.hidden_size as f64, shape.layers() as f64);
        let product = |weights: f64, part: Part| -> Product {
            let of_format = |(format, share): (Format, f64)| Product {
                bytes: share * weights * format.bytes(),
                read_seconds: share * weights * format.bytes() / bandwidth,
                row_seconds: 2.0 * share * weights / device.operations(format, setup.engine),
            };
            formats(shape, setup, part).into_iter().map(of_format).sum()
        };
        let has_fp8_activations = |(format, _): &(Format, f64)| {
            Precision::of(*format).on(setup.engine) == Precision::Fp8 && !format.is_weight_only()
        };
        let expert_formats = formats(shape, setup, Part::Experts).into_iter();
        let fp8_share: f64 = expert_formats.filter(has_fp8_activations).map(|(_, share)| share).sum();
        let kv_heads = shape.kv_heads.div_ceil(setup.tensor_parallel) as f64;
        let (cut, whole) = projection_weights(shape, kv_heads);
        let none = Experts { layers: 0, count: 0, chosen: 0, size: 0, shared_size: 0 };
        let (experts, matrices) = (shape.experts.unwrap_or(none), matrices(shape));
        let dense = (shape.layers() - experts.layers) * shape.feed_forward_size + experts.layers * experts.shared_size;
        let owners = if setup.expert_parallel { ranks } else { 1.0 };
        let routed = shape.experts.map(|_| Routed {
            layers: experts.layers as f64,
            expert: product(matrices * hidden * experts.size as f64 * owners / ranks, Part::Experts),
            count: experts.count as f64,
            chosen: experts.chosen as f64,
            owners,
            padding: match device.is_cpu() {
                true => [0.0; 2],
                false => [GPU_TILE[0] / 2.0, GPU_TILE[1] / 2.0 / (experts.size as f64 * owners / ranks)],
            },
        });
        // Streams attend to the compressed vector itself, and prompts to keys and values that are made from it.
        let (cached, stream_size, prompt_size) = match shape.latent {
            Some(Latent { kv_rank, rope_size, plain_size, .. }) => {
                (kv_rank + rope_size, 2 * kv_rank + rope_size, plain_size + rope_size + shape.head_size)
            }
            None => (2 * shape.head_size * kv_heads as usize, 2 * shape.head_size, 2 * shape.head_size),
        };
        let pair_seconds = |size| 2.0 * (size * shape.heads) as f64 / ranks / (device.fp16_tflops * 1e12);
        let windowed = shape.windows.iter().flatten().count() as f64;
        let table = hidden * shape.vocab_size as f64 / ranks;
        let routers = (experts.layers * experts.count) as f64 * hidden;
        let projections =
            [product(layers * cut / ranks + routers, Part::Attention), product(layers * whole, Part::KeysAndValues)];
        let link = |devices| 1e9 * if devices <= device.per_node { device.link_gb_s } else { device.network_gb_s };
        Self {
            layers,
            kernels: [
                (LayerUs, layers),
                (ExpertLayerUs, experts.layers as f64),
                (LatentLayerUs, shape.latent.map_or(0.0, |_| layers)),
                (BlockScaleLayerUs, fp8_share * experts.layers as f64),
            ],
            layers_by_sight: [layers - windowed, windowed],
            window: shape.windows.iter().flatten().copied().max().unwrap_or(usize::MAX),
            projections: projections.into_iter().sum(),
            feed_forward: product(matrices * hidden * dense as f64 / ranks, Part::FeedForward),
            logits: product(table, Part::Output),
            routed,
            embedding_bytes: if shape.tied_embeddings { 0.0 } else { product(table, Part::Embeddings).bytes },
            cache_bytes: cached as f64 * setup.cache.bytes(),
            stream_pair_seconds: pair_seconds(stream_size),
            prompt_pair_seconds: pair_seconds(prompt_size),
            bandwidth,
            row_bytes: hidden * ACTIVATION_BYTES,
            gate_bytes: matrices * ACTIVATION_BYTES / ranks
                * (dense as f64 + (experts.layers * experts.chosen) as f64 * experts.size as f64),
            ranks,
            stages: setup.pipeline_parallel as f64,
            steps_in_round: setup.steps_in_round() as f64,
            step_tokens: setup.step_tokens as f64,
            rank_link: link(setup.tensor_parallel),
            stage_link: link(setup.devices()),
        }
    }

    /// On one rank of each stage together.
    pub fn weight_bytes(&self) -> f64 {
        let experts = self.routed.map_or(0.0, |all| all.layers * all.expert.bytes * (all.count / all.owners).ceil());
        self.projections.bytes + self.feed_forward.bytes + self.logits.bytes + self.embedding_bytes + experts
    }

    /// What the cache of one rank of each stage holds for a sequence.
    pub fn sequence_bytes(&self, len: f64) -> f64 {
        self.cache_bytes * (self.layers_by_sight[0] * len + self.layers_by_sight[1] * len.min(self.window as f64))
    }

    /// From the start of the first stage to the end of the last.
    pub fn seconds(&self, constants: &Constants, batch: &Batch) -> f64 {
        if batch.rows == 0.0 {
            return 0.0;
        }
        // The steps of a round follow each other through the stages, so the longest holds up all.
        let batch =
            &if self.steps_in_round > 1.0 { batch.largest_part(self.steps_in_round, self.step_tokens) } else { *batch };
        let product =
            |product: &Product, rows| product.seconds(1.0, rows, constants[WeightReadShare], constants[ProductShare]);
        let moved = batch.rows * (self.layers * constants[RowPasses] * self.row_bytes + self.gate_bytes);
        let kernels: f64 = self.kernels.iter().map(|&(constant, layers)| layers * constants.seconds(constant)).sum();
        let layers = product(&self.projections, batch.rows)
            + product(&self.feed_forward, batch.rows)
            + self.routed.map_or(0.0, |routed| routed.seconds(constants, batch.rows))
            + self.attention(constants, batch)
            + moved / self.bandwidth
            + self.collectives(constants, batch.rows)
            + kernels;
        let launches = if batch.prompt_rows > 0.0 { kernels * constants[LaunchFactor] } else { 0.0 };
        let logits = if batch.logit_rows > 0.0 { product(&self.logits, batch.logit_rows) } else { 0.0 };
        overlap(layers, launches) + logits + constants.seconds(StepUs) + batch.logit_rows * constants.seconds(TokenUs)
    }

    fn attention(&self, constants: &Constants, batch: &Batch) -> f64 {
        let layer = |(sight, layers): (&Sight, f64)| {
            let reading = sight.reads * self.cache_bytes / self.bandwidth / constants[CacheReadShare];
            let streams = sight.stream_pairs * self.stream_pair_seconds / constants[AttentionShare];
            let prompts = sight.prompt_pairs * self.prompt_pair_seconds / constants[AttentionShare];
            layers * (overlap(reading, streams) + prompts)
        };
        batch.sights.iter().zip(self.layers_by_sight).map(layer).sum()
    }

    /// Two ring all-reduces in each layer, and a message between stages.
    fn collectives(&self, constants: &Constants, rows: f64) -> f64 {
        let (bytes, latency) = (rows * self.row_bytes / constants[LinkShare], constants.seconds(AllReduceUs));
        let all_reduce = self.ranks.log2() * latency + 2.0 * (1.0 - self.ranks.recip()) * bytes / self.rank_link;
        2.0 * self.layers * all_reduce + (self.stages - 1.0) * (latency + bytes / self.stage_link)
    }
}

impl Routed {
    fn seconds(&self, constants: &Constants, rows: f64) -> f64 {
        let independent_rows = 1.0 + (rows - 1.0).max(0.0) * constants[RoutingShare];
        let missed = (1.0 - self.chosen / self.count).powf(independent_rows);
        let (touched, visits) = (self.count * (1.0 - missed) / self.owners, rows * self.chosen / self.owners);
        // All wait for the rank with the most, which is about this many deviations above the mean.
        let unevenness = self.owners.ln().sqrt() / 2.0;
        let (touched, visits) = (touched + unevenness * (touched * missed).sqrt(), visits + unevenness * visits.sqrt());
        let rows = (visits + self.padding[0] * touched) * (1.0 + self.padding[1]);
        self.layers * self.expert.seconds(touched, rows, constants[WeightReadShare], constants[ExpertShare])
    }
}
