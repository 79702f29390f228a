//! vLLM's `repetition_detection`, which ends a reply that has begun to repeat a pattern of tokens.

use std::collections::VecDeque;

use flowrig_protocol::{ApiError, Fields};
use serde::Deserialize;

const FIELD: &str = "repetition_detection";
/// The largest `max_pattern_size`. It bounds the time for each token, which is one comparison for each pattern size.
const MAX_PATTERN_SIZE: usize = 1024;

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub(crate) struct Repetition {
    min_pattern_size: usize,
    max_pattern_size: usize,
    min_count: usize,
}

impl Repetition {
    /// Returns `None` if the request leaves the detection off.
    pub fn read(fields: &Fields) -> Result<Option<Self>, ApiError> {
        let Some(rule) = fields.get::<Self>(FIELD)? else { return Ok(None) };
        if !(rule.min_pattern_size..=MAX_PATTERN_SIZE).contains(&rule.max_pattern_size) {
            let problem = format!("needs a `max_pattern_size` from its `min_pattern_size` to {MAX_PATTERN_SIZE}");
            return Err(ApiError::bad_field(FIELD, problem));
        }
        if rule.max_pattern_size > 0 && rule.min_count < 2 {
            return Err(ApiError::bad_field(FIELD, "needs a `min_count` of at least 2"));
        }
        Ok((rule.max_pattern_size > 0).then_some(rule))
    }
}

/// Watches one choice's tokens.
pub(crate) struct Detector {
    rule: Repetition,
    /// These are the last `max_pattern_size` tokens, latest first.
    recent: VecDeque<u32>,
    /// For each pattern size from one, this counts the tokens in a row that have equalled the token that far before
    /// them.
    matches: Vec<usize>,
    /// This many more tokens are needed to reach `min_tokens`.
    tokens_owed: usize,
}

impl Detector {
    pub fn new(rule: Repetition, min_tokens: usize) -> Self {
        Self { rule, recent: VecDeque::new(), matches: Vec::new(), tokens_owed: min_tokens }
    }

    /// Returns whether the output now ends with `min_count` copies of a pattern, and may end.
    pub fn push(&mut self, token: u32) -> bool {
        let Repetition { min_pattern_size, max_pattern_size, min_count } = self.rule;
        let mut is_repeating = false;
        self.matches.resize(self.recent.len(), 0);
        for (size, (matches, &earlier)) in (1_usize..).zip(self.matches.iter_mut().zip(&self.recent)) {
            *matches = if token == earlier { *matches + 1 } else { 0 };
            is_repeating |= size >= min_pattern_size && *matches >= size.saturating_mul(min_count - 1);
        }
        self.recent.push_front(token);
        self.recent.truncate(max_pattern_size);
        self.tokens_owed = self.tokens_owed.saturating_sub(1);
        is_repeating && self.tokens_owed == 0
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn it_fires_exactly_when_the_output_ends_with_enough_copies_of_a_pattern() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..300 {
            let min_pattern_size = random.random_range(0..4);
            let min_count = random.random_range(2..4);
            let rule = Repetition { min_pattern_size, max_pattern_size: 4, min_count };
            let mut detector = Detector::new(rule, 5);
            let tokens = Vec::from_iter((0..40).map(|_| random.random_range(0..2)));
            for len in 1..=tokens.len() {
                let output = &tokens[..len];
                let repeats = |size: usize| size <= len && output.ends_with(&output[len - size..].repeat(min_count));
                assert_eq!(detector.push(output[len - 1]), len >= 5 && (min_pattern_size.max(1)..=4).any(repeats));
            }
        }
    }
}
