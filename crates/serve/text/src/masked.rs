//! Text in which the caller's characters are disguised, so that the tokenizer finds no control token among them.
//!
//! Nearly every control token has a bracket at each end. Masking swaps the caller's brackets for Unicode noncharacters,
//! and the tokenizer swaps them back after it has split off the control tokens. A template may trim, cut or join masked
//! strings as it likes, and still cannot make a control token of them.

pub(crate) const BRACKETS: [char; 4] = ['<', '>', '[', ']'];
const MASKS: [char; 4] = ['\u{fdd0}', '\u{fdd1}', '\u{fdd2}', '\u{fdd3}'];
/// The character after this one stands for itself. The pair also breaks up a control token that has no brackets.
pub(crate) const ESCAPE: char = '\u{fdd4}';

/// The text of a prompt, as the tokenizer takes it.
#[derive(Clone, Debug)]
pub struct PromptText {
    pub(crate) text: String,
    pub(crate) is_masked: bool,
    /// Each marker of a picture has the picture's index in the conversation here. Fitting may change their order.
    pub pictures: Vec<usize>,
}

impl PromptText {
    /// Returns a copy in which each `marker` is replaced by the next of some trusted `texts`.
    pub fn replacing(&self, marker: &str, texts: impl IntoIterator<Item = String>) -> Self {
        let mut texts = texts.into_iter();
        let mut text = String::new();
        for piece in self.text.split(marker) {
            text.extend([piece, &texts.next().unwrap_or_default()]);
        }
        Self { text, is_masked: self.is_masked, pictures: self.pictures.clone() }
    }
}

/// Wraps a trusted text, in which every control token counts as one, whoever wrote it.
impl From<String> for PromptText {
    fn from(text: String) -> Self {
        Self { text, is_masked: false, pictures: Vec::new() }
    }
}

impl From<PromptText> for String {
    fn from(prompt: PromptText) -> Self {
        if prompt.is_masked { unmask(&prompt.text).map(|(character, _)| character).collect() } else { prompt.text }
    }
}

pub(crate) fn is_reserved(character: char) -> bool {
    character == ESCAPE || MASKS.contains(&character)
}

pub(crate) fn push_masked(masked: &mut String, text: &str) {
    for character in text.chars() {
        if is_reserved(character) {
            masked.push(ESCAPE);
        }
        masked.push(BRACKETS.iter().position(|&bracket| bracket == character).map_or(character, |index| MASKS[index]));
    }
}

/// Returns each original character, and whether it was escaped.
pub(crate) fn unmask(masked: &str) -> impl Iterator<Item = (char, bool)> {
    let mut characters = masked.chars();
    std::iter::from_fn(move || match characters.next()? {
        ESCAPE => Some((characters.next()?, true)),
        other => Some((MASKS.iter().position(|&mask| mask == other).map_or(other, |index| BRACKETS[index]), false)),
    })
}
