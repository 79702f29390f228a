//! The harness's draft tokens, and the tokens that a device fills in.

use flowrig_scheduler::*;

use crate::harness::Harness;

/// Does what a device does with awaited draft tokens, which are the last of a span and of its histories.
fn fill_in_drafts(span: &mut Span, drafts: &[u32]) {
    let histories = span.queries.iter_mut().filter_map(|query| match &mut query.want {
        Want::Sample(draw) => Some(&mut draw.history.tokens),
        Want::Score(_) => None,
    });
    for tokens in histories.chain([&mut span.tokens]) {
        tokens.iter_mut().filter(|token| **token == AWAITED).zip(drafts).for_each(|(token, &draft)| *token = draft);
    }
}

impl Harness {
    /// Does what a device does for a step that runs ahead.
    pub(super) fn fill_in_awaited_tokens(&mut self, outcome: &Outcome) {
        for span in self.in_flight.iter_mut().flat_map(|step| &mut step.spans) {
            let histories = span.queries.iter_mut().filter_map(|query| match &mut query.want {
                Want::Sample(draw) => draw.history.tokens.last_mut(),
                Want::Score(_) => None,
            });
            for awaited in histories.chain(span.tokens.last_mut()).filter(|token| **token == AWAITED) {
                let sampled = outcome.picks.iter().rfind(|pick| pick.request == span.request).unwrap();
                *awaited = sampled.token.as_ref().unwrap().id;
            }
        }
    }

    /// Adds draft tokens to a step, and returns the values of those that the scheduler has been given as awaited.
    pub(super) fn add_drafts(&mut self, step: &mut Step) -> Vec<(RequestId, Vec<u32>)> {
        let mut awaited = Vec::new();
        let mut room = self.capacity.max_step_tokens - step.token_count() - step.work().encoded;
        for span in step.spans.iter_mut().filter(|span| span.draft_tokens().is_some()) {
            let record = &self.records[&span.request];
            let mut tokens = record.context();
            for &is_right in self.drafts.iter().take(room) {
                tokens.push(record.next_token(&tokens) ^ u32::from(!is_right));
            }
            let mut drafts = tokens.split_off(span.positions().end);
            let awaits = self.capacity.runs_ahead && !self.scheduler.view(span.request).unwrap().needs_draft_values;
            // A learned drafter's rounds may go further than the tokens that get rows.
            let lent_end = span.positions().end + self.drafts.len();
            if let Some(tables) = awaits.then(|| self.scheduler.lend_blocks(span.request, lent_end)).flatten() {
                self.executor.write_ahead(&tables, span.positions().end..lent_end);
                self.loans += 1;
            }
            let given = if awaits { vec![AWAITED; drafts.len()] } else { drafts.clone() };
            let Some(rows) = self.scheduler.add_drafts(span.request, &given) else { continue };
            room -= rows.tokens.len();
            drafts.truncate(rows.tokens.len());
            span.append(rows);
            if awaits {
                fill_in_drafts(span, &drafts);
                self.awaited_drafts += drafts.len();
                awaited.push((span.request, drafts));
            }
        }
        self.check();
        awaited
    }
}
