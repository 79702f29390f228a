//! A runner as the scheduler sees it: steps go in, and outcomes come out.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;

use flowrig_device::{Answer, FIRST_ANSWER, Submission};
use flowrig_profile::Phase;
use flowrig_step::{
    Capacity, CropHash, Draft, DraftRound, Encoding, Executor, ExecutorError, Masks, Outcome, Pick, Query, RequestId,
    Span, Step, Want,
};

use crate::awaited::resolve_awaited;
use crate::drafter::{DraftAnswers, Drafting, Root};
use crate::runner::Runner;

pub struct StepExecutor {
    pub(crate) runner: Runner,
    pub(crate) drafting: Option<Drafting>,
    in_flight: VecDeque<InFlight>,
}

/// A step whose forward section has gone to the device.
struct InFlight {
    step: Step,
    /// So far, the outcome has only what the step encoded and exported.
    outcome: Outcome,
    /// This is `None` until the step's LM head and sampling have been submitted. They may be held back until `wait`,
    /// which brings the grammars' masks.
    sampling: Option<Sampling>,
    /// What the drafter has submitted before the step, which includes any awaited draft tokens.
    draft_answers: DraftAnswers,
    /// This is `None` until the drafter has been fed the step.
    roots: Option<Vec<Root>>,
}

struct Sampling {
    submission: Submission,
    /// The id that stands for the answer to the step's first query.
    first_id: u32,
}

fn queries(spans: &[Span]) -> impl Iterator<Item = (RequestId, &Query)> {
    spans.iter().flat_map(|span| span.queries.iter().map(|query| (span.request, query)))
}

/// Returns the values of the awaited draft tokens of `spans`, and puts them in the places of their ids.
fn reveal_drafts(spans: &mut [Span], answers: &DraftAnswers) -> Vec<(RequestId, Vec<u32>)> {
    let reveal = |span: &mut Span| {
        let ids = span.draft_tokens().filter(|ids| ids.first() >= Some(&FIRST_ANSWER))?;
        let values = Vec::from_iter(ids.iter().map_while(|&id| Some(answers.get(id)?.as_ref().ok()?.id)));
        let first = span.tokens.len() - ids.len();
        span.tokens[first..][..values.len()].copy_from_slice(&values);
        Some((span.request, values))
    };
    spans.iter_mut().filter_map(reveal).collect()
}

/// Returns for each request that has sampled the position after its last sample that counts.
fn accepted_ends(spans: &[Span], mut answers: &[Answer]) -> HashMap<RequestId, usize> {
    let end = |span: &Span| {
        let own = answers.split_off(..span.queries.len()).expect("each query has an answer");
        let mut samples = span.queries.iter().zip(own).filter(|(query, _)| matches!(query.want, Want::Sample(_)));
        let is_drafted = |(query, answer): &(&Query, &Answer)| {
            answer.as_ref().is_ok_and(|token| span.tokens.get(query.position - span.start) == Some(&token.id))
        };
        let (last, _) = samples.clone().find(|sample| !is_drafted(sample)).or(samples.next_back())?;
        Some((span.request, last.position + 1))
    };
    spans.iter().filter_map(end).collect()
}

impl StepExecutor {
    pub fn new(runner: Runner) -> Self {
        Self { drafting: Drafting::of(&runner), runner, in_flight: VecDeque::new() }
    }

    /// Has the tower do its pieces, and returns the rows of the crops that it finishes.
    fn encode(&mut self, encodings: &[Encoding]) -> io::Result<Vec<(CropHash, Arc<[f32]>)>> {
        let mut encoded = Vec::new();
        for encoding in encodings {
            let tower = self.runner.tower.as_mut().ok_or_else(|| io::Error::other("the model has no image encoder"))?;
            encoded.extend(tower.encode(encoding)?.map(|rows| (encoding.crop.hash, rows)));
        }
        Ok(encoded)
    }

    /// Runs the head on the rows that have queries, and has the device answer those.
    fn sample(&mut self, spans: &[Span]) -> io::Result<Submission> {
        if spans.is_empty() {
            return self.runner.executable.submit();
        }
        let mut rows = Vec::new();
        let mut first_row = 0;
        for span in spans {
            rows.extend(span.queries.iter().map(|query| first_row + query.position - 1 - span.start));
            first_row += span.tokens.len();
        }
        let queries = Vec::from_iter(queries(spans).map(|(_, query)| query));
        let tokenizer_len = self.runner.tokenizer_len;
        self.runner.head(&rows, &mut |executable, logits, asked| {
            Phase::Sampling.time(|| executable.sample(logits, &queries[asked], tokenizer_len));
            Ok(())
        })
    }

    /// Submits all that follows a step's forward section, up to the drafter's first round, without waiting for any of
    /// it.
    fn sample_ahead(&mut self, flight: &mut InFlight) -> io::Result<()> {
        let spans = &flight.step.spans;
        let first_id = self.runner.executable.next_answer_id();
        flight.sampling = Some(Sampling { submission: self.sample(spans)?, first_id });
        if let Some(drafting) = &mut self.drafting {
            let _timer = Phase::Drafting.span();
            let samples = Vec::from_iter((first_id..).take(queries(spans).count()));
            let mut roots = drafting.feed(&mut self.runner, spans, &samples)?;
            drafting.draft_early(&mut self.runner, &mut roots)?;
            drafting.answers.submit(self.runner.executable())?;
            flight.roots = Some(roots);
            self.export(&flight.step.exports, &mut flight.outcome)?;
        }
        Ok(())
    }

