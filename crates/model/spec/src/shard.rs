//! Which part of a model each rank of a group holds.

use std::fmt;
use std::ops::Range;

use flowrig_quant::groups::BLOCK;

use crate::{AttentionSpec, LayerSpec, ModelSpec};

/// Prompts want logits for hardly any row, and replies for all.
const ROWS_PER_LOGIT_ROW: usize = 2;

/// Rank `stage * tensor + part` holds that part of that stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub tensor: usize,
    pub pipeline: usize,
    /// Whether a stage's ranks hold some experts whole, and not a part of each.
    pub spreads_experts: bool,
}

impl Layout {
    pub const ALONE: Self = Self { tensor: 1, pipeline: 1, spreads_experts: false };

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

/// For each layer and each of its experts, how many rows have gone there.
pub type ExpertCounts = Vec<Vec<u64>>;

#[derive(Clone, Debug)]
pub struct Shard {
    pub layout: Layout,
    pub stage: usize,
    pub part: usize,
    /// Of its own layers, with its own numbers of heads and channels.
    pub spec: ModelSpec,
    pub layers: Range<usize>,
    /// Of all the model's layers.
    pub windows: Vec<Option<usize>>,
    /// The first stage has both the embeddings and the output layer, so a tied table is held once.
    pub vocabulary: Range<usize>,
    /// One for each of its layers.
    pub cuts: Vec<LayerCut>,
}

impl Shard {
    pub fn rank(&self) -> usize {
        self.stage * self.layout.tensor + self.part
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Range { start, end }, heads) = (&self.layers, self.cuts.iter().map(|cut| cut.heads.len()).sum::<usize>());
        let mean_heads = (10.0 * heads as f64 / self.cuts.len() as f64).round() / 10.0;
        write!(f, "rank {}: layers {start} to {}, {mean_heads} heads a layer", self.rank(), end - 1)?;
        match self.cuts.iter().find_map(|cut| cut.owners.as_ref()) {
            Some(owners) => {
                write!(f, ", {} of {} experts", owners.iter().filter(|&&part| part == self.part).count(), owners.len())
            }
            None => Ok(()),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct LayerCut {
    pub heads: Range<usize>,
    pub kv_heads: Range<usize>,
    pub channels: Range<usize>,
    /// The part that holds each expert, if they are spread.
    pub owners: Option<Vec<usize>>,
}

impl LayerCut {
    pub fn holds(&self, part: usize, expert: usize) -> bool {
        self.owners.as_ref().is_none_or(|owners| owners[expert] == part)
    }
}

impl ModelSpec {
    /// Without `counts`, each rank gets a run of experts.
    pub fn shard(&self, layout: Layout, rank: usize, counts: Option<&ExpertCounts>) -> Result<Shard, TooManyRanks> {
        self.check(layout)?;
        let (stage, part, parts) = (rank / layout.tensor, rank % layout.tensor, layout.tensor);
        let (layers, mut spec) = (self.stages(layout.pipeline).swap_remove(stage), self.clone());
        spec.layers = self.layers[layers.clone()].to_vec();
        let cut = |(index, LayerSpec { attention, feed_forward, .. }): (usize, &mut LayerSpec)| {
            // Parts take turns at the spare heads, which evens out their KV. In two lanes it evens out their time too.
            let (heads, kv_heads) = cut_heads(attention, (part + index) % parts, parts);
            let owners = feed_forward.routing.filter(|_| layout.spreads_experts).map(|routing| match counts {
                Some(counts) => place(&counts[index], parts),
                None => {
                    (0..parts).flat_map(|part| even_part(routing.experts, part, parts).map(move |_| part)).collect()
                }
            });
            let channels = if owners.is_some() { 0..feed_forward.size } else { blocks(feed_forward.size, part, parts) };
            (attention.heads, attention.kv_heads, feed_forward.size) = (heads.len(), kv_heads.len(), channels.len());
            LayerCut { heads, kv_heads, channels, owners }
        };
        let cuts = layers.clone().zip(&mut spec.layers).map(cut).collect();
        let vocabulary = if stage == 0 { blocks(self.vocab_size, part, parts) } else { 0..0 };
        Ok(Shard { layout, stage, part, spec, layers, windows: self.windows(), vocabulary, cuts })
    }

    pub fn windows(&self) -> Vec<Option<usize>> {
        self.layers.iter().map(|layer| layer.attention.window).collect()
    }

    /// Zeros.
    pub fn expert_counts(&self) -> ExpertCounts {
        let experts = |layer: &LayerSpec| layer.feed_forward.routing.map_or(0, |routing| routing.experts);
        self.layers.iter().map(|layer| vec![0; experts(layer)]).collect()
    }

    fn check(&self, Layout { tensor, pipeline, spreads_experts }: Layout) -> Result<(), TooManyRanks> {
        let require = |flag, asked, limit, things| match asked <= limit {
            true => Ok(()),
            false => Err(TooManyRanks { flag, asked, limit, things }),
        };
        let require_parts = |limit, things| require("--tensor-parallel-size", tensor, limit, things);
        require("--pipeline-parallel-size", pipeline, self.layers.len(), "layers")?;
        for LayerSpec { attention, feed_forward, .. } in &self.layers {
            require_parts(attention.heads, "attention heads")?;
            match feed_forward.routing.filter(|_| spreads_experts) {
                Some(routing) => require_parts(routing.experts, "experts")?,
                None => require_parts(feed_forward.size, "channels in a feed-forward layer")?,
            }
        }
        require_parts(self.vocab_size, "tokens")
    }

    /// Of about equal cost, and none empty.
    fn stages(&self, count: usize) -> Vec<Range<usize>> {
        let mut before = vec![self.vocab_size / ROWS_PER_LOGIT_ROW];
        for LayerSpec { attention, feed_forward, .. } in &self.layers {
            let chosen = feed_forward.routing.map_or(1, |routing| routing.chosen);
            let cost = 2 * (attention.query_size() + attention.kv_size()) + 3 * feed_forward.size * chosen;
            before.push(before[before.len() - 1] + cost);
        }
        let (layers, mut start) = (self.layers.len(), 0);
        let stage = |left: usize| {
            let spent = if start == 0 { 0 } else { before[start] };
            let goal = spent + (before[layers] - spent) / left;
            let end = (start + 1..=layers + 1 - left).min_by_key(|&end| before[end].abs_diff(goal));
            let end = end.expect("there are as many layers as stages");
            std::mem::replace(&mut start, end)..end
        };
        (1..=count).rev().map(stage).collect()
    }
}

/// The first part is never the longer one, since rank 0 also serves and samples.
pub fn even_part(len: usize, part: usize, parts: usize) -> Range<usize> {
    len * part / parts..len * (part + 1) / parts
}

/// Whole rotation blocks, if each part can have one.
pub fn blocks(len: usize, part: usize, parts: usize) -> Range<usize> {
    let unit = if len.div_ceil(BLOCK) >= parts { BLOCK } else { 1 };
    let units = even_part(len.div_ceil(unit), part, parts);
    units.start * unit..len.min(units.end * unit)
}

/// Query heads and KV heads. Ranks that outnumber the KV heads repeat them, and share out their queries.
fn cut_heads(
    &AttentionSpec { heads, kv_heads, .. }: &AttentionSpec,
    part: usize,
    parts: usize,
) -> (Range<usize>, Range<usize>) {
    let group = heads / kv_heads;
    if parts <= kv_heads {
        let own = even_part(kv_heads, part, parts);
        return (own.start * group..own.end * group, own);
    }
    let holders = |kv_head| (kv_head, even_part(parts, kv_head, kv_heads));
    let (kv_head, holders) = (0..kv_heads).map(holders).find(|(_, all)| all.contains(&part)).expect("they cover all");
    let own = even_part(group, part - holders.start, holders.len());
    (kv_head * group + own.start..kv_head * group + own.end, kv_head..kv_head + 1)
}

/// The busiest expert first, each to the least busy part that has room. Parts get equal numbers, so equal memory.
fn place(counts: &[u64], parts: usize) -> Vec<usize> {
    let mut room = Vec::from_iter((0..parts).map(|part| even_part(counts.len(), part, parts).len()));
    let (mut owners, mut loads, mut order) = (vec![0; counts.len()], vec![0; parts], Vec::from_iter(0..counts.len()));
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
            let shards = (0..tensor).map(|rank| model().shard(Layout { tensor, ..Layout::ALONE }, rank, None).unwrap());
            let mut ends = [0; 3];
            for Shard { cuts, vocabulary, .. } in shards {
                let LayerCut { heads, kv_heads, channels, .. } = &cuts[0];
                assert_eq!(*kv_heads, heads.start / 3..heads.end.div_ceil(3));
                assert!(heads.len().is_multiple_of(kv_heads.len()) && channels.start.is_multiple_of(BLOCK));
                for (end, range) in ends.iter_mut().zip([heads, channels, &vocabulary]) {
                    assert!(range.start == *end && !range.is_empty());
                    *end = range.end;
                }
            }
            assert_eq!(ends, [15, 2560, 49152]);
        }
        let error = model().shard(Layout { tensor: 16, ..Layout::ALONE }, 0, None).unwrap_err();
        assert!(error.to_string().contains("attention heads is 15"), "{error}");
    }

    #[test]
    fn parts_take_turns_at_a_spare_kv_head() {
        let shard = |rank| model().shard(Layout { tensor: 2, ..Layout::ALONE }, rank, None).unwrap();
        assert_eq!([0, 1].map(|rank| shard(rank).spec.kv_size()), [model().kv_size() / 2; 2]);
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
