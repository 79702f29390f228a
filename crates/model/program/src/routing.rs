//! The plain definition of routing, which devices implement in their own ways.

use flowrig_spec::{Routing, SigmoidScores};

use crate::parameter::Mixture;

/// Returns the indices of the `count` highest keys, best first. Of equal keys, the first wins.
fn best(keys: &[f32], count: usize) -> Vec<usize> {
    let mut ranked = Vec::from_iter(0..keys.len());
    // Adding zero makes the two signs of zero equal.
    ranked.sort_by(|&a, &b| (keys[b] + 0.0).total_cmp(&(keys[a] + 0.0)));
    ranked.truncate(count);
    ranked
}

/// Puts the experts outside the best groups below all others.
fn limit_to_groups(keys: &mut [f32], SigmoidScores { groups, chosen_groups, .. }: SigmoidScores) {
    let size = keys.len() / groups;
    let sum_of_two = |group: &[f32]| best(group, 2).into_iter().map(|expert| group[expert]).sum();
    let chosen = best(&Vec::from_iter(keys.chunks(size).map(sum_of_two)), chosen_groups);
    for (_, group) in keys.chunks_mut(size).enumerate().filter(|(index, _)| !chosen.contains(index)) {
        group.fill(f32::NEG_INFINITY);
    }
}

impl Mixture {
    /// Returns the experts that a token with these `scores` chooses, best first, with their weights. A score that is
    /// NaN makes all weights NaN. `vectors` are the values of the program's vectors.
    pub fn choose(&self, scores: &[f32], vectors: &[Vec<f32>]) -> Vec<(usize, f32)> {
        let Routing { experts, chosen, normalises, scale, sigmoid, .. } = self.routing;
        let scores = &scores[..experts];
        let (weights, chosen, total) = match sigmoid {
            None => {
                let chosen = best(scores, chosen);
                let weights = Vec::from_iter(scores.iter().map(|score| (score - scores[chosen[0]]).exp()));
                let total: f32 = match normalises {
                    true => chosen.iter().map(|&expert| weights[expert]).sum(),
                    false => weights.iter().sum(),
                };
                (weights, chosen, total)
            }
            Some(sigmoid) => {
                let weights = Vec::from_iter(scores.iter().map(|score| (1.0 + (-score).exp()).recip()));
                let bias = |expert: usize| self.choice_bias.map_or(0.0, |bias| vectors[bias][expert]);
                let mut keys = Vec::from_iter((0..experts).map(|expert| weights[expert] + bias(expert)));
                limit_to_groups(&mut keys, sigmoid);
                let chosen = best(&keys, chosen);
                let sum: f32 = chosen.iter().map(|&expert| weights[expert]).sum();
                (weights, chosen, if normalises { sum + sigmoid.epsilon } else { 1.0 })
            }
        };
        let scale = if scores.iter().any(|score| score.is_nan()) { f32::NAN } else { scale };
        let own_scale = |expert: usize| self.expert_scales.map_or(1.0, |scales| vectors[scales][expert]);
        chosen.into_iter().map(|expert| (expert, weights[expert] / total * scale * own_scale(expert))).collect()
    }
}
