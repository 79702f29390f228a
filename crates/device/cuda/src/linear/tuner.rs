//! Chooses the tile of each product for each number of rows, by timing the candidates on the model's own weights. The
//! results are kept on disk, so the search runs once for a GPU and a shape of layer.

use std::collections::{BTreeMap, HashMap};
use std::io;

use flowrig_program::LinearId;
use serde::{Deserialize, Serialize};
use tracing::{debug, info};

use super::Linear;
use super::product::{Kind, Multipliers, Output, Rows};
use super::products::sorted_rows;
use super::tiles::Tile;
use crate::gpu::Gpu;
use crate::operand::{Operand, OperandMemory};
use crate::stream::Stream;

/// A timing goes through layers with this many bytes of weights, so that none stays in the L2 cache.
const TIMED_BYTES: usize = 256 << 20;
/// It takes fewer layers if they would make more than this many multiplications and additions.
const TIMED_OPERATIONS: usize = 100_000_000_000;
const MAX_TIMED_LAYERS: usize = 32;
/// So much of the results of two tiles is compared.
const COMPARED_BYTES: usize = 4 << 20;

/// One product of a program.
pub(super) struct Workload {
    pub linear: LinearId,
    pub output: Output,
    pub max_tokens: usize,
    /// In a mixture, each token goes to so many experts.
    pub chosen: Option<usize>,
}

/// Each entry is a number of rows, in rising order, and the tile for up to so many.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Choices(Vec<(usize, Tile)>);

/// Returns the numbers of tokens that are timed. They lie closer than the tiles' sizes, since the best tile for many
/// rows is the one whose last wave leaves the fewest multiprocessors idle.
fn token_counts(max_tokens: usize) -> impl Iterator<Item = usize> {
    let next = |&tokens: &usize| match tokens {
        1 => Some(8),
        2..32 => Some(2 * tokens),
        32..256 => Some(tokens + 32),
        256..1024 => Some(tokens + 64),
        _ => Some(tokens + (tokens / 16).next_multiple_of(128)),
    };
    std::iter::successors(Some(1), next).take_while(move |&tokens| tokens < max_tokens).chain([max_tokens])
}

/// Returns the tiles that are worth timing if the layer's operand has so many rows.
fn candidates(gpu: &Gpu, linear: &Linear, rows: usize) -> Vec<Tile> {
    let mut tiles = Tile::all(gpu, linear.packing.format);
    let largest = tiles.last().map_or(0, |tile| tile.tokens);
    // An expert's token tiles start at multiples of eight, and some experts get more rows than the mean.
    let rows = if linear.experts > 1 { (3 * rows / (2 * linear.experts)).max(8) } else { rows };
    tiles.retain(|tile| tile.suits(rows, largest));
    tiles
}

impl Choices {
    /// Takes a small, a middling and a large tile, without timing any.
    pub fn untuned(gpu: &Gpu, linear: &Linear) -> Self {
        let all = Tile::all(gpu, linear.packing.format);
        let choose = |tokens: usize| {
            let tile = all.iter().find(|tile| tile.tokens >= tokens).or(all.last()).expect("every GPU has tiles");
            (tokens * linear.experts, *tile)
        };
        Self([8, 32, 64].map(choose).into())
    }

    pub fn tile(&self, rows: usize) -> Tile {
        self.0[self.0.partition_point(|&(most, _)| most < rows).min(self.0.len() - 1)].1
    }
}

/// Products that are alike in all that their speed depends on.
struct Class<'a> {
    workload: &'a Workload,
    members: Vec<LinearId>,
}

/// Returns the choices for each workload's layer, whose kernels are then declared.
pub(super) fn tune(
    stream: &mut Stream,
    multipliers: &mut Multipliers,
    linears: &[Linear],
    workloads: &[Workload],
    operand: &OperandMemory,
) -> io::Result<HashMap<LinearId, Choices>> {
    let identity = stream.gpu.identity()?;
    let mut classes = BTreeMap::new();
    for workload in workloads {
        let Workload { linear, output, max_tokens, chosen } = *workload;
        let Linear { inputs, outputs, experts, .. } = linears[linear];
        let kind = Kind::of(&linears[linear], output);
        let tiles = Tile::all(&stream.gpu, kind.format);
        let key = format!("tiles on {identity}: {:?}", (kind, inputs, outputs, experts, max_tokens, chosen, tiles));
        classes.entry(key).or_insert(Class { workload, members: Vec::new() }).members.push(linear);
    }

    let read = |key| serde_json::from_slice::<Choices>(&stream.gpu.cache.read(key)?).ok();
    let classes = Vec::from_iter(classes.iter().map(|(key, class)| (key, class, read(key))));

    // The kernels are all declared first, so that they are compiled side by side.
    for (_, Class { workload, .. }, stored) in &classes {
        let linear = &linears[workload.linear];
        let rows = token_counts(workload.max_tokens).map(|tokens| tokens * workload.chosen.unwrap_or(1));
        let tiles = match stored {
            Some(choices) => Vec::from_iter(rows.map(|rows| choices.tile(rows))),
            None => rows.flat_map(|rows| candidates(&stream.gpu, linear, rows)).collect(),
        };
        tiles.into_iter().for_each(|tile| _ = multipliers.declare(stream, Kind::of(linear, workload.output), tile));
    }
    if classes.iter().any(|(_, _, stored)| stored.is_none()) {
        info!("compiling {} kernels and tuning them for this GPU; later starts reuse the result", stream.kernels.len());
        // A GPU runs faster on zeros. These words are pairs of floats below two, in bf16 as in f16. As FP8
        // codes and as their scales they are finite too, or else comparing the results of two tiles would show nothing.
        operand.fill(noise().map(|word| word & 0xBFBF_BFBF | 0x3800_3800))?;
    }
    stream.kernels.load(0..stream.kernels.len())?;

    let mut all = HashMap::new();
    for (key, class, stored) in classes {
        let choices = match stored {
            Some(choices) => choices,
            None => {
                let choices = class.search(stream, multipliers, linears, operand)?;
                stream.gpu.cache.write(key, &serde_json::to_vec(&choices)?);
                choices
            }
        };
        all.extend(class.members.iter().map(|&member| (member, choices.clone())));
    }
    Ok(all)
}

