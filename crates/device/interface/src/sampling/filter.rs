//! Applies min-p, top-k and top-p by selection instead of sorting. Of two equal tokens, the one with the lower id is
//! kept. Only segments whose maximum could pass a filter are read.

use std::cmp::Ordering;

use super::segments::{SEGMENT_LEN, Summarised};
use super::{Recipe, VectorMath};

/// Scans look at this many values at once, which the compiler turns into vector instructions.
const SCAN_CHUNK: usize = 32;
/// Top-p first looks at the tokens whose weights lie within `exp(-NUCLEUS_STEP)` of the largest, and widens that by as
/// much again until it has the nucleus.
const NUCLEUS_STEP: f32 = 3.0;

/// A token's id and its logit or weight.
type Candidate = (u32, f32);

pub(super) fn likeliest_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

pub(super) fn sum(weights: &[f32]) -> f64 {
    weights.iter().copied().map(f64::from).sum()
}

fn mass(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

impl Summarised<'_> {
    /// Collects the logits that reach `floor`, in the order of their ids. After each segment, `trim` may drop some of
    /// them and raise the floor.
    fn collect(&self, mut floor: f32, mut trim: impl FnMut(&mut Vec<Candidate>, &mut f32)) -> Vec<Candidate> {
        let mut kept = Vec::new();
        let mut buffer = [0.0; _];
        for (index, &max) in self.maxima.iter().enumerate() {
            if max < floor {
                continue;
            }
            let chunks = self.logits.segment(index, &mut buffer).chunks(SCAN_CHUNK);
            for (first, chunk) in ((index * SEGMENT_LEN) as u32..).step_by(SCAN_CHUNK).zip(chunks) {
                if chunk.iter().fold(false, |any, &logit| any | (logit >= floor)) {
                    // Adding zero makes zeros of either sign equal in the order of candidates.
                    kept.extend(
                        (first..).zip(chunk.iter().map(|logit| logit + 0.0)).filter(|&(_, logit)| logit >= floor),
                    );
                }
            }
            trim(&mut kept, &mut floor);
        }
        kept
    }

    /// Returns the first id with the largest logit.
    pub fn likeliest(&self) -> u32 {
        self.collect(self.max, |_, floor| *floor = f32::INFINITY)[0].0
    }

    /// Returns the `count` largest logits among those that reach `floor`, in no order.
    pub fn largest(&self, count: usize, mut floor: f32) -> Vec<Candidate> {
        let Some(last) = count.checked_sub(1) else { return Vec::new() };
        if count <= self.maxima.len() {
            // So many segments each have a logit that reaches this.
            floor = floor.max(*self.maxima.clone().select_nth_unstable_by(last, |a, b| b.total_cmp(a)).1);
        }
        let trim = |kept: &mut Vec<Candidate>| {
            let least = kept.select_nth_unstable_by(last, likeliest_first).1.1;
            kept.truncate(count);
            least
        };
        let mut kept = self.collect(floor, |kept, floor| {
            if kept.len() / 2 >= count {
                *floor = trim(kept);
            }
        });
        if kept.len() > count {
            trim(&mut kept);
        }
        kept
    }

    /// Returns how many logits are above `own`.
    pub fn count_above(&self, own: f32) -> u32 {
        let mut buffer = [0.0; _];
        let count =
            |index| self.logits.segment(index, &mut buffer).iter().map(|&logit| u32::from(logit > own)).sum::<u32>();
        (0..self.maxima.len()).filter(|&index| self.maxima[index] > own).map(count).sum()
    }

    /// Returns the tokens that pass the filters with their weights, in the order of their ids, or `None` if no filter
    /// is on.
    pub fn candidates(&self, math: &impl VectorMath, recipe: &Recipe) -> Option<Vec<Candidate>> {
        let scale = recipe.inverse_temperature;
        let floor = |gap: f32| (self.max - gap).max(f32::MIN);
        let weigh = |mut kept: Vec<Candidate>| {
            let logits = Vec::from_iter(kept.iter().map(|&(_, logit)| logit));
            let mut weights = vec![0.0; kept.len()];
            math.exponentiate(&logits, self.max, scale, &mut weights);
            kept.iter_mut().zip(weights).for_each(|(candidate, weight)| candidate.1 = weight);
            kept
        };
        let within = |gap: f32| weigh(self.collect(floor(gap), |_, _| ()));
        let top_p = f64::from(recipe.top_p);
        let (mut kept, total) = if needs_sums(recipe) {
            if top_p >= 1.0 {
                return None;
            }
            let total = sum(&self.masses(math, scale));
            // All weights that are smaller still sum to less than what top-p leaves out.
            let widest = -((1.0 - top_p) * total / self.logits.values.len() as f64).min(1.0).ln() as f32;
            let gaps = (1..).map(|step| step as f32 * NUCLEUS_STEP).take_while(|&gap| gap < widest);
            let narrow = gaps.map(|gap| within(gap / scale)).find(|kept| mass(kept) >= top_p * total);
            (narrow.unwrap_or_else(|| within(widest / scale)), Some(total))
        } else if recipe.top_k > 0 {
            let mut kept = self.largest(recipe.top_k, floor(recipe.max_gap));
            kept.sort_unstable_by_key(|&(id, _)| id);
            (weigh(kept), None)
        } else {
            (within(recipe.max_gap), None)
        };
        if top_p < 1.0 {
            let edge = nucleus_edge(&mut kept.clone(), top_p * total.unwrap_or_else(|| mass(&kept)));
            kept.retain(|candidate| likeliest_first(candidate, &edge).is_le());
        }
        Some(kept)
    }
}

/// Says whether the weights of the whole vocabulary bear on the sample. After top-k or min-p, only the kept ones do.
pub(super) fn needs_sums(recipe: &Recipe) -> bool {
    recipe.inverse_temperature > 0.0 && recipe.top_k == 0 && recipe.max_gap == f32::MAX
}

/// Returns the least likely member of the nucleus: the fewest candidates whose weights together reach `target`.
fn nucleus_edge(mut candidates: &mut [Candidate], mut target: f64) -> Candidate {
    while candidates.len() > 1 {
        let middle = candidates.len() / 2;
        candidates.select_nth_unstable_by(middle, likeliest_first);
        let (likelier, rest) = candidates.split_at_mut(middle);
        let likelier_mass = mass(likelier);
        if likelier_mass >= target {
            candidates = likelier;
        } else {
            candidates = rest;
            target -= likelier_mass;
        }
    }
    candidates[0]
}
