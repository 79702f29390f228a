//! What the image encoder works on in each step.
//!
//! It takes one crop at a time, for the running sequence whose client has been served least, and works at most one
//! step's tokens ahead of that sequence. Its pieces get half of what decodes leave of a step before prefills have their
//! turn, and then all that those leave. So neither pictures nor text prompts can hold up the others.

use std::collections::HashSet;

use super::Scheduler;
use crate::Step;
use crate::budget::Budget;
use crate::queue::Ticket;
use crate::rows::RowsName;
use crate::sequence::Sequence;

impl Scheduler {
    /// Replaces the limit on the memory of the image encoder's rows.
    pub fn limit_row_bytes(&mut self, max_bytes: usize) {
        self.caches.rows.max_bytes = max_bytes;
    }

    /// Returns the *viewers*: the running sequences that have crops left to compute, and can go on by themselves.
    pub(super) fn viewers(&self) -> impl Iterator<Item = &Sequence> {
        let is_active = |sequence: &Sequence| sequence.status.pause().is_none() && !sequence.is_importing();
        self.running_sequences().filter(move |sequence| sequence.crops_left() > 0 && is_active(sequence))
    }

    fn upcoming(&self, viewer: &Sequence) -> impl Iterator<Item = RowsName> {
        viewer.upcoming_crops(self.capacity.max_step_tokens).map(|(name, _)| name)
    }

    /// Returns the viewers that need the encoder soon, in the order in which they get it.
    fn encoder_queue(&self) -> Vec<Ticket> {
        let needs_encoder = |viewer: &&Sequence| self.upcoming(viewer).any(|name| !self.caches.rows.is_planned(&name));
        let mut tickets = Vec::from_iter(self.viewers().filter(needs_encoder).map(|viewer| viewer.ticket));
        tickets.sort_by_key(|ticket| self.queue.turn(ticket));
        tickets
    }

    /// Plans the encoder's share of a step, unless a more urgent prompt may need all of it.
    pub(super) fn encode_first(&mut self, first_waiting: Option<Ticket>, budget: &mut Budget, step: &mut Step) {
        let Some(&first) = self.encoder_queue().first() else { return };
        let has_prefill = |sequence: &&Sequence| {
            sequence.status.pause().is_none()
                && !sequence.is_decoding()
                && sequence.may_compute()
                && sequence.ready_tokens(&self.caches.rows) > 0
        };
        let mut prompts = self.running_sequences().filter(has_prefill).map(|other| other.ticket).chain(first_waiting);
        if prompts.any(|prompt| prompt.outranks(&first)) {
            return;
        }
        drop(prompts);
        let decodes = self.running_sequences().filter(|sequence| sequence.is_decoding()).count();
        self.encode(budget, budget.tokens().saturating_sub(decodes).div_ceil(2), 0.5, step);
    }

    /// Plans at most `units` of the encoder's work, in at most `share` of the time that is left.
    pub(super) fn encode(&mut self, budget: &mut Budget, mut units: usize, share: f64, step: &mut Step) {
        while self.capacity.image_encoder.is_some() && units.min(budget.tokens()) > 0 {
            let queue = self.encoder_queue();
            let Some(owner) = self.choose_crop(&queue) else { return };
            // Whoever waits for the encoder lends its urgency to the crop in progress.
            let is_interactive = queue.iter().any(Ticket::is_interactive);
            let left = self.caches.rows.work_left();
            let taken = budget.take_for_encoder(left.min(units), share, is_interactive);
            if taken > 0 {
                self.caches.rows.plan_piece(taken, &mut step.encodings);
                self.queue.charge(&owner, taken);
            }
            if taken < left {
                return;
            }
            units -= taken;
        }
    }

    /// Keeps the crop in progress if anyone needs it, or else begins the next. Returns whose it is, or `None` if there
    /// is nothing to do or no room for the rows.
    fn choose_crop(&mut self, queue: &[Ticket]) -> Option<Ticket> {
        let rows = &self.caches.rows;
        let needs = |ticket: &&Ticket, name| self.upcoming(&self.sequences[&ticket.id]).any(|own| own == name);
        if let Some(owner) = rows.in_progress().and_then(|name| queue.iter().find(|ticket| needs(ticket, name))) {
            return Some(*owner);
        }
        let first = *queue.first()?;
        // Only rows that a viewer can use without the encoder are spared, so waiting for room always ends.
        let usable = |viewer| self.upcoming(viewer).take_while(|name| rows.is_planned(name));
        let spared =
            HashSet::from_iter(self.viewers().filter(|viewer| !first.outranks(&viewer.ticket)).flat_map(usable));
        let mut upcoming = self.sequences[&first.id].upcoming_crops(self.capacity.max_step_tokens);
        let (name, crop) = upcoming.find(|(name, _)| !rows.is_planned(name))?;
        self.caches.rows.try_begin(name, crop, &spared).then_some(first)
    }
}
