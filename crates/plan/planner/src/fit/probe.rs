//! A *probe* gives a simulated figure, such as the mean TTFT, as a function of the cost model's constants, so that a
//! fit needs no simulation in its loop.
//!
//! With clients that wait for their replies, which steps run hardly depends on how long they take. So one run tells how
//! much each kind of step adds to the figure, and other constants only stretch those parts.

use std::collections::BTreeMap;

use crate::batch::Batch;
use crate::cost::CostModel;
use crate::{Constant, Constants, Replica, Run, Workload};

/// A kind of step that makes up less than this share of a figure is left out.
const LEAST_SHARE: f64 = 0.004;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Figure {
    MeanTtft,
    MeanTpot,
    Duration,
}

impl Figure {
    /// Returns the intervals of time that the figure sums, each as its start, its end and its weight.
    fn parts(self, run: &Run, workload: &Workload) -> Vec<(f64, f64, f64)> {
        let served =
            run.timings.iter().zip(&workload.calls).filter_map(|(timing, call)| Some((timing.first?, timing, call)));
        let parts = match self {
            Self::Duration => vec![(0.0, run.seconds(), 1.0)],
            Self::MeanTtft => Vec::from_iter(served.map(|(first, timing, _)| (timing.received, first, 1.0))),
            Self::MeanTpot => Vec::from_iter(
                served
                    .filter(|(.., call)| call.output > 1)
                    .map(|(first, timing, call)| (first, timing.last, f64::from(call.output - 1).recip())),
            ),
        };
        parts.iter().map(|&(start, end, weight)| (start, end, weight / parts.len() as f64)).collect()
    }
}

/// Tells how much of a figure has accrued by any time. An entry is a time, the total by then, and the rate from then
/// on.
struct Accrual(Vec<(f64, f64, f64)>);

impl Accrual {
    fn new(parts: &[(f64, f64, f64)]) -> Self {
        let mut changes =
            Vec::from_iter(parts.iter().flat_map(|&(start, end, weight)| [(start, weight), (end, -weight)]));
        changes.sort_by(|one, other| one.0.total_cmp(&other.0));
        let next = |(since, total, rate): &mut (f64, f64, f64), (time, change): (f64, f64)| {
            (*total, *since, *rate) = (*total + *rate * (time - *since), time, *rate + change);
            Some((time, *total, *rate))
        };
        Self(changes.into_iter().scan((0.0, 0.0, 0.0), next).collect())
    }

    fn by(&self, time: f64) -> f64 {
        let last = self.0[..self.0.partition_point(|&(since, ..)| since <= time)].last();
        last.map_or(0.0, |&(since, total, rate)| total + rate * (time - since))
    }
}

/// Describes a length of time as a list of typical steps, each with the number of times that it occurs.
#[derive(Clone, Debug, Default)]
struct Steps(Vec<(Batch, f64)>);

impl Steps {
    fn of(figure: Figure, run: &Run, workload: &Workload, replica: &Replica) -> Self {
        let accrual = Accrual::new(&figure.parts(run, workload));
        let mut kinds = BTreeMap::<_, (Batch, f64)>::new();
        for logged in run.steps.iter().filter(|logged| logged.batch.rows > 0.0) {
            let Batch { rows, prefill_rows, logit_rows, .. } = logged.batch;
            let kind =
                kinds.entry((prefill_rows > 0.0, (1.5 * rows.log2()) as u8, (logit_rows + 1.0).log2() as u8 / 2));
            let kind = kind.or_default();
            let seconds = accrual.by(logged.end) - accrual.by(logged.start);
            let count = seconds.max(0.0) / replica.seconds(&logged.batch);
            *kind = (kind.0 + logged.batch * count, kind.1 + count);
        }
        let kinds = kinds.into_values().filter(|(_, count)| *count > 0.0);
        let mut steps = Self(kinds.map(|(sum, count)| (sum * count.recip(), count)).collect());
        let all = steps.seconds(&replica.cost, &replica.constants);
        steps.0.retain(|(batch, count)| count * replica.seconds(batch) >= LEAST_SHARE * all);
        steps.lasting(accrual.by(run.seconds()), replica)
    }

    fn lasting(mut self, seconds: f64, replica: &Replica) -> Self {
        let scale = seconds / self.seconds(&replica.cost, &replica.constants);
        self.0.iter_mut().for_each(|(_, count)| *count *= scale);
        self
    }

    fn seconds(&self, cost: &CostModel, constants: &Constants) -> f64 {
        self.0.iter().map(|(batch, count)| count * cost.seconds(constants, batch)).sum()
    }
}

#[derive(Clone, Debug)]
pub struct Probe {
    cost: CostModel,
    steps: Steps,
    /// A time to the first token includes the request's delay, which depends on the mean prompt and the mean decode
    /// step.
    delay: Option<(f64, Steps)>,
}

impl Probe {
    /// `run` must have logged its steps, on `replica` alone. Returns `None` if it has no such figure.
    pub fn new(figure: Figure, run: &Run, workload: &Workload, replica: &Replica) -> Option<Self> {
        let steps = Steps::of(figure, run, workload, replica);
        let count = workload.calls.len() as f64;
        let delay = (figure == Figure::MeanTtft).then(|| {
            let input = workload.calls.iter().map(|call| f64::from(call.input)).sum::<f64>() / count;
            let delay = run.timings.iter().map(|timing| timing.received - timing.sent).sum::<f64>() / count;
            let decode_step =
                (delay - Replica::delay(&replica.constants, input, 0.0)) / replica.constants[Constant::RequestSteps];
            let mut streams = Steps::of(Figure::MeanTpot, run, workload, replica);
            streams.0.retain(|(batch, _)| batch.prefill_rows == 0.0);
            (input, streams.lasting(decode_step.max(0.0), replica))
        });
        (!steps.0.is_empty()).then(|| Self { cost: replica.cost.clone(), steps, delay })
    }

    /// Returns the figure for these constants. With those of the run, it is the figure that the run had.
    pub fn seconds(&self, constants: &Constants) -> f64 {
        let delay = |(input, decode_step): &(f64, Steps)| {
            Replica::delay(constants, *input, decode_step.seconds(&self.cost, constants))
        };
        self.steps.seconds(&self.cost, constants) + self.delay.as_ref().map_or(0.0, delay)
    }
}
