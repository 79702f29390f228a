//! Answers queries from logits that are in the host's memory.

use flowrig_step::{Draw, Logprobs, NotFinite, Query, Token, Want};

use super::random::uniform;
use super::segments::{Logits, SEGMENT_LEN, Summarised, Summary};
use super::{Recipe, filter};
use crate::Answer;

/// A task summarises at least this many segments, which takes far longer than to hand it out.
const MIN_TASK_SEGMENTS: usize = 4;
const TASKS_PER_THREAD: usize = 8;

/// The passes over many logits, which the caller runs with the CPU's vector instructions.
pub trait VectorMath: Sync {
    /// Returns the largest of `logits`, or NaN if any is NaN.
    fn max(&self, logits: &[f32]) -> f32;

    /// Sets each weight to `exp((logit - max) * scale)`, and returns their sum.
    fn exponentiate(&self, logits: &[f32], max: f32, scale: f32, weights: &mut [f32]) -> f32;
}

/// The threads that sampling is spread over. Their number changes no result.
pub trait Threads {
    fn count(&self) -> usize;

    fn for_each<T: Send>(&mut self, items: &mut [T], work: impl Fn(&mut T) + Sync);
}

struct OneThread;

impl Threads for OneThread {
    fn count(&self) -> usize {
        1
    }

    fn for_each<T: Send>(&mut self, items: &mut [T], work: impl Fn(&mut T) + Sync) {
        items.iter_mut().for_each(work);
    }
}

/// Answers `query` from `logits`. Only ids below `tokenizer_len` are sampled.
pub fn answer(math: &impl VectorMath, logits: &[f32], query: &Query, tokenizer_len: usize) -> Answer {
    answer_all(math, &mut OneThread, [(logits, query)], tokenizer_len).remove(0)
}

/// Answers each query from its row of logits. The rows must have one length.
pub fn answer_all<'a>(
    math: &impl VectorMath,
    threads: &mut impl Threads,
    rows: impl IntoIterator<Item = (&'a [f32], &'a Query)>,
    tokenizer_len: usize,
) -> Vec<Answer> {
    let row = |(values, query)| Row { values, query, tokenizer_len, recipe: None };
    let mut rows = Vec::from_iter(rows.into_iter().map(row));
    let Some(segments) = rows.first().map(|row| row.values.len().div_ceil(SEGMENT_LEN)) else { return Vec::new() };
    if rows.iter().filter_map(Row::draw).any(changes_logits) {
        threads.for_each(&mut rows, Row::prepare);
    } else {
        rows.iter_mut().for_each(Row::prepare);
    }

    let mut summaries = vec![Summaries::default(); rows.len() * segments];
    let task_len = summaries.len().div_ceil(threads.count() * TASKS_PER_THREAD).max(MIN_TASK_SEGMENTS);
    let mut tasks = Vec::from_iter((0..).step_by(task_len).zip(summaries.chunks_mut(task_len)));
    threads.for_each(&mut tasks, |(first, summaries)| {
        let mut buffers = [[0.0; _]; 2];
        for (index, own) in (*first..).zip(summaries.iter_mut()) {
            *own = rows[index / segments].summarise(math, index % segments, &mut buffers);
        }
    });

    let mut tasks = Vec::from_iter(rows.iter().zip(summaries.chunks(segments)).map(|task| (task, Err(NotFinite))));
    threads.for_each(&mut tasks, |((row, summaries), answer)| *answer = row.answer(math, summaries));
    tasks.into_iter().map(|(_, answer)| answer).collect()
}

fn changes_logits(Draw { sampling, banned, mask, .. }: &Draw) -> bool {
    let is_masked = mask.is_some() || sampling.allowed.is_some() || !banned.is_empty();
    is_masked || sampling.has_penalties() || !sampling.logit_bias.is_empty()
}

/// Logprobs are those of the model's own logits, so a segment is summarised before and after its edits.
#[derive(Clone, Copy, Default)]
struct Summaries {
    raw: Summary,
    edited: Summary,
}

struct Row<'a> {
    values: &'a [f32],
    query: &'a Query,
    tokenizer_len: usize,
    /// A row that samples has this once it is prepared.
    recipe: Option<Recipe>,
}

