//! Routing for a mixture of experts: picks each row's top experts, and then lists the rows of each expert.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::product::TileRow;
use crate::gate::times_sigmoid;
use crate::isa::with_simd;
use crate::memory::with_scratch;
use crate::simd::{Simd, vectorized};
use crate::{Isa, Kernels, Matrix};

/// A row takes well under a microsecond, so a job of fewer rows would cost more than it saves.
const MIN_TASK_ROWS: usize = 4;
const TASKS_PER_THREAD: usize = 4;

/// How a row's experts are chosen from the router's scores: the `count` highest win.
#[derive(Clone, Copy, Debug)]
pub struct Choice<'a> {
    /// The number of experts to choose from.
    pub experts: usize,
    pub count: usize,
    /// Whether the routing weights of the chosen experts are divided by their sum.
    pub normalises: bool,
    /// The weights are then multiplied by this, and by their expert's own scale.
    pub scale: f32,
    pub expert_scales: Option<&'a [f32]>,
    /// Without this, the weights are a softmax of the scores.
    pub sigmoid: Option<SigmoidChoice<'a>>,
}

/// The weights are the sigmoids of the scores, and experts are ranked by those plus a `bias`.
#[derive(Clone, Copy, Debug)]
pub struct SigmoidChoice<'a> {
    pub bias: Option<&'a [f32]>,
    /// The experts form this many equal runs. Only the `chosen_groups` whose two best experts have the highest sum take
    /// part.
    pub groups: usize,
    pub chosen_groups: usize,
    /// This is added to the sum that normalises the weights.
    pub epsilon: f32,
}

/// An expert that a row has chosen, with its routing weight.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Pick {
    pub expert: u32,
    pub weight: f32,
}

/// Fills `picks` with the highest keys and their indices, best first. Among equal keys the first wins.
fn find_best(keys: impl Iterator<Item = f32>, picks: &mut [Pick]) {
    for (expert, key) in keys.enumerate() {
        let mut place = expert.min(picks.len());
        while place > 0 && key > picks[place - 1].weight {
            if place < picks.len() {
                picks[place] = picks[place - 1];
            }
            place -= 1;
        }
        if place < picks.len() {
            picks[place] = Pick { expert: expert as u32, weight: key };
        }
    }
}

impl SigmoidChoice<'_> {
    /// Fills `picks` with the best experts and their sigmoids. `scratch` has two values for each expert.
    fn pick(self, isa: Isa, scores: &[f32], scratch: &mut [f32], picks: &mut [Pick]) {
        let (sigmoids, keys) = scratch.split_at_mut(scores.len());
        sigmoids.fill(1.0);
        with_simd!(isa, |simd| vectorized!(simd, times_sigmoid(simd, sigmoids, scores)));
        keys.copy_from_slice(sigmoids);
        keys.iter_mut().zip(self.bias.unwrap_or_default()).for_each(|(key, bias)| *key += bias);
        if self.chosen_groups < self.groups {
            let size = scores.len() / self.groups;
            let sum_of_two = |group: &[f32]| {
                let mut two = [Pick::default(); 2];
                find_best(group.iter().copied(), &mut two);
                two[0].weight + two[1].weight
            };
            let mut ranked = vec![Pick::default(); self.groups];
            find_best(keys.chunks(size).map(sum_of_two), &mut ranked);
            for group in &ranked[self.chosen_groups..] {
                keys[group.expert as usize * size..][..size].fill(f32::NEG_INFINITY);
            }
        }
        find_best(keys.iter().copied(), picks);
        picks.iter_mut().for_each(|pick| pick.weight = sigmoids[pick.expert as usize]);
    }
}

