//! When a sequence with crops starts, and how long its spans are.
//!
//! A span ends before the first crop that has no rows yet, and later requests pass the sequence meanwhile. If a crop's
//! tokens attend to each other in both directions, a span has all that is left of the crop or none of it.

use super::{Scheduler, sequence};
use crate::budget::Budget;
use crate::queue::Ticket;
use crate::sequence::{CropId, Sequence};
use crate::{RequestId, Step};

/// What the scheduler remembers of crops from one step to the next.
#[derive(Default)]
pub(super) struct CropTurns {
    /// The last step had too few tokens left for this request's crop, so the next sets them aside first.
    owed: Option<RequestId>,
    /// The running sequences' uncomputed crops when the deferred requests were last looked at.
    crops_left: usize,
}

/// What a waiting request needs to know of a running sequence with crops left.
pub(super) struct Viewer {
    ticket: Ticket,
    len: usize,
    next_crop: Option<CropId>,
    lacks_rows: bool,
}

impl Scheduler {
    /// Returns whether a request should wait outside the queue. It does if a running sequence is about to compute one
    /// of its crops, which it will then find in the prefix cache. It also does if it needs the encoder, while its
    /// client's requests that wait for that have half of the places or of the cache, since text needs the rest.
    pub(super) fn would_wait_for_crops(&mut self, ticket: Ticket, viewers: &mut Option<Vec<Viewer>>) -> bool {
        let describe = |viewer: &Sequence| Viewer {
            ticket: viewer.ticket,
            len: viewer.len(),
            next_crop: viewer.next_crop(),
            lacks_rows: viewer.lacks_rows(&self.caches.rows),
        };
        let viewers = viewers.get_or_insert_with(|| self.viewers().map(describe).collect());
        let ahead = || viewers.iter().filter(|viewer| !ticket.outranks(&viewer.ticket));
        let waiting = sequence(&mut self.sequences, ticket.id);
        if self.config.prefix_caching && ahead().filter_map(|viewer| viewer.next_crop).any(|id| waiting.has_crop(id)) {
            return true;
        }
        let own = || ahead().filter(|viewer| viewer.lacks_rows && viewer.ticket.client == ticket.client);
        let count = own().count();
        let tokens = own().map(|viewer| viewer.len).sum::<usize>() + waiting.len();
        let places = self.config.max_running.min(self.caches.states.max_starting());
        let has_room = count == 0 || count < places / 2 && tokens <= self.capacity.max_tokens() / 2;
        !has_room && waiting.would_lack_rows(&self.caches)
    }

    /// Returns whether the requests that were deferred for crops may be able to start by now.
    pub(super) fn have_crops_moved_on(&mut self) -> bool {
        if self.capacity.image_encoder.is_none()
            || !self.deferred.iter().any(|ticket| self.sequences[&ticket.id].has_crops())
        {
            return false;
        }
        let left = self.viewers().map(Sequence::crops_left).sum();
        std::mem::replace(&mut self.crop_turns.crops_left, left) != left || left == 0
    }

    /// Takes from a step's budget, before any span does, the tokens for a crop that is owed and the encoder's share.
    pub(super) fn give_crops_a_head_start(&mut self, waiting: Option<Ticket>, budget: &mut Budget, step: &mut Step) {
        if self.capacity.image_encoder.is_none() {
            return;
        }
        let owed = self.crop_turns.owed.take();
        if let Some(viewer) = self.viewers().find(|viewer| Some(viewer.ticket.id) == owed) {
            budget.keep(viewer.ticket.id, viewer.rest_of_crop());
        }
        self.encode_first(waiting, budget, step);
    }

    /// Chooses and charges the length of the next span of the running sequence at `index`, whose prompt has crops.
    pub(super) fn spend_on_crops(&mut self, index: usize, budget: &mut Budget) -> usize {
        let ticket = self.running[index];
        let current = &self.sequences[&ticket.id];
        let is_owed = budget.release_kept(ticket.id);
        let ready = current.ready_tokens(&self.caches.rows);
        if ready == 0 {
            return 0;
        }
        let has_passed = |other: &&Ticket| !ticket.outranks(other) && self.sequences[&other.id].is_decoding();
        let spare = budget.tokens().saturating_sub(self.running[index..].iter().filter(has_passed).count());
        let offered = budget.offer(current).min(ready);
        let mut tokens = offered.min(spare);
        if self.capacity.image_encoder.is_some_and(|encoder| encoder.is_bidirectional) {
            tokens = current.without_partial_crop(tokens);
            let rest = current.rest_of_crop();
            // A crop cannot be cut to fit the latency target, which thus gives way unless the request is a backlog.
            let may_stretch = ticket.is_interactive() || !budget.has_target();
            if tokens == 0 && (is_owed && rest <= budget.tokens() || may_stretch && offered > 0 && rest <= spare) {
                tokens = rest;
            } else if tokens == 0 && may_stretch && !self.running.iter().any(|other| other.outranks(&ticket)) {
                self.crop_turns.owed.get_or_insert(ticket.id);
            }
        }
        budget.spend(current, tokens, ready);
        tokens
    }
}
