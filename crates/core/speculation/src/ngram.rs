//! Prompt lookup: a sequence is guessed to go on as it did the last time that it ended this way.

use std::ops::RangeInclusive;

use crate::odds::{Guess, LEVELS};

#[derive(Clone)]
pub struct Ngram {
    /// Of a match. One of the greatest length ends the search.
    pub lengths: RangeInclusive<usize>,
}

impl Ngram {
    /// A longer match makes a guess hardly any surer.
    pub const USEFUL_LEN: usize = LEVELS;

    pub(crate) fn guess(&self, tokens: &[u32], count: usize) -> Vec<Guess> {
        let Some((end, len)) = self.longest_match(tokens) else { return Vec::new() };
        // A match that runs into the sequence's end is a loop, and goes on as one.
        let following = tokens[end..].iter().cycle().take(count);
        (len..).zip(following).map(|(len, &token)| Guess { token, level: len.min(LEVELS) - 1 }).collect()
    }

    /// The end and the length of the latest such match.
    fn longest_match(&self, tokens: &[u32]) -> Option<(usize, usize)> {
        let (last, mut unsearched) = tokens.split_last()?;
        let mut best = (0, 0);
        while best.1 < *self.lengths.end()
            && let Some(index) = unsearched.iter().rposition(|token| token == last)
        {
            let pairs = tokens[..=index].iter().rev().zip(tokens.iter().rev()).take(*self.lengths.end());
            let len = pairs.take_while(|(earlier, later)| earlier == later).count();
            if len > best.1 {
                best = (index + 1, len);
            }
            unsearched = &unsearched[..index];
        }
        (best.1 >= (*self.lengths.start()).max(1)).then_some(best)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guessed(lengths: RangeInclusive<usize>, tokens: &[u32]) -> Vec<u32> {
        Ngram { lengths }.guess(tokens, 3).iter().map(|guess| guess.token).collect()
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let tokens = [1, 2, 3, 4, 5, 9, 2, 6, 7, 8, 1, 2];
        assert_eq!(guessed(1..=8, &tokens), [3, 4, 5]);
        assert_eq!(guessed(1..=1, &tokens), [6, 7, 8]);
        assert_eq!(guessed(3..=8, &tokens), []);
    }

    #[test]
    fn a_loop_goes_on_and_a_new_token_has_no_guess() {
        assert_eq!(guessed(1..=8, &[7, 1, 2, 1, 2]), [1, 2, 1]);
        assert_eq!(guessed(1..=8, &[1, 2, 3]), []);
        assert_eq!(guessed(1..=8, &[1]), []);
    }
}