impl Row<'_> {
    fn draw(&self) -> Option<&Draw> {
        if let Want::Sample(draw) = &self.query.want { Some(draw) } else { None }
    }

    fn prepare(&mut self) {
        self.recipe = self.draw().map(|draw| Recipe::new(draw, self.query.position, self.tokenizer_len));
    }

    fn raw(&self) -> Logits<'_> {
        Logits { values: self.values, ..Logits::default() }
    }

    fn edited<'a>(&'a self, recipe: &'a Recipe) -> Logits<'a> {
        let Recipe { edits, penalties, mask, .. } = recipe;
        Logits { values: &self.values[..self.tokenizer_len], edits, penalties, mask: mask.as_deref() }
    }

    fn summarise(&self, math: &impl VectorMath, index: usize, buffers: &mut [[f32; SEGMENT_LEN]; 2]) -> Summaries {
        let raw = self.raw().summarise(math, index, self.query.logprobs.map(|_| 1.0), buffers);
        let edited = self.recipe.as_ref().map_or(raw, |recipe| {
            let scale = filter::needs_sums(recipe).then_some(recipe.inverse_temperature);
            let is_raw =
                recipe.edits.is_empty() && recipe.mask.is_none() && (index + 1) * SEGMENT_LEN <= self.tokenizer_len;
            if is_raw && scale.is_none() { raw } else { self.edited(recipe).summarise(math, index, scale, buffers) }
        });
        Summaries { raw, edited }
    }

    fn answer(&self, math: &impl VectorMath, summaries: &[Summaries]) -> Answer {
        let raw = Summarised::new(math, self.raw(), summaries.iter().map(|own| own.raw)).ok_or(NotFinite)?;
        let id = match &self.query.want {
            Want::Score(id) => *id,
            Want::Sample(draw) => {
                let recipe = self.recipe.as_ref().expect("the row has been prepared");
                let edited = Summarised::new(math, self.edited(recipe), summaries.iter().map(|own| own.edited));
                sample(math, &edited.ok_or(NotFinite)?, recipe, uniform(&draw.sampling, self.query.position))
            }
        };
        let logprobs = self.query.logprobs.map(|top| {
            let own = self.values[id as usize];
            let logprobs = RawLogprobs {
                max: raw.max,
                sum: filter::sum(&raw.masses(math, 1.0)) as f32,
                top: raw.largest(top, f32::NEG_INFINITY),
                named: self.query.logprob_ids().iter().map(|&id| (id, self.values[id as usize])).collect(),
            };
            logprobs.of_token(own, raw.count_above(own))
        });
        Ok(Token { id, logprobs })
    }
}

/// What is needed for the log-softmax of the whole vocabulary, before any penalty or temperature.
pub struct RawLogprobs {
    pub max: f32,
    /// The sum of `exp(logit - max)` over all logits.
    pub sum: f32,
    /// The likeliest ids with their logits, in no order.
    pub top: Vec<(u32, f32)>,
    /// The ids that the query has named, with their logits.
    pub named: Vec<(u32, f32)>,
}

impl RawLogprobs {
    /// Returns the logprobs for a token that has the logit `own`, and ranks behind `likelier` other tokens.
    pub fn of_token(mut self, own: f32, likelier: u32) -> Logprobs {
        self.top.sort_unstable_by(filter::likeliest_first);
        let log_sum = self.sum.ln();
        let logprob = |logit: f32| (logit - self.max) - log_sum;
        let top = self.top.iter().chain(&self.named).map(|&(id, logit)| (id, logprob(logit))).collect();
        Logprobs { own: logprob(own), rank: likelier.saturating_add(1), top }
    }
}

fn sample(math: &impl VectorMath, row: &Summarised, recipe: &Recipe, uniform: f64) -> u32 {
    let scale = recipe.inverse_temperature;
    if scale == 0.0 {
        return row.likeliest();
    }
    if let Some(candidates) = row.candidates(math, recipe) {
        return candidates[pick(candidates.iter().map(|&(_, weight)| weight), uniform).0].0;
    }
    // Without a filter, a segment is picked first and then a token within it.
    let (segment, uniform) = pick(row.masses(math, scale).iter().copied(), uniform);
    let [buffer, weights] = &mut [[0.0; SEGMENT_LEN]; 2];
    let logits = row.logits.segment(segment, buffer);
    math.exponentiate(logits, row.maxima[segment], scale, &mut weights[..logits.len()]);
    (segment * SEGMENT_LEN + pick(weights.iter().copied(), uniform).0) as u32
}

/// Returns the index whose share of the total weight holds `uniform`, and what fraction of that share lies before it.
fn pick(weights: impl Iterator<Item = f32> + Clone, uniform: f64) -> (usize, f64) {
    let weights = weights.map(f64::from);
    let mut left = uniform * weights.clone().sum::<f64>();
    let mut chosen = (0, 0.0);
    for (index, weight) in weights.enumerate().filter(|&(_, weight)| weight > 0.0) {
        chosen = (index, left / weight);
        if left < weight {
            break;
        }
        left -= weight;
    }
    chosen
}