impl Choice<'_> {
    /// Describes the plainest choice: a softmax over the chosen experts.
    pub const fn softmax(experts: usize, count: usize) -> Self {
        Self { experts, count, normalises: true, scale: 1.0, expert_scales: None, sigmoid: None }
    }

    /// Fills `picks`, best first. Among equal scores the first wins, and a NaN score makes every weight NaN.
    fn pick(self, isa: Isa, scores: &[f32], scratch: &mut [f32], picks: &mut [Pick]) {
        let sum = |picks: &[Pick]| picks.iter().map(|pick| pick.weight).sum::<f32>();
        let total = if let Some(sigmoid) = self.sigmoid {
            sigmoid.pick(isa, scores, scratch, picks);
            if self.normalises { sum(picks) + sigmoid.epsilon } else { 1.0 }
        } else {
            find_best(scores.iter().copied(), picks);
            let top = picks[0].weight;
            picks.iter_mut().for_each(|pick| pick.weight = (pick.weight - top).exp());
            if self.normalises { sum(picks) } else { scores.iter().map(|score| (score - top).exp()).sum() }
        };
        let scale = if scores.iter().any(|score| score.is_nan()) { f32::NAN } else { self.scale };
        for pick in picks {
            let own_scale = self.expert_scales.map_or(1.0, |scales| scales[pick.expert as usize]);
            pick.weight = pick.weight / total * scale * own_scale;
        }
    }
}

/// The index lists of one step. Each pair of a row and one of its experts has a *slot*, which is its index in these
/// lists. Slots are ordered by expert and then by row.
pub struct Routes {
    pub(super) rows: Range<usize>,
    /// The rows that the slots take in the inner matrix, which lies between the experts' up and down projections.
    pub(super) inner_rows: Range<usize>,
    /// The range of slots of each held expert.
    pub(super) slots: Vec<Range<usize>>,
    /// For each slot, `gathers` maps its input row to its inner row, and `scatters` maps back with the routing weight.
    pub(super) gathers: Vec<TileRow>,
    pub(super) scatters: Vec<TileRow>,
}

impl Kernels {
    /// Returns `choice.count` picks for each of `rows` in turn. A row of `scores` starts with one for each expert.
    pub fn pick(&mut self, scores: &Matrix, rows: Range<usize>, choice: Choice) -> Vec<Pick> {
        assert!((1..=choice.experts).contains(&choice.count));
        let mut picks = vec![Pick::default(); rows.len() * choice.count];
        let task_rows = (rows.len() / (TASKS_PER_THREAD * self.threads())).max(MIN_TASK_ROWS);
        let mut tasks: Vec<_> = picks.chunks_mut(task_rows * choice.count).collect();
        let isa = self.isa;
        self.pool.for_each(&mut tasks, |task, picks| {
            with_scratch(2 * choice.experts, |scratch| {
                for (row, picks) in (rows.start + task * task_rows..).zip(picks.chunks_exact_mut(choice.count)) {
                    choice.pick(isa, &scores.row(row)[..choice.experts], scratch, picks);
                }
            });
        });
        picks
    }
}

impl Routes {
    /// Groups the `picks` of `rows` by expert. Only the experts in `held`, which must rise, are listed, since other
    /// ranks run the rest.
    pub fn new(rows: Range<usize>, picks: &[Pick], held: &[usize]) -> Self {
        let chosen = picks.len() / rows.len().max(1);
        // Unless ranks share the experts out, each is at its own place.
        let place = |expert: usize| {
            if held.get(expert) == Some(&expert) { Some(expert) } else { held.binary_search(&expert).ok() }
        };
        let listed = || (0..picks.len()).filter_map(|index| Some((index, place(picks[index].expert as usize)?)));
        let (mut slots, mut len) = (vec![0..0; held.len()], 0);
        listed().for_each(|(_, place)| slots[place].end += 1);
        for slots in &mut slots {
            (*slots, len) = (len..len, len + slots.end);
        }
        let first_inner = rows.start * chosen;
        let (mut gathers, mut scatters) = (vec![TileRow::default(); len], vec![TileRow::default(); len]);
        for (index, place) in listed() {
            let (row, slot) = (rows.start + index / chosen, &mut slots[place].end);
            gathers[*slot] = TileRow::new(row, first_inner + *slot, 1.0);
            scatters[*slot] = TileRow::new(first_inner + *slot, row, picks[index].weight);
            *slot += 1;
        }
        Self { rows, inner_rows: first_inner..first_inner + len, slots, gathers, scatters }
    }

    /// Returns the number of rows that are routed to each held expert.
    pub fn row_counts(&self) -> impl Iterator<Item = usize> {
        self.slots.iter().map(Range::len)
    }
}