    /// Feeds the drafter if that is still to do, and starts a chain from each sequence's last accepted row.
    fn start_chains(&mut self, flight: &mut InFlight, answers: &[Answer]) -> io::Result<()> {
        let Some(drafting) = &mut self.drafting else { return Ok(()) };
        let _timer = Phase::Drafting.span();
        let InFlight { step, outcome, draft_answers, roots, .. } = flight;
        // The device has finished these, since they came before the step.
        draft_answers.wait(self.runner.executable())?;
        outcome.drafts = reveal_drafts(&mut step.spans, draft_answers);
        let ends = accepted_ends(&step.spans, answers);
        let is_fed = roots.is_some();
        let roots = match roots.take() {
            Some(roots) => roots,
            None => {
                for span in &mut step.spans {
                    // The rows after a rejected draft token are of no use.
                    span.drafter_inputs
                        .truncate(ends.get(&span.request).map_or(usize::MAX, |end| end - 1 - span.start));
                }
                let samples = Vec::from_iter(answers.iter().map(|answer| answer.as_ref().map_or(0, |token| token.id)));
                drafting.feed(&mut self.runner, &step.spans, &samples)?
            }
        };
        drafting.answers.submit(self.runner.executable())?;
        // A later step's forward section overwrites the rows that chains start from.
        let is_latest = self.in_flight.is_empty();
        drafting.start_chains(roots.into_iter().filter(|root| is_latest && ends[&root.request] == root.position));
        if is_fed { Ok(()) } else { self.export(&step.exports, outcome) }
    }
}

impl Executor for StepExecutor {
    fn capacity(&self) -> Capacity {
        self.transfer_capacity()
    }

    fn submit(&mut self, mut step: Step) -> Result<(), ExecutorError> {
        match (self.in_flight.back(), &self.drafting) {
            (None, Some(drafting)) => resolve_awaited(&mut step.spans, |request| drafting.drafts(request))?,
            _ if self.in_flight.len() < self.runner.capacity.steps_in_flight => {}
            (Some(InFlight { step: last, sampling: Some(sampling), .. }), _) if self.in_flight.len() == 1 => {
                let requests = queries(&last.spans).map(|(request, _)| request);
                let ids: HashMap<_, _> = requests.zip(sampling.first_id..).collect();
                resolve_awaited(&mut step.spans, |request| ids.get(&request).map_or(&[], std::slice::from_ref))?;
            }
            _ => return Err("too many steps are in flight".into()),
        }
        let mut draft_answers = DraftAnswers::default();
        if let Some(drafting) = &mut self.drafting {
            // The device runs the drafter's rounds while the host records the step.
            drafting.answers.submit(self.runner.executable())?;
            drafting.start_chains([]);
            draft_answers = std::mem::take(&mut drafting.answers);
        }
        step.imports.iter().try_for_each(|import| self.import(import))?;
        let mut outcome = Outcome { encoded: self.encode(&step.encodings)?, ..Outcome::default() };
        if !step.spans.is_empty() {
            self.runner.forward(&step.spans)?;
        }
        // Exports are read now, since the next step may reuse their blocks and slots. A drafter has to be fed before,
        // and always is before the next step.
        if self.drafting.is_none() {
            self.export(&step.exports, &mut outcome)?;
        }
        let mut flight = InFlight { step, outcome, sampling: None, draft_answers, roots: None };
        if self.runner.capacity.runs_ahead && !flight.step.is_guided {
            self.sample_ahead(&mut flight)?;
        }
        self.in_flight.push_back(flight);
        Ok(())
    }

    fn wait(&mut self, masks: Masks) -> Result<Outcome, ExecutorError> {
        let mut flight = self.in_flight.pop_front().ok_or("no step is in flight")?;
        let submission = match flight.sampling.take() {
            Some(_) if !masks.is_empty() => return Err("masks came for a step that was not guided".into()),
            Some(Sampling { submission, .. }) => submission,
            None if self.runner.pooler.is_some() && !flight.step.spans.is_empty() => {
                let (pooled, submission) = self.runner.pool(&flight.step.spans)?;
                flight.outcome.pooled = pooled;
                submission
            }
            None => {
                flight.step.constrain(masks);
                self.sample(&flight.step.spans)?
            }
        };
        let answers = self.runner.executable.wait(submission)?;
        self.start_chains(&mut flight, &answers)?;
        let pick = |((request, query), token): ((_, &Query), _)| Pick { request, position: query.position, token };
        Ok(Outcome { picks: queries(&flight.step.spans).zip(answers).map(pick).collect(), ..flight.outcome })
    }

    fn draft(&mut self, round: &DraftRound) -> Result<Vec<Option<Draft>>, ExecutorError> {
        let drafting = self.drafting.as_mut().ok_or("the model has no learned drafter")?;
        if !round.waits && !self.runner.capacity.runs_ahead {
            return Err("draft tokens have to be waited for, since this executor does not run ahead".into());
        }
        Ok(drafting.round(&mut self.runner, round)?)
    }
}
