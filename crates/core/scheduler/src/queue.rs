//! The queue of waiting requests. The client with the fewest tokens computed for it goes next, and each client's own
//! requests go by priority and age.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Claim, RequestId};

/// Of the requests that were submitted together, this many start before later arrivals have their turn.
const SIBLINGS_PER_ROUND: u32 = 16;

/// A request's place in its client's queue, which it keeps when it is preempted. Lower tickets go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket {
    priority: i64,
    /// Siblings are requests that were submitted together, such as the choices of one prompt. Later siblings get later
    /// rounds, so that a request with many choices does not hold up those after it.
    round: u64,
    arrival: u64,
    pub client: u32,
    pub id: RequestId,
}

impl Ticket {
    /// Returns the priority that counts between clients. A client may give way to others, but cannot jump ahead of
    /// them.
    fn shared_priority(&self) -> i64 {
        self.priority.max(0)
    }

    /// Returns whether the latency target applies to the request, which it does unless its priority is above zero.
    pub fn is_interactive(&self) -> bool {
        self.shared_priority() == 0
    }

    pub fn outranks(&self, other: &Self) -> bool {
        if self.client == other.client {
            self.priority < other.priority
        } else {
            self.shared_priority() < other.shared_priority()
        }
    }
}

#[derive(Default)]
struct Client {
    waiting: BTreeSet<Ticket>,
    served_tokens: u64,
    /// The highest round of a request that has started.
    round: u64,
}

#[derive(Default)]
pub(crate) struct Queue {
    clients: BTreeMap<u32, Client>,
    /// The served tokens of the client that last started a request. An idle client is raised to this, so that it cannot
    /// save up turns.
    served_floor: u64,
    arrivals: u64,
}

impl Queue {
    /// Makes a new request's ticket. A request that has begun on another worker has had its wait, and goes first.
    pub fn ticket(&mut self, id: RequestId, Claim { client, priority, sibling }: Claim, has_begun: bool) -> Ticket {
        self.arrivals += 1;
        let round = self.client(client).round + 1 + u64::from(sibling / SIBLINGS_PER_ROUND);
        Ticket { priority, round: if has_begun { 0 } else { round }, arrival: self.arrivals, client, id }
    }

    fn client(&mut self, client: u32) -> &mut Client {
        self.clients.entry(client).or_default()
    }

    pub fn insert(&mut self, ticket: Ticket) {
        let floor = self.served_floor;
        let client = self.client(ticket.client);
        if client.waiting.is_empty() {
            client.served_tokens = client.served_tokens.max(floor);
        }
        client.waiting.insert(ticket);
    }

    pub fn remove(&mut self, ticket: &Ticket) {
        self.client(ticket.client).waiting.remove(ticket);
    }

    pub fn first(&self) -> Option<Ticket> {
        let heads = self.clients.values().filter_map(|client| Some((client.waiting.first()?, client.served_tokens)));
        heads.min_by_key(|&(head, served)| (head.shared_priority(), served, head.arrival)).map(|(&head, _)| head)
    }

    /// Returns a key that orders running requests as [`first`](Self::first) orders waiting ones.
    pub fn turn(&self, ticket: &Ticket) -> (i64, u64, Ticket) {
        (ticket.shared_priority(), self.clients[&ticket.client].served_tokens, *ticket)
    }

    pub fn has_several_clients(&self) -> bool {
        self.clients.len() > 1
    }

    /// Returns the index of a running request that should make way for `waiting`. A request qualifies if it does not
    /// outrank `waiting`, and its client has been served more tokens and runs at least two more requests than the
    /// client of `waiting`. Of those, the last request of the client that runs the most is chosen.
    pub fn overserved(&self, waiting: &Ticket, running: &[Ticket]) -> Option<usize> {
        let served = |client| self.clients[&client].served_tokens;
        let mut counts = BTreeMap::<u32, usize>::new();
        running.iter().for_each(|ticket| *counts.entry(ticket.client).or_default() += 1);
        let least = counts.get(&waiting.client).unwrap_or(&0) + 2;
        let may_yield = |(_, ticket): &(usize, &Ticket)| {
            counts[&ticket.client] >= least
                && served(ticket.client) > served(waiting.client)
                && !ticket.outranks(waiting)
        };
        running
            .iter()
            .enumerate()
            .filter(may_yield)
            .max_by_key(|(_, ticket)| counts[&ticket.client])
            .map(|(index, _)| index)
    }

    pub fn note_start(&mut self, ticket: &Ticket) {
        let client = self.client(ticket.client);
        client.round = client.round.max(ticket.round);
        self.served_floor = client.served_tokens;
    }

    pub fn charge(&mut self, ticket: &Ticket, tokens: usize) {
        self.client(ticket.client).served_tokens += tokens as u64;
    }

    pub fn tickets(&self) -> impl Iterator<Item = &Ticket> {
        self.clients.values().flat_map(|client| &client.waiting)
    }
}
