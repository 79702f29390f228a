//! Writes a prompt with the tokens of its pictures, for which only their sizes have to be read.

use std::ops::Range;
use std::sync::Arc;

use flowrig_media::{Picture, expand};
use flowrig_protocol::ApiError;
use flowrig_scheduler::Refusal;

use super::{GivenPictures, PlacedPicture, PlacedPictures, UnplacedPictures, bad_picture};
use crate::error::from_refusal;
use crate::model::{Encoding, Side, untokenizable};
use crate::{Job, ServedModel};

/// A prompt that is only counted, or is still to be truncated, may have this many tokens, or else as many as fit.
const MAX_UNCUT_TOKENS: usize = 1 << 21;

impl Job {
    /// Gives the job its real prompt, if it has pictures. This blocks while any that are still missing are fetched.
    pub(crate) fn place_pictures(&mut self, model: &ServedModel) -> Result<Option<PlacedPictures>, ApiError> {
        let (Some(unplaced), Ok(dialect)) = (self.pictures.take(), &model.dialect) else { return Ok(None) };
        let UnplacedPictures { given, text, encoding, quoted, replies } = *unplaced;
        let GivenPictures { field, pictures, processor, .. } = &given;
        let (field, pictures, processor) = (*field, Arc::clone(pictures), processor.clone());
        let opened = processor.open_all(given.into_files()?).map_err(|problem| bad_picture(field, problem))?;
        let mut opened = Vec::from_iter(opened.into_iter().map(Some));
        let in_order = text.pictures.iter().filter_map(|&index| opened.get_mut(index)?.take());
        let mut placed = Vec::from_iter(in_order.map(|picture| PlacedPicture { picture, starts: Vec::new() }));

        let may_exceed = encoding.only_counts || encoding.truncate_to.is_some();
        let limit = model.limits.max_model_len.max(if may_exceed { MAX_UNCUT_TOKENS } else { 0 });
        let text = text.replacing(processor.marker(), placed.iter().map(|one| one.picture.text().into()));
        let tokens =
            model.tokenizer.encode_start(&text, limit, &mut model.tokenizer_budget()).map_err(untokenizable)?;
        let (before, after) = model.tokens_around(&tokens, &encoding);
        let tokens = [before, &tokens, after].concat();
        let grids = Vec::from_iter(placed.iter().flat_map(|one| one.picture.grids()));
        let len = tokens.len() + grids.iter().map(|grid| grid.tokens() - 1).sum::<usize>();
        if len > limit {
            return Err(from_refusal(Refusal::PromptLength { prompt: len, limit: model.limits.max_model_len }));
        }
        let (mut tokens, starts) = expand(&tokens, pictures.placeholder_id(), &grids)
            .map_err(|problem| ApiError::bad_field(field, format!("has pictures that cannot be placed: {problem}")))?;
        let mut starts = starts.into_iter();
        placed.iter_mut().for_each(|one| one.starts.extend(starts.by_ref().take(one.picture.grids().len())));

        if let Some(cut) = cut(&encoding, len, [before.len(), after.len()]) {
            let extent = |one: &PlacedPicture| extent(model, &one.picture, &one.starts, pictures.placeholder_id());
            truncate(&mut tokens, &mut placed, cut, extent);
            self.prompts[0].text = None;
        }
        self.turn_start = dialect.turn_start(&tokens, replies);
        Arc::make_mut(&mut self.syntax).thought = dialect.thought(&model.tokenizer, &tokens, &quoted);
        if let Some(budget) = &mut self.thinking_budget {
            budget.syntax = Arc::clone(&self.syntax);
        }
        self.prompts[0].tokens = tokens;
        // Split serving sends no crops, so the prompt is computed here.
        self.origin.prefill_peer = None;
        let bytes = 3 * processor.token_side().pow(2) * placed.iter().map(|one| one.picture.tokens()).sum::<usize>();
        Ok(Some(PlacedPictures { field, pictures, placed, bytes }))
    }
}

/// Returns the positions that truncation takes from a prompt of `len` tokens, with `added` special tokens at its ends.
fn cut(encoding: &Encoding, len: usize, added: [usize; 2]) -> Option<Range<usize>> {
    let count = encoding.truncate_to.filter(|&count| count < len)?;
    let keeps_added = encoding.truncation_side.is_some() && added[0] + added[1] <= count;
    let [before, after] = if keeps_added { added } else { [0; 2] };
    let start = if encoding.truncation_side == Some(Side::Right) { count - after } else { before };
    Some(start..start + len - count)
}

/// Returns the positions of a picture's crops and of the tokens that its processor puts around them.
fn extent(model: &ServedModel, picture: &Picture, starts: &[usize], placeholder: u32) -> Range<usize> {
    let tokens = model.tokenizer.encode(picture.text(), false).unwrap_or_default();
    let is_other = |token: &&u32| **token != placeholder;
    let first = starts.first().copied().unwrap_or_default();
    let end = starts.iter().zip(picture.grids()).map(|(start, grid)| start + grid.tokens()).max().unwrap_or(first);
    first.saturating_sub(tokens.iter().take_while(is_other).count())
        ..end + tokens.iter().rev().take_while(is_other).count()
}

/// Takes the positions in `cut` out of a prompt. A picture that would lose any token goes as a whole.
fn truncate(
    tokens: &mut Vec<u32>,
    placed: &mut Vec<PlacedPicture>,
    cut: Range<usize>,
    extent: impl Fn(&PlacedPicture) -> Range<usize>,
) {
    let mut removed = cut.clone();
    placed.retain(|one| {
        let extent = extent(one);
        let is_cut = extent.start < cut.end && cut.start < extent.end;
        if is_cut {
            removed = removed.start.min(extent.start)..removed.end.max(extent.end).min(tokens.len());
        }
        !is_cut
    });
    let starts = placed.iter_mut().flat_map(|one| &mut one.starts);
    starts.filter(|start| **start >= removed.end).for_each(|start| *start -= removed.len());
    tokens.drain(removed);
}
