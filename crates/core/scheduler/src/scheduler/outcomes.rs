//! Takes in what steps have computed, and turns it into events.

use super::Scheduler;
use crate::{Event, Finish, Outcome, Pick, RequestId};

impl Scheduler {
    /// Takes a request's samples out of an outcome before it is applied, so that a later step samples that token again.
    /// The request must have [`Request::may_retract`].
    pub fn retract(&mut self, id: RequestId, outcome: &mut Outcome) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            outcome.picks.retain(|pick| pick.request != id || sequence.is_in_prompt(pick.position));
            sequence.retract_sample(&mut self.caches);
        }
    }

    /// Takes in the outcome of the oldest step in flight.
    pub fn apply(&mut self, outcome: Outcome) {
        outcome.exports.into_iter().for_each(|(id, bytes)| self.deliver(id, bytes));
        outcome.encoded.into_iter().for_each(|(hash, rows)| self.caches.rows.fill(hash, rows));
        for (id, vector) in outcome.pooled {
            if self.sequences.contains_key(&id) {
                self.report(id, vector.map_or(Event::Finished(Finish::NotFinite), Event::Pooled));
            }
        }
        for (id, drafts) in outcome.drafts {
            if let Some(sequence) = self.sequences.get_mut(&id) {
                sequence.reveal_drafts(drafts);
            }
        }
        let mut picks = outcome.picks.into_iter().peekable();
        while let Some(Pick { request: id, position, token }) = picks.next() {
            let Some(sequence) = self.sequences.get_mut(&id) else { continue };
            if !sequence.accepts_answer(position) {
                continue;
            }
            match token {
                Err(_) => self.report(id, Event::Finished(Finish::NotFinite)),
                Ok(token) if sequence.is_in_prompt(position) => {
                    let is_done = sequence.ends_before(position + 1);
                    self.report(id, Event::Scored(token));
                    if is_done {
                        self.report(id, Event::Finished(Finish::Length));
                    }
                }
                // A draft token counts as accepted only if the sample after it is there. A grammar may have removed
                // that sample.
                Ok(token) if sequence.has_drafted(token.id) && picks.peek().is_some_and(|next| next.request == id) => {
                    sequence.accept_draft(token.id, &mut self.caches.blocks);
                    self.drafts.accepted += 1;
                    self.report(id, Event::Sampled(token, None));
                }
                Ok(token) => {
                    let finish = sequence.push(token.id, &mut self.caches);
                    self.report(id, Event::Sampled(token, finish));
                }
            }
        }
    }

    /// Records an event, and ends the request if the event is its last.
    pub(super) fn report(&mut self, id: RequestId, event: Event) {
        if event.finish().is_some()
            && let Some(mut sequence) = self.sequences.remove(&id)
        {
            sequence.release(&mut self.caches);
            if sequence.status.wait().is_none() {
                self.running.retain(|running| running.id != id);
            }
            self.unlist(sequence.ticket, sequence.status.wait());
        }
        self.events.push((id, event));
    }

    /// Returns what has happened since the last call, in order.
    pub fn take_events(&mut self) -> impl Iterator<Item = (RequestId, Event)> {
        self.events.drain(..)
    }
}