impl Class<'_> {
    fn search(
        &self,
        stream: &mut Stream,
        multipliers: &mut Multipliers,
        linears: &[Linear],
        operand: &OperandMemory,
    ) -> io::Result<Choices> {
        let Workload { linear, output, max_tokens, chosen } = *self.workload;
        let linear = &linears[linear];
        // The check against the CPU runs without tuning. Every tile that wins here must give the bits of one that it
        // takes.
        let checked_tile = Choices::untuned(&stream.gpu, linear).tile(1);
        let mut choices = Vec::new();
        for tokens in token_counts(max_tokens) {
            let count = tokens * chosen.unwrap_or(1);
            let operand = operand.unscaled(chosen.map_or(count, |chosen| sorted_rows(tokens, chosen, linear.experts)));
            let output = match output {
                Output::Encoded(encoded) => Output::Encoded(Operand { capacity: operand.capacity, ..encoded }),
                floats => floats,
            };
            let bytes = linear.experts.min(count) * linear.packing.bytes();
            let operations = 2 * count * linear.inputs * linear.outputs * linear.activation.rows_per_output();
            let layers = TIMED_BYTES.div_ceil(bytes).min(TIMED_OPERATIONS / operations).clamp(2, MAX_TIMED_LAYERS);

            let mut launch = |stream: &mut Stream, tile, layers| {
                let token_tiles = chosen.map(|_| stream.table(&random_token_tiles(count, linear.experts, tile)));
                for &member in self.members.iter().cycle().take(layers) {
                    multipliers.run(stream, &linears[member], tile, Rows { operand, count, token_tiles }, output);
                }
            };
            let mut times = Vec::new();
            for tile in candidates(&stream.gpu, linear, count) {
                times.push((stream.time(|stream| launch(stream, tile, layers))? / layers as f64, tile));
                stream.end_step()?;
            }
            times.sort_by(|a, b| a.0.total_cmp(&b.0));
            let listed =
                Vec::from_iter(times.iter().map(|(seconds, tile)| format!("{:.1} us with {tile}", 1e6 * seconds)));
            debug!("{} to {}, {tokens} tokens: {}", linear.inputs, linear.outputs, listed.join(", "));
            let (_, best) = times[0];
            if choices.iter().all(|&(_, earlier)| earlier != best) {
                let mut results = |tile| first_results(stream, linear, output, count, |stream| launch(stream, tile, 1));
                if results(best)? != results(checked_tile)? {
                    return Err(io::Error::other(format!(
                        "a product has other bits with {best} than with {checked_tile}"
                    )));
                }
            }
            choices.push((count, best));
        }
        Ok(Choices(choices))
    }
}

/// Clears the start of a product's output for `count` rows, and returns it after `launch`.
fn first_results(
    stream: &mut Stream,
    linear: &Linear,
    output: Output,
    count: usize,
    launch: impl FnOnce(&mut Stream),
) -> io::Result<Vec<u8>> {
    let (address, row_bytes) = match output {
        Output::Floats { first_row, stride, .. } => (first_row, stride * size_of::<f32>()),
        Output::Encoded(operand) => (operand.bytes, linear.outputs * size_of::<u16>()),
    };
    let bytes = COMPARED_BYTES.min(count * row_bytes);
    stream.write(address, &vec![0u8; bytes]);
    launch(stream);
    stream.read(address, bytes)
}

/// Returns the list of token tiles that routing would make if `count` rows chose their experts at random.
fn random_token_tiles(count: usize, experts: usize, tile: Tile) -> Vec<[u32; 4]> {
    let mut counts = vec![0; experts];
    for number in noise().take(count) {
        counts[number as usize % experts] += 1;
    }
    let mut list = vec![[0; 4]];
    let mut first_row = 0;
    for (expert, rows) in counts.into_iter().enumerate() {
        let entry =
            |start: usize| [expert, first_row + start, tile.tokens.min(rows - start), 0].map(|word| word as u32);
        list.extend((0..rows).step_by(tile.tokens).map(entry));
        first_row += rows.next_multiple_of(8);
    }
    list[0][0] = list.len() as u32 - 1;
    list
}

/// Returns a fixed sequence of numbers that look random, from a linear congruential generator.
fn noise() -> impl Iterator<Item = u32> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), next).map(|state| (state >> 32) as u32)
}
