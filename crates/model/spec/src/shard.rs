//! Which part of a model each rank of a group holds.
//!
//! Pipeline parallelism gives each stage a run of layers. Tensor parallelism then gives each of a stage's ranks one
//! part of every sublayer: some heads, some channels, or some whole experts.

use std::fmt;
use std::ops::Range;

use flowrig_quant::groups::BLOCK;

use crate::{AttentionSpec, Body, MixtureSpec, ModelSpec, Sublayer};

/// Prefill needs logits for hardly any row, and decode for all, so the output layer is costed at half of the rows.
const ROWS_PER_LOGIT_ROW: usize = 2;

/// The numbers of ranks in tensor and in pipeline parallelism. Rank `stage * tensor + part` holds that part of that
/// stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub tensor: usize,
    pub pipeline: usize,
    /// Whether a stage's ranks each hold some experts whole (expert parallelism), and not a part of every expert.
    pub spreads_experts: bool,
}

impl Layout {
    pub const SINGLE: Self = Self { tensor: 1, pipeline: 1, spreads_experts: false };

    pub fn ranks(self) -> usize {
        self.tensor * self.pipeline
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{flag} is {asked}, but the model's number of {things} is {limit}; use at most that")]
pub struct TooManyRanks {
    flag: &'static str,
    asked: usize,
    limit: usize,
    things: &'static str,
}

/// The number of rows that have gone to each expert of each layer.
pub type ExpertCounts = Vec<Vec<u64>>;

/// What one rank holds of a model.
#[derive(Clone, Debug)]
pub struct Shard {
    pub layout: Layout,
    pub stage: usize,
    pub part: usize,
    pub layers: Range<usize>,
    /// The token ids whose embeddings and output weights the rank holds. The first stage has both, so that tied
    /// embeddings are held once. Later stages need the embeddings only to compute their layers' inputs.
    pub vocabulary: Range<usize>,
    /// The rank's share of each sublayer of its layers, with the sublayer's index in the model.
    pub shares: Vec<(usize, Share)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Share {
    /// In a Gated DeltaNet, `heads` are value heads and `kv_heads` are key heads. In Mamba, those are its groups.
    Heads {
        heads: Range<usize>,
        kv_heads: Range<usize>,
    },
    Channels(Range<usize>),
    Experts {
        /// The rank has these channels of each expert that it holds.
        channels: Range<usize>,
        /// If experts are held whole, this lists the part that holds each.
        owners: Option<Vec<usize>>,
        /// The rank's channels of the shared expert. There are none if the mixture has no such expert.
        shared: Range<usize>,
    },
}

impl Shard {
    pub fn rank(&self) -> usize {
        self.stage * self.layout.tensor + self.part
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut heads_by_layer = Vec::new();
        let mut experts = String::new();
        for (_, share) in self.shares.iter().rev() {
            match share {
                Share::Heads { heads, .. } => heads_by_layer.push(heads.len()),
                Share::Channels(_) | Share::Experts { owners: None, .. } => {}
                Share::Experts { owners: Some(owners), .. } => {
                    let held = owners.iter().filter(|&&part| part == self.part).count();
                    experts = format!(", {held} of {} experts", owners.len());
                }
            }
        }
        let mean_heads =
            (10.0 * heads_by_layer.iter().sum::<usize>() as f64 / heads_by_layer.len().max(1) as f64).round() / 10.0;
        let Range { start, end } = self.layers;
        write!(f, "rank {}: layers {start} to {}, {mean_heads} heads a layer{experts}", self.rank(), end - 1)
    }
}

impl ModelSpec {
    /// Returns the shard of a rank. With expert parallelism, experts are placed so as to balance their `counts`, or in
    /// consecutive ranges if there are none.
    pub fn shard(&self, layout: Layout, rank: usize, counts: Option<&ExpertCounts>) -> Result<Shard, TooManyRanks> {
        let parts = layout.tensor;
        let (stage, part) = (rank / parts, rank % parts);
        let require = |flag, asked, limit, things| match asked <= limit {
            true => Ok(()),
            false => Err(TooManyRanks { flag, asked, limit, things }),
        };
        let require_parts = |limit, things| require("--tensor-parallel-size", parts, limit, things);
        let ends = self.stage_ends().len();
        let units = if ends == self.layer_count() { "layers" } else { "groups of layers that share no attention" };
        require("--pipeline-parallel-size", layout.pipeline, ends, units)?;
        let channels_of =
            |size| require_parts(size, "channels in a feed-forward layer").map(|()| aligned_part(size, part, parts));
        let layers = self.stages(layout.pipeline).swap_remove(stage);
        let mut shares = Vec::new();
        // Every rank checks all sublayers, so that all give the same refusal.
        for (index, &Sublayer { layer, ref body, .. }) in self.sublayers.iter().enumerate() {
            let share = match body {
                Body::Attention(attention) => {
                    require_parts(attention.heads, "attention heads")?;
                    // If the heads do not divide evenly, the ranks with an extra one change by layer, which evens out
                    // KV and time. Layers that share a cache have to agree.
                    let turn = self.sublayers[index].earlier_layer().unwrap_or(layer);
                    share_of_heads(attention.heads, attention.kv_heads, (part + turn) % parts, parts)
                }
                Body::DeltaNet(net) => {
                    require_parts(net.value_heads, "value heads in a Gated DeltaNet")?;
                    share_of_heads(net.value_heads, net.key_heads, (part + layer) % parts, parts)
                }
                Body::Mamba(mamba) => {
                    // A norm may span all ranks of a stage, but not only some of them.
                    match mamba.groups {
                        1 => require_parts(mamba.heads, "heads in a Mamba layer")?,
                        groups => require_parts(groups, "groups in a Mamba layer")?,
                    }
                    share_of_heads(mamba.heads, mamba.groups, (part + layer) % parts, parts)
                }
                Body::Convolution(convolution) => {
                    require_parts(convolution.channels, "channels in a convolution")?;
                    Share::Channels(aligned_part(convolution.channels, part, parts))
                }
                Body::LayerInput(size) => Share::Channels(0..*size),
                Body::Ngrams(_) => Share::Channels(0..self.residual_size()),
                Body::FeedForward(network) => Share::Channels(channels_of(network.size)?),
                Body::Experts(MixtureSpec { expert, routing, shared, .. }) => {
                    let shared = shared.map_or(Ok(0..0), |shared| channels_of(shared.network.size))?;
                    if layout.spreads_experts {
                        require_parts(routing.experts, "experts")?;
                        let run = |part| even_part(routing.experts, part, parts).map(move |_| part);
                        let in_runs = || (0..parts).flat_map(run).collect();
                        let owners = counts.map_or_else(in_runs, |counts| place(&counts[layer], parts));
                        Share::Experts { channels: 0..expert.size, owners: Some(owners), shared }
                    } else {
                        Share::Experts { channels: channels_of(expert.size)?, owners: None, shared }
                    }
                }
            };
            shares.extend(layers.contains(&layer).then_some((index, share)));
        }
        // A vision tower has no vocabulary.
        require_parts(self.vocab_size.max(1), "tokens")?;
        let embeds = stage == 0 || self.layer_inputs.is_some();
        let vocabulary = if embeds { aligned_part(self.vocab_size, part, parts) } else { 0..0 };
        Ok(Shard { layout, stage, part, layers, vocabulary, shares })
    }

    /// Returns the shard of a single rank, which holds everything.
    pub fn whole(&self) -> Shard {
        // A vision tower may have no layers to make a stage of.
        if self.sublayers.is_empty() {
            let vocabulary = 0..self.vocab_size;
            return Shard { layout: Layout::SINGLE, stage: 0, part: 0, layers: 0..0, vocabulary, shares: Vec::new() };
        }
        self.shard(Layout::SINGLE, 0, None).expect("one rank is never too many")
    }

    /// Returns a count of zero for each expert of each layer.
    pub fn expert_counts(&self) -> ExpertCounts {
        let mut counts = vec![Vec::new(); self.layer_count()];
        for sublayer in &self.sublayers {
            if let Body::Experts(MixtureSpec { routing, .. }) = sublayer.body {
                counts[sublayer.layer] = vec![0; routing.experts];
            }
        }
        counts
    }

    /// Returns the numbers of layers after which a stage may end, since no later layer reads from an earlier one.
    fn stage_ends(&self) -> Vec<usize> {
        let mut may_end = vec![true; self.layer_count() + 1];
        for sublayer in &self.sublayers {
            sublayer.earlier_layer().inspect(|earlier| may_end[earlier + 1..=sublayer.layer].fill(false));
        }
        (1..may_end.len()).filter(|&end| may_end[end]).collect()
    }

    /// Cuts the layers into `count` runs of about equal cost, none of which is empty. A cost is the number of weights
    /// that a row meets, divided by the hidden size. The first stage also pays for the output layer.
    fn stages(&self, count: usize) -> Vec<Range<usize>> {
        let layers = self.layer_count();
        let mut cost_before = vec![self.vocab_size / ROWS_PER_LOGIT_ROW; layers + 1];
        for sublayer in &self.sublayers {
            let cost = match &sublayer.body {
                Body::Attention(attention @ AttentionSpec { latent: Some(latent), .. }) => {
                    latent.weights(attention, self.hidden_size) / self.hidden_size
                }
                Body::Attention(attention) => {
                    attention.projected_sizes().iter().sum::<usize>() + attention.gate_count() + attention.output_size()
                }
                Body::DeltaNet(net) => net.input_sizes().iter().sum::<usize>() + net.output_size(),
                Body::Mamba(mamba) => mamba.input_sizes().iter().sum::<usize>() + mamba.output_size(),
                Body::Convolution(convolution) => 4 * convolution.channels,
                Body::LayerInput(size) => 2 * size,
                Body::Ngrams(ngrams) => ngrams.embedding_size() * (self.residual_size() / self.hidden_size + 1),
                Body::FeedForward(network) => network.weights_per_input(),
                Body::Experts(mixture) => mixture.weights_per_input(self.hidden_size),
            };
            cost_before[sublayer.layer + 1..].iter_mut().for_each(|before| *before += cost);
        }
        let ends = self.stage_ends();
        let mut start = 0;
        let next_stage = |stages_left: usize| {
            let spent = if start == 0 { 0 } else { cost_before[start] };
            let goal = spent + (cost_before[layers] - spent) / stages_left;
            let possible = ends[..=ends.len() - stages_left].iter().copied().filter(|&end| end > start);
            let end = possible.min_by_key(|&end| cost_before[end].abs_diff(goal));
            let end = end.expect("there are as many ends as stages");
            std::mem::replace(&mut start, end)..end
        };
        (1..=count).rev().map(next_stage).collect()
    }
}

/// Cuts `0..len` into nearly equal parts and returns one. The first is never the longer one, since
/// rank 0 also serves and samples.
pub fn even_part(len: usize, part: usize, parts: usize) -> Range<usize> {
    len * part / parts..len * (part + 1) / parts
}

/// As [`even_part`], but cuts between rotation blocks if each part can have one, so that quantized weights keep their
/// codes.
pub fn aligned_part(len: usize, part: usize, parts: usize) -> Range<usize> {
    let unit = if len.div_ceil(BLOCK) >= parts { BLOCK } else { 1 };
    let units = even_part(len.div_ceil(unit), part, parts);
    units.start * unit..len.min(units.end * unit)
}

/// Returns the heads that one part of a stage holds. If ranks outnumber the KV heads, several hold the same KV head and
/// divide its query heads.
fn share_of_heads(heads: usize, kv_heads: usize, part: usize, parts: usize) -> Share {
    let group = heads / kv_heads;
    if parts <= kv_heads {
        let own = even_part(kv_heads, part, parts);
        return Share::Heads { heads: own.start * group..own.end * group, kv_heads: own };
    }
    let holders = |kv_head| (kv_head, even_part(parts, kv_head, kv_heads));
    let (kv_head, holders) = (0..kv_heads).map(holders).find(|(_, all)| all.contains(&part)).expect("they cover all");
    let own = even_part(group, part - holders.start, holders.len());
    Share::Heads { heads: kv_head * group + own.start..kv_head * group + own.end, kv_heads: kv_head..kv_head + 1 }
}

/// Returns the part that holds each expert. The busiest expert is placed first, each on the least busy part that has
/// room. Parts get equal numbers of experts, and so need equal memory.
fn place(counts: &[u64], parts: usize) -> Vec<usize> {
    let mut room = Vec::from_iter((0..parts).map(|part| even_part(counts.len(), part, parts).len()));
    let mut owners = vec![0; counts.len()];
    let mut loads = vec![0; parts];
    let mut order = Vec::from_iter(0..counts.len());
    order.sort_by_key(|&expert| std::cmp::Reverse(counts[expert]));
    for expert in order {
        let part = (0..parts).filter(|&part| room[part] > 0).min_by_key(|&part| loads[part]).expect("all fit");
        owners[expert] = part;
        room[part] -= 1;
        loads[part] += u128::from(counts[expert]);
    }
    owners
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// SmolLM2-360M.
    fn model() -> ModelSpec {
        let config = json!({
            "model_type": "llama", "hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32,
            "num_attention_heads": 15, "num_key_value_heads": 5, "vocab_size": 49152,
        });
        ModelSpec::from_config(&config).unwrap()
    }

    #[test]
    fn each_head_channel_and_token_is_held_once_for_any_number_of_parts() {
        for tensor in 1..=15 {
            let shards =
                (0..tensor).map(|rank| model().shard(Layout { tensor, ..Layout::SINGLE }, rank, None).unwrap());
            let mut ends = [0; 3];
            for Shard { shares, vocabulary, .. } in shards {
                let [(0, Share::Heads { heads, kv_heads }), (1, Share::Channels(channels)), ..] = &shares[..] else {
                    panic!("{shares:?}")
                };
                assert_eq!(*kv_heads, heads.start / 3..heads.end.div_ceil(3));
                assert!(heads.len().is_multiple_of(kv_heads.len()) && channels.start.is_multiple_of(BLOCK));
                for (end, range) in ends.iter_mut().zip([heads, channels, &vocabulary]) {
                    assert!(range.start == *end && !range.is_empty());
                    *end = range.end;
                }
            }
            assert_eq!(ends, [15, 2560, 49152]);
        }
        let error = model().shard(Layout { tensor: 16, ..Layout::SINGLE }, 0, None).unwrap_err();
        assert!(error.to_string().contains("attention heads is 15"), "{error}");
    }

    #[test]
    fn parts_take_turns_at_a_spare_kv_head() {
        let shard = |rank| model().shard(Layout { tensor: 2, ..Layout::SINGLE }, rank, None).unwrap();
        assert_eq!(shard(0).to_string(), "rank 0: layers 0 to 31, 7.5 heads a layer");
        assert_eq!(shard(1).to_string(), "rank 1: layers 0 to 31, 7.5 heads a layer");
    }

    #[test]
    fn the_stage_with_the_output_layer_gets_fewer_layers() {
        assert_eq!(model().stages(2), [0..15, 15..32]);
        assert_eq!(model().stages(4), [0..6, 6..15, 15..23, 23..32]);
        assert!(model().stages(32).iter().all(|stage| stage.len() == 1));
    }

    #[test]
    fn busy_experts_go_to_different_parts() {
        assert_eq!(place(&[90, 80, 1, 2, 30, 20], 2), [0, 1, 1, 0, 1, 0]);
        assert_eq!(place(&[u64::MAX; 3], 2), [0, 1, 1]);
    }
}
