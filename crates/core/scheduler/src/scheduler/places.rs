//! Who runs: a waiting sequence is admitted if it fits, and a running one is preempted when another needs its place or
//! its blocks.

use super::{Scheduler, sequence};
use crate::queue::Ticket;
use crate::sequence::Prefix;
use crate::status::Transition;
use crate::{Event, Pause};

impl Scheduler {
    /// Preempts requests of clients that have more running, until the first waiting request fits. One client's long
    /// requests thus cannot keep another client waiting.
    pub(super) fn even_out_places(&mut self) {
        let Some(first) = self.first_waiting().filter(|_| self.queue.has_several_clients()) else { return };
        while let Some(victim) = self.queue.overserved(&first, &self.running)
            && self.prefix_if_fits(first).is_none()
        {
            self.preempt(self.last_paused().unwrap_or(victim), &mut 0);
        }
    }

    /// Starts a request at index `next`, if it fits once those that are paused or that it outranks are preempted.
    pub(super) fn admit(&mut self, newcomer: Ticket, next: &mut usize) -> bool {
        loop {
            if let Some(prefix) = self.prefix_if_fits(newcomer) {
                self.start(newcomer, prefix, *next);
                return true;
            }
            let outranked = (*next..self.running.len()).rfind(|&index| newcomer.outranks(&self.running[index]));
            let Some(victim) = self.last_paused().or(outranked) else { return false };
            self.preempt(victim, next);
        }
    }

    /// Returns a request's cached prefix, if there is a place for the request and room for all its known tokens.
    pub(super) fn prefix_if_fits(&mut self, ticket: Ticket) -> Option<Prefix> {
        if self.running.len() >= self.config.max_running || !self.caches.states.can_start() {
            return None;
        }
        let sequence = sequence(&mut self.sequences, ticket.id);
        let prefix = sequence.cached_prefix(&self.caches);
        // A spare block for each running table keeps a newcomer from being preempted right after its prefill.
        let spare = if self.capacity.pools { 0 } else { self.running.len() * self.capacity.windows.len() };
        let blocks = &self.caches.blocks;
        (sequence.blocks_needed_from(&prefix, blocks) + spare <= blocks.available()).then_some(prefix)
    }

    fn start(&mut self, ticket: Ticket, prefix: Prefix, index: usize) {
        self.change(ticket.id, Transition::Start);
        self.queue.note_start(&ticket);
        self.running.insert(index, ticket);
        let sequence = sequence(&mut self.sequences, ticket.id);
        sequence.start_from(prefix, &mut self.caches);
        if !sequence.has_started {
            self.events.push((ticket.id, Event::Started { cached_tokens: sequence.computed() }));
        }
        if sequence.begin_import(&self.capacity) {
            self.events.push((ticket.id, Event::Importing { start: sequence.computed() }));
        }
        sequence.has_started = true;
    }

    /// Gives the request at `next` its blocks, preempting from the end as needed. Returns false if that reached the
    /// request itself. The first request fits alone, so it is never preempted here and there is always progress.
    pub(super) fn take_blocks(&mut self, ticket: Ticket, next: &mut usize) -> bool {
        loop {
            let sequence = sequence(&mut self.sequences, ticket.id);
            if sequence.try_take_blocks(&mut self.caches.blocks) {
                return true;
            }
            if self.preempt(self.last_paused().unwrap_or(self.running.len() - 1), next) == ticket {
                return false;
            }
        }
    }

    /// Returns the index of the last running request that is paused indefinitely. Such requests are preempted first.
    pub(super) fn last_paused(&self) -> Option<usize> {
        self.running.iter().rposition(|ticket| self.sequences[&ticket.id].status.pause() == Some(Pause::Indefinite))
    }

    /// Preempts the running request at `index`, and keeps `next` pointing at the same request.
    pub(super) fn preempt(&mut self, index: usize, next: &mut usize) -> Ticket {
        let ticket = self.running.remove(index);
        *next -= usize::from(index < *next);
        self.evict(ticket);
        self.preemptions += 1;
        ticket
    }

    /// Makes a request that has been taken out of `running` wait again.
    pub(super) fn evict(&mut self, ticket: Ticket) {
        sequence(&mut self.sequences, ticket.id).release(&mut self.caches);
        self.change(ticket.id, Transition::Evict);
    }
}
