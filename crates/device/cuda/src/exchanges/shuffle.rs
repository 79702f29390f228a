//! The all-to-all of expert parallelism, modelled on FUSCO: a row goes once to each rank that holds any of its experts,
//! and returns from there as one sum.
//!
//! NCCL must know the size of each transfer, so the host has to wait for the router. Only large steps repay that. In
//! the others, every rank routes all rows and the terms are summed, which gives the same bits: a rank's term is zero
//! for a row that has none of its experts.

use std::io;
use std::ops::Range;

use flowrig_program::{Exchange, Experts, Operation, Program, Project, Store};
use tracing::debug;

use super::kernels::Terms;
use super::stage::{Stage, receive_rows, rows_in, send_rows};
use crate::driver::Transfer;
use crate::experts::Router;
use crate::fusion::Fusion;
use crate::linear::Products;
use crate::model::Model;
use crate::stream::Stream;

/// Two sums in shares move each row four times for each other rank. A shuffle replaces two of those by moves that
/// happen only with the chance that the row has an expert there. Up to this chance, it saves an eighth or more.
const MAX_CHANCE: f64 = 0.75;

/// Says whether a shuffle moves fewer rows than the sums that it replaces. It starts from rows that a sum has just
/// scattered, and so is not for layers with a shared expert, for which every rank needs all rows anyway.
pub(super) fn saves_traffic(program: &Program) -> bool {
    let saves = |next: &[Operation]| {
        let [Operation::Exchange(Exchange::FinishSum { output, .. }), Operation::Exchange(spread), ..] = next else {
            return false;
        };
        let Exchange::SpreadExperts { operations, .. } = spread else { return false };
        let Operation::Experts(experts) = &operations[1] else { return false };
        let routing = program.mixtures[experts.mixture].routing;
        experts.input == *output && chance(routing.experts, routing.chosen, program.layout.tensor) <= MAX_CHANCE
    };
    let scatters = |own: &Operation| matches!(own, Operation::Exchange(Exchange::StartSum { scatters: true, .. }));
    [&program.forward, &program.head].iter().all(|section| section.split(scatters).skip(1).all(saves))
}

/// Returns the chance that a row has an expert on a given rank, if all experts are equally likely.
fn chance(experts: usize, chosen: usize, parts: usize) -> f64 {
    let elsewhere = experts as f64 * (1.0 - 1.0 / parts as f64);
    1.0 - (0..chosen).map(|taken| (elsewhere - taken as f64).max(0.0) / (experts - taken) as f64).product::<f64>()
}

/// The parts of an executable that run a mixture of experts.
pub(crate) struct Mixer<'a> {
    pub products: &'a mut Products,
    pub router: &'a Router,
}

pub(super) struct Shuffle<'a> {
    pub stage: &'a Stage,
    pub model: &'a Model,
    pub router: &'a Project,
    pub experts: &'a Experts,
    /// The part that holds each expert.
    pub owners: &'a [usize],
}

impl Shuffle<'_> {
    /// Computes this rank's term of some rows.
    pub fn mix(&self, stream: &mut Stream, mixer: &mut Mixer, rows: Range<usize>) {
        mixer.products.project(stream, self.model, self.router, rows.clone(), Fusion::default());
        mixer.router.mix(stream, self.model, mixer.products, self.experts, rows);
    }

    /// Adds the experts' outputs to `rows`, of which each rank has only its share before, and all afterwards.
    pub fn run(&self, stream: &mut Stream, mixer: &mut Mixer, rows: Range<usize>) -> io::Result<()> {
        let stage = self.stage;
        let [hidden, term] = [self.experts.input, self.experts.output].map(|id| &self.model.buffers[id]);
        let own = stage.share(stage.part, &rows);
        let bound = self.route(stream, mixer, own.clone())?;
        let leaving = consecutive(0, bound.iter().map(Vec::len));
        let arriving = self.expect(&bound, &own)?;

        let listed = Vec::from_iter(bound.iter().flatten().map(|&row| row as i32));
        debug!("a shuffle sends {} rows in place of {}", listed.len(), own.len() * (stage.parts() - 1));
        let sent = Terms::single(hidden.row(own.start), stream.list(&listed));
        stage.kernels.sum(stream, sent, hidden, listed.len(), stage.outbox.address, Store::Overwrite);
        let dispatch = |(part, rank): (usize, usize)| {
            let (address, bytes) = rows_in(&stage.outbox, leaving[part].clone(), hidden.columns);
            [Transfer::send(rank, address, bytes), receive_rows(rank, hidden, arriving[part].clone())]
        };
        stage.transfer(stream, stage.others().flat_map(dispatch).collect());

        // Routing the rows again costs less than sending their picks, and gives the same.
        self.mix(stream, mixer, arriving[0].start..arriving[stage.parts() - 1].end);
        let combine = |(part, rank): (usize, usize)| {
            let (address, bytes) = rows_in(&stage.inbox, leaving[part].clone(), term.columns);
            [send_rows(rank, term, arriving[part].clone()), Transfer::receive(rank, address, bytes)]
        };
        stage.transfer(stream, stage.others().flat_map(combine).collect());

        let mut places = vec![-1; own.len() * stage.parts()];
        for (part, rows) in bound.iter().enumerate() {
            for (row, place) in rows.iter().zip(leaving[part].clone()) {
                places[row * stage.parts() + part] = place as i32;
            }
        }
        let terms = stage.terms(term.row(own.start), stream.list(&places));
        stage.kernels.sum(stream, terms, hidden, own.len(), hidden.row(own.start), Store::Add);
        stage.gather_shares(stream, hidden, &rows);
        Ok(())
    }

    /// Returns for each other part which rows have picked an expert there, counted from the start of `own`.
    fn route(&self, stream: &mut Stream, mixer: &mut Mixer, own: Range<usize>) -> io::Result<Vec<Vec<usize>>> {
        mixer.products.project(stream, self.model, self.router, own.clone(), Fusion::default());
        let picks = mixer.router.read_picks(stream, self.model, self.experts, own.clone())?;
        let mut bound = vec![Vec::new(); self.stage.parts()];
        for (row, picks) in picks.chunks(picks.len() / own.len()).enumerate() {
            for part in picks.iter().map(|&expert| self.owners[expert as usize]) {
                if part != self.stage.part && bound[part].last() != Some(&row) {
                    bound[part].push(row);
                }
            }
        }
        Ok(bound)
    }

    /// Learns how many rows each part sends here, and returns the rows of the residual stream that they land in. These
    /// adjoin the rank's own share on both sides, so the experts run on one range, with no copy.
    fn expect(&self, bound: &[Vec<usize>], own: &Range<usize>) -> io::Result<Vec<Range<usize>>> {
        let Stage { hosts, ranks, part, .. } = self.stage;
        let counts = Vec::from_iter(bound.iter().map(Vec::len));
        let all = hosts.share(ranks.clone(), bytemuck::cast_slice(&counts))?;
        let all = Vec::from_iter(all.chunks(size_of::<usize>()).map(bytemuck::pod_read_unaligned::<usize>));
        let mut lens = Vec::from_iter(all.chunks(counts.len()).map(|counts| counts[*part]));
        lens[*part] = own.len();
        Ok(consecutive(own.start - lens[..*part].iter().sum::<usize>(), lens.into_iter()))
    }
}

/// Returns ranges of these lengths that follow each other from `start` on.
fn consecutive(start: usize, lens: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    lens.scan(start, |end, len| Some(std::mem::replace(end, *end + len)..*end)).collect()
}
