//! The tables that tell the sampler's kernels what to do with each row.

use bytemuck::{Pod, Zeroable};
use flowrig_device::AnswerSlots;
use flowrig_device::sampling::{self, NO_TOKEN, Recipe, ScoreLengths};
use flowrig_step::{Query, Want};

use crate::driver::Address;
use crate::stream::Stream;

/// How a kernel sees a row of logits. It skips a row whose view is all zeros.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct View {
    logits: Address,
    /// This is null if the row has no mask.
    mask: Address,
    /// Ids from this one on do not count.
    limit: u32,
    /// The inverse of the temperature, or zero for a greedy row.
    scale: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Edit {
    id: u32,
    bias: f32,
    repetition: f32,
    count: u32,
    /// The kernel keeps the logit here, to put it back for the logprobs.
    original: f32,
}

/// The rest of a [`Recipe`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct DrawTask {
    answer: Address,
    edits: Address,
    penalties: Address,
    edit_count: u32,
    max_gap: f32,
    top_k: u32,
    top_p: f32,
    uniform: f32,
    placeholders: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct ScoreTask {
    answer: Address,
    /// This is null for a known token without logprobs, whose logits must still be checked.
    scores: Address,
    named_ids: Address,
    /// This is `NO_TOKEN` if the token has been sampled.
    token: u32,
    top: u32,
    named: u32,
    unused: u32,
}

/// A view and a task for each row, or none at all if no row needs the kernel. A kernel's grid and the length of its
/// tables thus do not depend on how many rows need it.
pub(super) struct Table<T> {
    pub views: Vec<View>,
    pub tasks: Vec<T>,
    rows: usize,
}

impl<T: Pod> Table<T> {
    fn new(rows: usize) -> Self {
        Self { views: Vec::new(), tasks: Vec::new(), rows }
    }

    fn set(&mut self, row: usize, view: View, task: T) {
        self.views.resize(self.rows, View::zeroed());
        self.tasks.resize(self.rows, T::zeroed());
        self.views[row] = view;
        self.tasks[row] = task;
    }
}

/// What all rows of a group have in common.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub vocab_size: usize,
    pub tokenizer_len: usize,
    pub slots: AnswerSlots,
}

/// Where one query's logits are, and where its results go.
pub(super) struct Addresses {
    pub logits: Address,
    pub answer: Address,
    pub scores: Address,
}

pub(super) struct Tasks {
    pub bounds: Bounds,
    pub draws: Table<DrawTask>,
    pub scores: Table<ScoreTask>,
    pub has_edits: bool,
    /// Whether a row with edits needs the model's own logits afterwards.
    pub undoes_edits: bool,
}

impl Tasks {
    pub fn new(rows: usize, bounds: Bounds) -> Self {
        Self { bounds, draws: Table::new(rows), scores: Table::new(rows), has_edits: false, undoes_edits: false }
    }

    pub fn add(&mut self, stream: &mut Stream, row: usize, query: &Query, at: &Addresses) {
        let Bounds { vocab_size, tokenizer_len, .. } = self.bounds;
        let lengths = ScoreLengths::of(query, vocab_size);
        let token = match &query.want {
            Want::Score(id) => *id,
            Want::Sample(draw) => {
                let recipe = Recipe::new(draw, query.position, tokenizer_len);
                self.has_edits |= !recipe.edits.is_empty();
                self.undoes_edits |= !recipe.edits.is_empty() && lengths.is_some();
                self.add_draw(stream, row, &recipe, at);
                NO_TOKEN
            }
        };
        if lengths.is_none() && token == NO_TOKEN {
            return;
        }
        let named = query.logprob_ids();
        let is_known = |id: &u32| (*id as usize) < vocab_size;
        assert!(named.iter().all(is_known) && (token == NO_TOKEN || is_known(&token)));
        let task = ScoreTask {
            answer: at.answer,
            scores: lengths.map_or(0, |_| at.scores),
            named_ids: list_or_null(stream, named),
            token,
            top: lengths.map_or(0, |lengths| lengths.top as u32),
            named: named.len() as u32,
            unused: 0,
        };
        self.scores.set(row, View { logits: at.logits, mask: 0, limit: vocab_size as u32, scale: 1.0 }, task);
    }

    fn add_draw(&mut self, stream: &mut Stream, row: usize, recipe: &Recipe, at: &Addresses) {
        let Bounds { vocab_size, tokenizer_len, slots } = self.bounds;
        let (known, awaited) = recipe.edits.split_at(recipe.edits.len() - recipe.placeholders);
        assert!(known.last().is_none_or(|edit| (edit.id as usize) < vocab_size));
        assert!(awaited.iter().all(|edit| slots.has(edit.id)));
        let edit = |&sampling::Edit { id, bias, repetition, count }: &sampling::Edit| Edit {
            id,
            bias,
            repetition,
            count,
            original: 0.0,
        };
        let view = View {
            logits: at.logits,
            mask: list_or_null(stream, recipe.mask.as_deref().unwrap_or_default()),
            limit: tokenizer_len as u32,
            scale: recipe.inverse_temperature,
        };
        let task = DrawTask {
            answer: at.answer,
            edits: list_or_null(stream, &Vec::from_iter(recipe.edits.iter().map(edit))),
            penalties: list_or_null(stream, &recipe.penalties),
            edit_count: recipe.edits.len() as u32,
            max_gap: recipe.max_gap,
            top_k: recipe.top_k as u32,
            top_p: recipe.top_p,
            uniform: recipe.uniform,
            placeholders: recipe.placeholders as u32,
        };
        self.draws.set(row, view, task);
    }
}

fn list_or_null<T: Pod>(stream: &mut Stream, values: &[T]) -> Address {
    if values.is_empty() { 0 } else { stream.list(values) }
}
