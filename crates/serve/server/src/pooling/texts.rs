//! Turns single texts, token ids and conversations into prompts, as sentence-transformers does.

use flowrig_protocol::ApiError;
use flowrig_scheduler::Pooling;
use flowrig_text::PromptText;

use super::job::{Length, Place, PooledPrompt, pooler};
use crate::model::Side;
use crate::{Chat, ServedModel};

pub(super) enum Item {
    Text(String),
    /// These ids lack the special tokens that [`Texts::add_special_tokens`] asks for.
    Ids(Vec<u32>),
    /// The conversation comes with the size of its JSON.
    Chat(Box<Chat>, usize),
}

/// The inputs in one field of a request.
pub(super) struct Texts {
    pub field: &'static str,
    pub items: Vec<Item>,
    /// This is one of the model's prompts, which stands before each text.
    pub instruction: String,
    pub add_special_tokens: bool,
    pub length: Length,
}

impl Texts {
    pub fn bytes(&self) -> usize {
        let bytes = |item: &Item| match item {
            Item::Text(text) => self.instruction.len() + text.len(),
            Item::Ids(ids) => ids.len(),
            Item::Chat(_, bytes) => *bytes,
        };
        self.items.iter().map(bytes).sum()
    }

    pub fn tokenize(
        mut self,
        model: &ServedModel,
        take: &mut impl FnMut(Place, PooledPrompt) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let (before, after) = if self.add_special_tokens { model.tokenizer.frame() } else { Default::default() };
        let first = Place { field: self.field, index: 0 };
        let room = self.length.room_beside(before.len() + after.len(), first)?;
        // sentence-transformers tokenizes the instruction apart to count its tokens, with any space at its end.
        let left_out = match pooler(model).pools_prompt || self.instruction.is_empty() {
            true => 0,
            false => before.len() + encode(model, self.instruction.clone(), room, Side::Right, first)?.len(),
        };
        for (index, item) in std::mem::take(&mut self.items).into_iter().enumerate() {
            let place = Place { index, ..first };
            let tokens = match item {
                Item::Text(text) => self.text_tokens(model, &text, room, place)?,
                Item::Ids(ids) => ids,
                Item::Chat(chat, _) => {
                    let job = chat.into_job(model)?;
                    if job.pictures.is_some() {
                        return Err(ApiError::bad_field("messages", "has a picture, and only text is pooled"));
                    }
                    job.prompts.into_iter().flat_map(|prompt| prompt.tokens).collect()
                }
            };
            let kept = match self.length.cut {
                Some(side) => keep(&tokens, room, side),
                None if tokens.len() > room => return Err(self.length.refusal(place)),
                None => &tokens[..],
            };
            let tokens = [before, kept, after].concat();
            let pooling = Pooling { first: left_out.min(tokens.len().saturating_sub(1)), second_text: None };
            take(place, PooledPrompt { tokens, pooling })?;
        }
        Ok(())
    }

    /// Returns the tokens of a text with its instruction. A text that loses its start keeps the instruction.
    fn text_tokens(&self, model: &ServedModel, text: &str, room: usize, place: Place) -> Result<Vec<u32>, ApiError> {
        let side = self.length.cut.unwrap_or(Side::Right);
        let tokens = encode(model, [&self.instruction, text].concat(), room, side, place)?;
        if side == Side::Right || tokens.len() <= room {
            return Ok(tokens);
        }
        let instruction = encode(model, self.instruction.trim_end().into(), room, Side::Right, place)?;
        let room = self.length.room_beside(self.length.limit - room + instruction.len(), place)?;
        Ok([&instruction, keep(&tokens, room, side)].concat())
    }
}

/// Returns all of a text's tokens, or else more than `count` from the side that is not to be `cut`.
pub(super) fn encode(
    model: &ServedModel,
    text: String,
    count: usize,
    cut: Side,
    place: Place,
) -> Result<Vec<u32>, ApiError> {
    let text = if pooler(model).lowercases { text.chars().flat_map(char::to_lowercase).collect() } else { text };
    encode_prompt(model, &text.into(), count, cut, place)
}

/// Works as [`encode`] does, for a text that a template has made.
pub(super) fn encode_prompt(
    model: &ServedModel,
    text: &PromptText,
    count: usize,
    cut: Side,
    place: Place,
) -> Result<Vec<u32>, ApiError> {
    // Each text has a budget of its own, since the job's limit on text bounds their sum.
    let mut budget = model.tokenizer_budget();
    let tokens = match cut {
        Side::Right => model.tokenizer.encode_start(text, count, &mut budget),
        Side::Left => model.tokenizer.encode_end(text, count, &mut budget),
    };
    tokens.map_err(|error| place.error(format_args!("could not be tokenized: {error}")))
}

pub(super) fn keep(tokens: &[u32], count: usize, cut: Side) -> &[u32] {
    match cut {
        Side::Right => &tokens[..count.min(tokens.len())],
        Side::Left => &tokens[tokens.len().saturating_sub(count)..],
    }
}
