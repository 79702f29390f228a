//! Applies min-p, top-k and top-p by selection instead of sorting. Of two equal tokens, the one with the lower id is
//! kept.

use std::cmp::Ordering;

use flowrig_step::Sampling;

/// Scans look at this many values at once, which the compiler turns into vector instructions.
pub(super) const SCAN_CHUNK: usize = 64;

/// A token's id and its logit or weight.
type Candidate = (u32, f32);

pub(super) fn likeliest_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

fn reaches(chunk: &[f32], floor: f32) -> bool {
    chunk.iter().fold(false, |any, &value| any | (value >= floor))
}

/// Returns the values that reach `floor`, in the order of their ids.
pub(super) fn at_least(values: &[f32], floor: f32) -> impl Iterator<Item = Candidate> {
    let chunks = (0..).step_by(SCAN_CHUNK).zip(values.chunks(SCAN_CHUNK));
    (chunks.filter(move |(_, chunk)| reaches(chunk, floor)))
        .flat_map(|(first, chunk)| (first..).zip(chunk.iter().copied()))
        .filter(move |&(_, value)| value >= floor)
}

/// Returns the `count` largest values among those that reach `floor`, in no order.
pub(super) fn largest(values: &[f32], count: usize, mut floor: f32) -> Vec<Candidate> {
    let mut kept = Vec::new();
    if count == 0 {
        return kept;
    }
    let trim = |kept: &mut Vec<Candidate>| {
        let least = kept.select_nth_unstable_by(count - 1, likeliest_first).1.1;
        kept.truncate(count);
        least
    };
    for (first, chunk) in (0..).step_by(SCAN_CHUNK).zip(values.chunks(SCAN_CHUNK)) {
        if reaches(chunk, floor) {
            kept.extend((first..).zip(chunk.iter().copied()).filter(|&(_, value)| value >= floor));
            if kept.len() / 2 >= count {
                floor = trim(&mut kept);
            }
        }
    }
    if kept.len() > count {
        trim(&mut kept);
    }
    kept
}

fn mass(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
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

/// Returns the tokens that pass the filters in the order of their ids, or `None` if no filter is on. The largest of the
/// `weights` must be one, and `total` their sum.
pub(super) fn candidates(weights: &[f32], total: f32, sampling: &Sampling) -> Option<Vec<Candidate>> {
    let has_top_k = (1..weights.len()).contains(&sampling.top_k);
    let has_top_p = sampling.top_p < 1.0;
    let floor = sampling.min_p.clamp(f32::MIN_POSITIVE, 1.0);
    let (mut kept, total) = if has_top_k {
        let mut kept = largest(weights, sampling.top_k, floor);
        kept.sort_unstable_by_key(|&(id, _)| id);
        (kept, None)
    } else if sampling.min_p > 0.0 {
        (at_least(weights, floor).collect(), None)
    } else if has_top_p {
        // All weights below this sum to less than what top-p leaves out.
        let floor = (1.0 - sampling.top_p) * total / weights.len() as f32;
        (at_least(weights, floor.min(1.0)).collect(), Some(f64::from(total)))
    } else {
        return None;
    };
    if has_top_p {
        let target = f64::from(sampling.top_p) * total.unwrap_or_else(|| mass(&kept));
        let edge = nucleus_edge(&mut kept.clone(), target);
        kept.retain(|candidate| likeliest_first(candidate, &edge).is_le());
    }
    Some(kept)
}
