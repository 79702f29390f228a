//! Judges the groups that a device's indexer has chosen.
//!
//! Rounding may swap two groups whose scores nearly tie, so a selection need not equal the interpreter's. It must be
//! one that the interpreter's scores would give if each were off by no more than rounding explains.

use std::collections::HashMap;
use std::sync::mpsc::Receiver;

/// The interpreter's score of one group for one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Score {
    pub value: f32,
    /// This is the size that the score of so long a key and such long queries typically has. Errors are relative to it.
    pub size: f32,
}

/// Gives the scores of all candidates, for each row that the interpreter has indexed.
pub(crate) type Scores = Receiver<Vec<Score>>;

/// Returns the groups in a row of a selection, unless the row has another form than attention relies on.
pub(crate) fn chosen_groups(row: &[f32], candidates: usize) -> Result<Vec<usize>, String> {
    let (chosen, rest) = row.split_at(candidates.min(row.len()));
    let is_group = |&value: &f32| value >= 0.0 && value.fract() == 0.0 && (value as usize) < candidates;
    if !chosen.iter().all(is_group) || !chosen.is_sorted_by(|a, b| a < b) || rest.iter().any(|&value| value != -1.0) {
        return Err(format!("{:?} is no rising list of the {candidates} candidates", &row[..row.len().min(64)]));
    }
    Ok(chosen.iter().map(|&group| group as usize).collect())
}

/// Judges one row of a selection. Each score may be off by `tolerance` times its size.
pub(crate) fn judge(row: &[f32], scores: &[Score], tolerance: f32) -> Result<(), String> {
    let chosen = chosen_groups(row, scores.len())?;
    let left_out = (0..scores.len()).filter(|group| chosen.binary_search(group).is_err());
    let at_most = |group: usize| scores[group].value + tolerance * scores[group].size;
    let at_least = |group: usize| scores[group].value - tolerance * scores[group].size;
    let Some(weakest) = chosen.iter().copied().min_by(|&a, &b| at_most(a).total_cmp(&at_most(b))) else {
        return Ok(());
    };
    // Equal keys tie on every device, and so do all keys if the queries are zero. Other scores of zero may not.
    let key = |group: usize| {
        let Score { value, size } = scores[group];
        (value != 0.0 || size == 0.0).then_some([value + 0.0, size].map(f32::to_bits))
    };
    let last_with_key: HashMap<_, _> = chosen.iter().filter_map(|&group| Some((key(group)?, group))).collect();
    for group in left_out {
        let later_twin = key(group).and_then(|key| last_with_key.get(&key).copied()).filter(|&twin| twin > group);
        if let Some(winner) = later_twin.or((at_least(group) > at_most(weakest)).then_some(weakest)) {
            let [won, lost] = [winner, group].map(|group| scores[group].value);
            return Err(format!("group {winner} is chosen with a score of {won}, and not group {group} with {lost}"));
        }
    }
    Ok(())
}

#[test]
fn only_a_near_tie_may_go_either_way() {
    let scores = [0.5, 2.0, 0.501, 0.5, -1.0].map(|value| Score { value, size: 1.0 });
    let passes = |row: &[f32]| judge(row, &scores, 1e-3).is_ok();
    assert!(passes(&[1.0, 2.0]) && passes(&[0.0, 1.0]) && passes(&[0.0, 1.0, 2.0, 3.0, 4.0, -1.0]));
    for wrong in [[1.0, 3.0], [0.0, 2.0], [1.0, 4.0], [2.0, 1.0], [1.0, 1.0], [1.0, -1.0], [1.0, 5.0], [1.0, f32::NAN]]
    {
        assert!(!passes(&wrong), "{wrong:?}");
    }
}
