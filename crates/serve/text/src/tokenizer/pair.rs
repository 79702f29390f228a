//! Joins two texts into the one prompt that a cross-encoder takes, as Transformers does.

use tokenizers::{Encoding, Token};

use super::{Tokenizer, TokenizerError};

/// These stand for the two texts in a sample. No vocabulary is large enough to have them.
const PLACES: [u32; 2] = [u32::MAX, u32::MAX - 1];

/// The special tokens that a tokenizer puts around and between two texts.
pub struct PairLayout {
    /// Each id has its token type. A text's place is marked by its entry in [`PLACES`].
    sample: Vec<(u32, u32)>,
}

impl Tokenizer {
    pub fn pair_layout(&self, add_special_tokens: bool) -> Result<PairLayout, TokenizerError> {
        let text =
            |index: usize| Encoding::from_tokens(vec![Token::new(PLACES[index], String::new(), (0, 0))], index as u32);
        let joined = self.inner.post_process(text(0), Some(text(1)), add_special_tokens)?;
        Ok(PairLayout { sample: joined.get_ids().iter().copied().zip(joined.get_type_ids().iter().copied()).collect() })
    }
}

impl PairLayout {
    pub fn special_tokens(&self) -> usize {
        self.sample.iter().filter(|(id, _)| !PLACES.contains(id)).count()
    }

    /// Returns the pair's tokens, and the position from which they have the second type, if any do.
    pub fn join(&self, texts: [&[u32]; 2]) -> (Vec<u32>, Option<usize>) {
        let mut tokens = Vec::with_capacity(self.sample.len() + texts[0].len() + texts[1].len());
        let mut second_type = None;
        for &(id, token_type) in &self.sample {
            second_type = second_type.or((token_type > 0).then_some(tokens.len()));
            match PLACES.iter().position(|&place| place == id) {
                Some(index) => tokens.extend(texts[index]),
                None => tokens.push(id),
            }
        }
        let second_type = second_type.filter(|&start| start < tokens.len());
        (tokens, second_type)
    }
}

/// Returns how many tokens each of two texts keeps if they share `room`. This is Transformers' `longest_first`: the
/// longer text loses tokens until both are as long, and then keeps the odd one.
pub fn longest_first([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}

#[cfg(test)]
mod tests {
    use tokenizers::{TruncationParams, truncate_encodings};

    use super::*;

    #[test]
    fn pairs_are_cut_as_the_library_cuts_them() {
        let text = |len: usize| Encoding::from_tokens(vec![Token::new(0, String::new(), (0, 0)); len], 0);
        for case in 0..1000 {
            let [first, second, room] = [case % 10, case / 10 % 10, case / 100];
            let settings = TruncationParams { max_length: room, ..TruncationParams::default() };
            let (one, other) = truncate_encodings(text(first), Some(text(second)), &settings).unwrap();
            assert_eq!(longest_first([first, second], room), [one.len(), other.unwrap().len()], "{case}");
        }
    }
}
