//! Finds out whether a normalizer can *fold* other characters into an added token, as NFKC turns `＜s＞` into `<s>`.

use tokenizers::{Model, NormalizedString, Normalizer};

use super::Tokenizer;
use crate::masked::BRACKETS;

/// These are all the characters that Unicode decomposes into a bracket, each with what it becomes.
const BRACKET_FORMS: [(char, &str); 10] = [
    ('＜', "<"),
    ('＞', ">"),
    ('［', "["),
    ('］', "]"),
    ('﹤', "<"),
    ('﹥', ">"),
    ('﹇', "["),
    ('﹈', "]"),
    ('≮', "<\u{338}"),
    ('≯', ">\u{338}"),
];

/// Each writes a text differently, in a way that some kind of normalizer undoes.
const RESPELLINGS: [fn(&str) -> String; 8] = [
    |text| text.replace('<', "＜").replace('[', "［"),
    |text| text.replace('>', "≯"),
    str::to_uppercase,
    str::to_lowercase,
    // Even NFC turns the Kelvin sign into a letter.
    |text| text.replace('K', "\u{212a}"),
    |text| text.replace('▁', " "),
    |text| text.replace('>', ">\u{301}"),
    |text| text.replace('>', "\u{1}>").replace(']', "\u{1}]"),
];

impl Tokenizer {
    /// Whether a text that does not spell an added token can still get its id.
    pub(crate) fn folds_into_added_tokens(&self) -> bool {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().values();
        // Any other token is looked for only in the text as it came.
        let reachable =
            added.filter(|token| token.normalized || self.inner.get_model().token_to_id(&token.content).is_some());
        let spellings = reachable.map(|token| token.content.trim_start_matches('▁'));
        let all: String = spellings.filter(|token| token.contains(BRACKETS)).collect();
        let normalized = self.normalized(&all);
        let is_undone = |respelled: String| {
            let is_same = |other: String| other.replace('\u{338}', "") == normalized;
            respelled != all && is_same(self.normalized(&respelled))
        };
        self.inner.get_normalizer().is_some() && RESPELLINGS.iter().map(|respell| respell(&all)).any(is_undone)
    }

    /// Lists the characters that the normalizer turns into a bracket, each with what it becomes.
    pub(crate) fn bracket_forms(&self) -> Vec<(char, &'static str)> {
        let becomes_bracket = |(form, _): &(char, &str)| self.normalized(&form.to_string()).contains(BRACKETS);
        BRACKET_FORMS.into_iter().filter(becomes_bracket).collect()
    }

    fn normalized(&self, text: &str) -> String {
        let mut text = NormalizedString::from(text);
        // A normalizer that fails here also fails every request, with its own error.
        self.inner.get_normalizer().and_then(|normalizer| normalizer.normalize(&mut text).ok());
        text.get().into()
    }
}
