//! Prompt lookup: finds an earlier occurrence of the sequence's last tokens, and proposes the tokens that followed it.

use std::ops::RangeInclusive;

use crate::acceptance::{CONFIDENCE_LEVELS, DraftToken};

#[derive(Clone, Debug)]
pub struct Ngram {
    /// The lengths that a match may have. A match of the greatest length ends the search.
    pub lengths: RangeInclusive<usize>,
}

impl Ngram {
    /// The longest match worth looking for. A longer one makes a draft token hardly any likelier to be accepted.
    pub const USEFUL_LEN: usize = CONFIDENCE_LEVELS;

    /// Returns `count` draft tokens or none. The longer the match before a token, the higher its confidence.
    pub(crate) fn draft(&self, tokens: &[u32], count: usize) -> Vec<DraftToken> {
        let Some((end, len)) = self.longest_match(tokens) else { return Vec::new() };
        // If the continuation reaches the sequence's end, the text is repeating, so the continuation repeats too.
        let following = tokens[end..].iter().cycle().take(count);
        (len..).zip(following).map(|(len, &id)| DraftToken { id, confidence: len.min(CONFIDENCE_LEVELS) - 1 }).collect()
    }

    /// Returns the end and the length of the longest earlier match of the last tokens, and of the latest among equals.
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

    fn drafted(lengths: RangeInclusive<usize>, tokens: &[u32]) -> Vec<u32> {
        Ngram { lengths }.draft(tokens, 3).iter().map(|draft| draft.id).collect()
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let tokens = [1, 2, 3, 4, 5, 9, 2, 6, 7, 8, 1, 2];
        assert_eq!(drafted(1..=8, &tokens), [3, 4, 5]);
        assert_eq!(drafted(1..=1, &tokens), [6, 7, 8]);
        assert_eq!(drafted(3..=8, &tokens), []);
    }

    #[test]
    fn a_loop_goes_on_and_a_new_token_has_no_draft() {
        assert_eq!(drafted(1..=8, &[7, 1, 2, 1, 2]), [1, 2, 1]);
        assert_eq!(drafted(1..=8, &[1, 2, 3]), []);
        assert_eq!(drafted(1..=8, &[1]), []);
    }
}
