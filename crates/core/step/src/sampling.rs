//! How a token is sampled, and what is reported about it.

use std::sync::Arc;

use crate::Mask;

/// How a token is sampled. The default is the model's own distribution.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// A temperature of zero takes the likeliest token.
    pub temperature: f32,
    /// Only this many of the likeliest tokens are kept. Zero keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Each entry is a token and a number that is added to its logit.
    pub logit_bias: Arc<[(u32, f32)]>,
    pub allowed: Option<Mask>,
    pub seed: u64,
    /// The index among one prompt's choices, which gives each its own random numbers from the same seed.
    pub choice: u32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Arc::default(),
            allowed: None,
            seed: 0,
            choice: 0,
        }
    }
}

impl Sampling {
    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: u32,
    pub logprobs: Option<Logprobs>,
}

/// The model's own log-probabilities, before any penalty or temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// The log-probability of the token itself.
    pub own: f32,
    /// The token's rank is one more than the number of likelier tokens.
    pub rank: u32,
    /// The likeliest tokens, likeliest first, and then the query's `logprob_ids` in their own order.
    pub top: Vec<(u32, f32)>,
}
