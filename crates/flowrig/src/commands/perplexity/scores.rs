//! Sums up how well a model predicts, and how far it is from a reference.

use std::fmt;

use flowrig_cpu::Isa;
use serde_json::{Value, json};

/// The distribution of the next token.
pub struct Prediction<'a> {
    logits: &'a [f32],
    max: f32,
    /// These are the probabilities before they are divided by their total.
    weights: Vec<f32>,
    total_weight: f64,
}

impl<'a> Prediction<'a> {
    /// Computes the softmax of `logits`, or returns `None` if they are not finite.
    pub fn new(isa: Isa, logits: &'a [f32]) -> Option<Self> {
        let max = Some(isa.max(logits)).filter(|max| max.is_finite())?;
        let mut weights = vec![0.0; logits.len()];
        isa.exponentiate(logits, max, 1.0, &mut weights);
        // A sum in `f32` would be off by more than the divergence of a good format.
        let total_weight = weights.iter().copied().map(f64::from).sum();
        Some(Self { logits, max, weights, total_weight })
    }

    /// Returns the negative log-probability of `token`.
    fn loss(&self, token: u32) -> f64 {
        self.total_weight.ln() - f64::from(self.logits[token as usize] - self.max)
    }

    fn top_token(&self) -> Option<usize> {
        self.logits.iter().position(|&logit| logit == self.max)
    }

    /// Returns the KL divergence over the ids that both have, since output layers are padded to different sizes.
    fn divergence_from(&self, reference: &Self) -> f64 {
        let log_ratio = (self.total_weight / reference.total_weight).ln();
        let mut sum = 0.0;
        for ((&weight, &expected), &actual) in reference.weights.iter().zip(reference.logits).zip(self.logits) {
            if weight > 0.0 {
                sum += f64::from(weight) * (f64::from((expected - reference.max) - (actual - self.max)) + log_ratio);
            }
        }
        sum / reference.total_weight
    }
}

/// Sums over the scored tokens, in nats.
#[derive(Default)]
pub struct Scores {
    tokens: usize,
    loss: f64,
    comparison: Option<Comparison>,
}

#[derive(Default)]
struct Comparison {
    reference_loss: f64,
    divergence: f64,
    agreements: usize,
}

impl Scores {
    pub fn add(&mut self, token: u32, prediction: &Prediction, reference: Option<&Prediction>) {
        self.tokens += 1;
        self.loss += prediction.loss(token);
        if let Some(reference) = reference {
            let comparison = self.comparison.get_or_insert_default();
            comparison.reference_loss += reference.loss(token);
            comparison.divergence += prediction.divergence_from(reference);
            comparison.agreements += usize::from(prediction.top_token() == reference.top_token());
        }
    }

    pub fn perplexity(&self) -> f64 {
        (self.loss / self.tokens as f64).exp()
    }

    /// Returns the reference's perplexity, the mean divergence, and the share of top tokens that agree.
    fn means(&self) -> Option<[f64; 3]> {
        let sums = self.comparison.as_ref()?;
        let tokens = self.tokens as f64;
        Some([(sums.reference_loss / tokens).exp(), sums.divergence / tokens, sums.agreements as f64 / tokens])
    }

    pub fn to_json(&self) -> Value {
        let mut object = json!({"scored_tokens": self.tokens, "perplexity": self.perplexity()});
        let names = ["reference_perplexity", "kl_divergence", "top_token_agreement"];
        names.into_iter().zip(self.means().into_iter().flatten()).for_each(|(name, mean)| object[name] = mean.into());
        object
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "scored tokens:        {}\nperplexity:           {:.4}", self.tokens, self.perplexity())?;
        let Some([perplexity, divergence, agreement]) = self.means() else { return Ok(()) };
        write!(f, "\nreference perplexity: {perplexity:.4}\nmean KL divergence:   {divergence:.6}")?;
        write!(f, "\ntop-token agreement:  {:.2}%", 100.0 * agreement)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_figures_follow_their_definitions() {
        let isa = Isa::vectors()[0];
        let logits = |probabilities: [f32; 4], shift: f32| probabilities.map(|probability| probability.ln() + shift);
        let model = logits([0.25, 0.5, 0.125, 0.125], 3.0);
        let reference = logits([0.5, 0.25, 0.25, 0.0], -7.0);
        let [model, reference] = [&model, &reference].map(|logits| Prediction::new(isa, logits).unwrap());
        let mut scores = Scores::default();
        scores.add(2, &model, Some(&reference));
        scores.add(1, &model, Some(&model));
        let expected = [
            ("perplexity", 4.0),
            ("reference_perplexity", 8f64.sqrt()),
            ("kl_divergence", 0.25 * 2f64.ln()),
            ("top_token_agreement", 0.5),
        ];
        for (name, value) in expected {
            assert!((scores.to_json()[name].as_f64().unwrap() - value).abs() < 1e-5, "{name} in {scores}");
        }
        assert!(Prediction::new(isa, &[0.0, f32::NAN]).is_none());
    }
}
