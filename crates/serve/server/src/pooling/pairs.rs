//! Turns queries and documents into a cross-encoder's prompts, with its tokenizer's special tokens or its template.

use flowrig_protocol::ApiError;
use flowrig_scheduler::Pooling;
use flowrig_text::{Dialect, PairLayout, longest_first};
use serde_json::{Map, Value};

use super::job::{Length, Place, PooledPrompt, pooler};
use super::texts::{encode, encode_prompt, keep};
use crate::ServedModel;
use crate::model::Side;

/// Where this has two of a thing, the first is the query's and the second the document's.
pub(super) struct Pairs {
    pub fields: [&'static str; 2],
    /// There is one query for all documents, or one for each.
    pub queries: Vec<String>,
    pub documents: Vec<String>,
    /// A text is cut to this many tokens before the two are joined.
    pub max_tokens: [Option<usize>; 2],
    /// This is one of the model's prompts. It stands before the query, or is a template's system message.
    pub instruction: String,
    /// The template gets these variables. Their JSON has `variable_bytes`.
    pub variables: Map<String, Value>,
    pub variable_bytes: usize,
    pub add_special_tokens: bool,
    pub length: Length,
}

/// One side of a pair.
struct Tokenized<'a> {
    text: &'a str,
    /// These are all of the text's tokens, or else more than a prompt can hold.
    tokens: Vec<u32>,
    /// The request allows this many of them.
    allowed: usize,
}

impl Pairs {
    pub fn bytes(&self) -> usize {
        let pairs = self.documents.iter().zip(self.queries.iter().cycle());
        pairs.map(|(document, query)| self.instruction.len() + self.variable_bytes + query.len() + document.len()).sum()
    }

    fn side(&self) -> Side {
        self.length.cut.unwrap_or(Side::Right)
    }

    pub fn tokenize(
        &self,
        model: &ServedModel,
        take: &mut impl FnMut(Place, PooledPrompt) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let template = model.dialect.as_ref().ok().filter(|_| pooler(model).has_pair_template);
        let layout = model.tokenizer.pair_layout(self.add_special_tokens).map_err(ApiError::internal)?;
        let before_query = if template.is_some() { "" } else { self.instruction.as_str() };
        let documents_per_query = self.documents.len() / self.queries.len();
        for (number, query) in self.queries.iter().enumerate() {
            let query = [before_query, query].concat();
            let query = self.tokenized(model, &query, 0, number)?;
            for index in number * documents_per_query..(number + 1) * documents_per_query {
                let document = self.tokenized(model, &self.documents[index], 1, index)?;
                let place = Place { field: self.fields[1], index };
                let prompt = match template {
                    Some(dialect) => self.rendered(model, dialect, [&query, &document], place)?,
                    None => self.joined(model, &layout, [&query, &document], place)?,
                };
                take(place, prompt)?;
            }
        }
        Ok(())
    }

    /// `part` is 0 for a query and 1 for a document.
    fn tokenized<'a>(
        &self,
        model: &ServedModel,
        text: &'a str,
        part: usize,
        index: usize,
    ) -> Result<Tokenized<'a>, ApiError> {
        let place = Place { field: self.fields[part], index };
        let tokens = encode(model, text.into(), self.length.limit, self.side(), place)?;
        let allowed = tokens.len().min(self.max_tokens[part].unwrap_or(usize::MAX));
        if part == 0 && allowed > self.length.limit && self.length.cut.is_none() {
            return Err(self.length.refusal(place));
        }
        Ok(Tokenized { text, tokens, allowed })
    }

    /// Returns how many tokens each text keeps, if together they may have `room`.
    fn shares(&self, [query, document]: [usize; 2], room: usize, place: Place) -> Result<[usize; 2], ApiError> {
        match self.length.cut {
            _ if query + document <= room => Ok([query, document]),
            Some(_) => Ok(longest_first([query, document], room)),
            // Cohere's clients have no other way to ask for truncation, and may not know the model's limit.
            None if self.max_tokens[1].is_some() && query < room => Ok([query, room - query]),
            None => Err(self.length.refusal(place)),
        }
    }

    fn joined(
        &self,
        model: &ServedModel,
        layout: &PairLayout,
        texts: [&Tokenized; 2],
        place: Place,
    ) -> Result<PooledPrompt, ApiError> {
        let room = self.length.room_beside(layout.special_tokens(), place)?;
        let shares = self.shares(texts.map(|text| text.allowed), room, place)?;
        let (tokens, second_type) =
            layout.join([0, 1].map(|part| keep(&texts[part].tokens, shares[part], self.side())));
        let second_text = second_type.filter(|_| pooler(model).has_token_types);
        Ok(PooledPrompt { tokens, pooling: Pooling { first: 0, second_text } })
    }

    /// The texts are cut before they are rendered, because the model answers at the end of its template.
    fn rendered(
        &self,
        model: &ServedModel,
        dialect: &Dialect,
        texts: [&Tokenized; 2],
        place: Place,
    ) -> Result<PooledPrompt, ApiError> {
        let limit = self.length.limit;
        let (before, after) = if self.add_special_tokens { model.tokenizer.frame() } else { Default::default() };
        let lens = texts.map(|text| text.allowed);
        let mut shares = self.shares(lens, limit, place)?;
        // A text's tokens may differ beside the template's, so a cut is checked by rendering again.
        loop {
            let [query, document] = [0, 1].map(|part| self.cut_text(model, texts[part], shares[part]));
            let variables = self.variables.clone();
            let text =
                dialect.pair_prompt(&self.instruction, [&query, &document], variables, &model.template_variables);
            let text = text.map_err(|why| place.error(format_args!("could not be rendered by the template: {why}")))?;
            let tokens = [before, &encode_prompt(model, &text, usize::MAX, Side::Right, place)?, after].concat();
            if tokens.len() <= limit {
                return Ok(PooledPrompt { tokens, pooling: Pooling::default() });
            }
            let fixed = tokens.len().saturating_sub(shares[0] + shares[1]);
            shares = self.shares(lens, self.length.room_beside(fixed, place)?, place)?;
        }
    }

    fn cut_text(&self, model: &ServedModel, text: &Tokenized, count: usize) -> String {
        if count == text.tokens.len() {
            return text.text.into();
        }
        // The cut may fall inside a character.
        let kept = model.tokenizer.decode(keep(&text.tokens, count, self.side()));
        kept.trim_matches(char::REPLACEMENT_CHARACTER).into()
    }
}
