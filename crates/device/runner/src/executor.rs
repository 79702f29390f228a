//! A runner as the scheduler sees it: steps go in, and outcomes come out.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;

use flowrig_device::{FIRST_ANSWER, Submission};
use flowrig_profile::Phase;
use flowrig_step::{
    AWAITED, Capacity, CropHash, Encoding, Executor, ExecutorError, Export, Import, Masks, Outcome, Pick, Query,
    RequestId, Span, Step, Want,
};

use crate::runner::Runner;

pub struct StepExecutor {
    runner: Runner,
    in_flight: VecDeque<InFlight>,
}

/// A step whose forward section has gone to the device.
struct InFlight {
    step: Step,
    /// So far, the outcome has only what the step exported.
    outcome: Outcome,
    /// This is `None` until the step's LM head and sampling have been submitted. They may be held back until `wait`,
    /// which brings the grammars' masks.
    submission: Option<Submission>,
}

fn queries(spans: &[Span]) -> impl Iterator<Item = (RequestId, &Query)> {
    spans.iter().flat_map(|span| span.queries.iter().map(|query| (span.request, query)))
}

/// When a step runs ahead, `AWAITED` stands for a token that `last` is still sampling. This replaces each in `next` by
/// the id that tells the device which of the samples of `last` to take.
fn resolve_awaited(next: &mut Step, last: &Step) -> Result<(), ExecutorError> {
    let answers: HashMap<_, _> = queries(&last.spans).map(|(request, _)| request).zip(FIRST_ANSWER..).collect();
    for Span { request, tokens, queries, .. } in &mut next.spans {
        let histories = queries.iter_mut().filter_map(|query| match &mut query.want {
            Want::Sample(draw) => draw.history.tokens.last_mut(),
            Want::Score(_) => None,
        });
        for token in histories.chain(tokens.last_mut()).filter(|token| **token == AWAITED) {
            *token = *answers.get(request).ok_or("a step awaits a token that is not being sampled")?;
        }
    }
    Ok(())
}

impl StepExecutor {
    pub fn new(runner: Runner) -> Self {
        Self { runner, in_flight: VecDeque::new() }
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
}

impl Executor for StepExecutor {
    fn capacity(&self) -> Capacity {
        self.runner.capacity.clone()
    }

    fn submit(&mut self, mut step: Step) -> Result<(), ExecutorError> {
        match self.in_flight.back() {
            _ if self.in_flight.len() < self.runner.capacity.steps_in_flight => {}
            Some(InFlight { step: last, submission: Some(_), .. }) if self.in_flight.len() == 1 => {
                resolve_awaited(&mut step, last)?;
            }
            _ => return Err("too many steps are in flight".into()),
        }
        step.imports.iter().try_for_each(|Import { entry, bytes }| self.runner.write_cache(*entry, bytes))?;
        let encoded = self.encode(&step.encodings)?;
        if !step.spans.is_empty() {
            self.runner.forward(&step.spans)?;
        }
        // Exports are read now, since the next step may reuse their blocks and slots.
        let read = |Export { request, entries }: &_| Ok((*request, self.runner.read_cache(entries)?.into()));
        let outcome = Outcome {
            encoded,
            exports: step.exports.iter().map(read).collect::<io::Result<_>>()?,
            ..Outcome::default()
        };
        let samples_now = self.runner.capacity.runs_ahead && !step.is_guided;
        let submission = samples_now.then(|| self.sample(&step.spans)).transpose()?;
        self.in_flight.push_back(InFlight { step, outcome, submission });
        Ok(())
    }

    fn wait(&mut self, masks: Masks) -> Result<Outcome, ExecutorError> {
        let InFlight { mut step, mut outcome, submission } =
            self.in_flight.pop_front().ok_or("no step is in flight")?;
        let submission = match submission {
            Some(_) if !masks.is_empty() => return Err("masks came for a step that was not guided".into()),
            Some(submission) => submission,
            None if self.runner.pooler.is_some() && !step.spans.is_empty() => {
                let (pooled, submission) = self.runner.pool(&step.spans)?;
                outcome.pooled = pooled;
                submission
            }
            None => {
                step.constrain(masks);
                self.sample(&step.spans)?
            }
        };
        let answers = self.runner.executable.wait(submission)?;
        let pick = |((request, query), token): ((_, &Query), _)| Pick { request, position: query.position, token };
        Ok(Outcome { picks: queries(&step.spans).zip(answers).map(pick).collect(), ..outcome })
    }
}
