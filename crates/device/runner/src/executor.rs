//! The decoder as the scheduler sees it: steps go in, and outcomes come out.

use std::collections::HashMap;
use std::io;

use flowrig_profile::Operation;
use flowrig_scheduler::{
    AWAITED, Capacity, Executor, ExecutorError, Export, Import, Masks, Outcome, Pick, Query, RequestId, Span, Step,
};

use crate::{Decoder, Device, FIRST_ANSWER};

pub(crate) struct Submitted<D: Device> {
    step: Step,
    /// With what it has exported.
    outcome: Outcome,
    /// `None` until its queries have gone to the device.
    ended: Option<D::Ended>,
}

fn queries(spans: &[Span]) -> impl Iterator<Item = (RequestId, &Query)> {
    spans.iter().flat_map(|span| span.queries.iter().map(|query| (span.request, query)))
}

/// Makes each token that `next` awaits name its answer in `last`.
fn name_awaited(next: &mut Step, last: &Step) -> Result<(), ExecutorError> {
    let answers: HashMap<_, _> = queries(&last.spans).map(|(request, _)| request).zip(FIRST_ANSWER..).collect();
    for Span { request, tokens, .. } in &mut next.spans {
        if let Some(token @ &mut AWAITED) = tokens.last_mut() {
            *token = *answers.get(request).ok_or("a step awaits a token that is not being drawn")?;
        }
    }
    Ok(())
}

impl<D: Device> Decoder<D> {
    fn ask(&mut self, spans: &[Span]) -> io::Result<D::Ended> {
        if spans.is_empty() {
            return self.device.end_step();
        }
        let (mut rows, mut first_row) = (Vec::new(), 0);
        for span in spans {
            rows.extend(span.queries.iter().map(|query| first_row + query.position - 1 - span.start));
            first_row += span.tokens.len();
        }
        let (queries, drawable) = (Vec::from_iter(queries(spans).map(|(_, query)| query)), self.drawable);
        self.conclude(&rows, &mut |device, logits, asked| {
            Operation::Sampling.time(|| device.answer(logits, &queries[asked], drawable));
            Ok(())
        })
    }
}

impl<D: Device> Executor for Decoder<D> {
    fn capacity(&self) -> Capacity {
        self.capacity.clone()
    }

    fn submit(&mut self, mut step: Step) -> Result<(), ExecutorError> {
        match self.submitted.back() {
            _ if self.submitted.len() < self.capacity.steps_in_flight => {}
            Some(Submitted { step: last, ended: Some(_), .. }) if self.submitted.len() == 1 => {
                name_awaited(&mut step, last)?;
            }
            _ => return Err("too many steps are in flight".into()),
        }
        if self.peers.is_some() && !(step.imports.is_empty() && step.exports.is_empty()) {
            return Err("ranks cannot import or export KV".into());
        }
        step.imports.iter().for_each(|Import { block, bytes }| self.device.write_block(&mut self.cache, *block, bytes));
        if !step.spans.is_empty() {
            self.forward(&step.spans)?;
        }
        // Now, since the next step may reuse these blocks.
        let read =
            |Export { request, blocks }: &_| Ok((*request, self.device.read_blocks(&self.cache, blocks)?.into()));
        let exports = step.exports.iter().map(read).collect::<io::Result<_>>()?;
        let ended = (self.capacity.runs_ahead && !step.is_guided).then(|| self.ask(&step.spans)).transpose()?;
        self.submitted.push_back(Submitted { step, outcome: Outcome { exports, ..Outcome::default() }, ended });
        Ok(())
    }

    fn wait(&mut self, masks: Masks) -> Result<Outcome, ExecutorError> {
        let Submitted { mut step, outcome, ended } = self.submitted.pop_front().ok_or("no step is in flight")?;
        let ended = match ended {
            Some(_) if !masks.is_empty() => return Err("masks came for a step that was not guided".into()),
            Some(ended) => ended,
            None => {
                step.constrain(masks);
                self.ask(&step.spans)?
            }
        };
        let pick = |((request, query), token): ((_, &Query), _)| Pick { request, position: query.position, token };
        Ok(Outcome { picks: queries(&step.spans).zip(self.device.wait(ended)?).map(pick).collect(), ..outcome })
    }
}
