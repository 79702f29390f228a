//! Decides whether a learned drafter is fed a step's rows.
//!
//! Feeding costs a few percent of a step, and keeps a GPU from running a whole step ahead. It therefore stops under a
//! load at which draft tokens do not pay. The drafter never sees the blocks that it has missed.

use flowrig_scheduler::{AWAITED, SequenceView, Span, Step, Work};

use super::LearnedDrafter;
use super::rates::USUAL_RATE;
use crate::Planning;
use crate::payoff::seconds_per_token;

/// The share of a step's time that drafts have to save, to make up for feeding.
const FEEDING_COST: f64 = 0.05;
/// Feeding goes on for this many steps after it last looked worthwhile, since each pause costs the drafter a block.
const LINGERING_STEPS: u64 = 8;
/// Until this many steps have decoded, their time is not known, and the drafter is fed for at most so many streams.
const FIRST_DECODES: u64 = 4;
const FEW_STREAMS: usize = 8;
/// So few streams are always fed, since noise in the times of a few rows would cost them more than feeding does.
const LONE_STREAMS: usize = 2;
/// A round is expected to take at most this share of a step.
const USUAL_ROUND_COST: f64 = 0.15;

#[derive(Default)]
pub(super) struct Feeding {
    decodes: u64,
    steps_left: u64,
}

impl Feeding {
    /// Returns whether the last step was fed, so that draft tokens can follow its samples.
    pub fn is_on(&self) -> bool {
        self.steps_left > 0
    }
}

/// Returns the token that follows each of the span's positions, as far as there is one.
fn inputs<'a>(span: &Span, sequence: &SequenceView<'a>) -> impl Iterator<Item = u32> + use<'a> {
    let end = span.positions().end + 1;
    let sampled = span.draft_tokens().map_or(0, |drafts| drafts.len() + 1);
    let known = sequence.tokens.get(span.start + 1..(end - sampled).min(sequence.tokens.len())).unwrap_or_default();
    known.iter().copied().chain(std::iter::repeat_n(AWAITED, sampled))
}

impl LearnedDrafter {
    /// Sets the drafter's inputs in a step that has its draft tokens.
    pub(super) fn feed(&mut self, step: &mut Step, planning: &Planning) {
        let streams = planning.scheduler.expected_streams();
        let is_worthwhile = if self.feeding.decodes < FIRST_DECODES {
            streams <= FEW_STREAMS
        } else {
            streams <= LONE_STREAMS || self.would_pay(step, planning)
        };
        let Feeding { decodes, steps_left } = &mut self.feeding;
        let work = step.work();
        *decodes += u64::from(2 * work.logit_rows > work.rows);
        *steps_left = if is_worthwhile { LINGERING_STEPS } else { steps_left.saturating_sub(1) };
        // Attention leans on a text's first positions, so their block is always fed. That costs next to nothing.
        let end = if *steps_left > 0 { usize::MAX } else { planning.scheduler.capacity().block_size };
        for span in step.spans.iter_mut().filter(|span| span.start < end) {
            if let Some(sequence) = planning.scheduler.view(span.request) {
                span.drafter_inputs = inputs(span, &sequence).take(end - span.start).collect();
            }
        }
    }

    /// Returns whether a draft token for each request would pay once they all decode. Rates and costs are learnt only
    /// by drafting, so poor ones count as the usual ones.
    fn would_pay(&self, step: &Step, Planning { scheduler, times, .. }: &Planning) -> bool {
        let capacity = scheduler.capacity();
        let streams = scheduler.expected_streams().max(1);
        let len = step.spans.iter().map(|span| span.positions().end).sum::<usize>() / step.spans.len();
        let for_all = |work: Work| std::iter::repeat_n(work, streams).sum::<Work>();
        let decodes = for_all(Work::of_decode(len));
        let plain = times.seconds(decodes);
        let worth = seconds_per_token(decodes, times, capacity);
        let cost = (times.seconds(decodes + for_all(Work::of_draft(len))) - plain) / streams as f64;
        let waits = !capacity.runs_ahead;
        let is_greedy = scheduler.view(step.spans[0].request).is_some_and(|sequence| super::is_greedy(&sequence));
        let saving = self.rates.at(is_greedy, 0).saving(worth, cost, waits).max(USUAL_RATE * worth - cost);
        let round = self.round_seconds(0, streams, waits, times).min(USUAL_ROUND_COST * plain);
        streams < capacity.max_step_tokens && saving * streams as f64 - round >= FEEDING_COST * plain
    }
}
