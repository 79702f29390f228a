//! Starts a [`Job`] (one request of any API), and turns the tokens that the engine reports into text, thoughts and tool
//! calls. Nothing here knows a wire format.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use flowrig_engine::{Generation, Report};
use flowrig_protocol::admission::{Permit, Usage};
use flowrig_protocol::cluster::{Halt, Mark};
use flowrig_protocol::{ApiError, Caller, REQUEST_LOG, unix_time};
use flowrig_scheduler::{Event, Finish, Token};
use flowrig_text::{OutputText, Part, Parts, ReplyParser};
use tokio::task::JoinSet;
use tracing::Instrument;

use crate::error::{bad_marks, from_failure, not_finite};
use crate::job::Submission;
use crate::metrics::Timeline;
use crate::model::Prompt;
use crate::receipts::Receipt;
use crate::repetition::Detector;
use crate::{Job, ServedModel, Service};

/// Why a choice has ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    /// The model has written one of its own end tokens.
    EndToken,
    /// The choice has stopped, in whichever way, after a complete tool call.
    Calls,
    StopToken(u32),
    StopString(String),
    Length,
    /// The request's `repetition_detection` has found a pattern.
    Repetition,
}

impl Ending {
    /// Returns whether the reply was ended by a limit, and not by anything that it says.
    fn is_cut(&self) -> bool {
        matches!(self, Self::Length | Self::Repetition)
    }
}

/// What one token adds to one choice. A reply that is not streamed is the sum of the same deltas.
#[derive(Debug, Default)]
pub struct Delta {
    pub parts: Parts,
    /// This is set in a choice's last delta.
    pub ending: Option<Ending>,
    pub(crate) choice: usize,
    pub(crate) is_first: bool,
    /// The first delta of a job that echoes or scores its prompt has the prompt's tokens.
    pub(crate) prompt: Vec<Token>,
    pub(crate) tokens: Vec<Token>,
    /// This records the token for a router, so that another worker can make the same delta again after a failover.
    pub(crate) mark: Mark,
}

impl Delta {
    /// Returns whether writing its logprobs on a thread that serves HTTP would hold up other streams.
    pub(crate) fn is_large(&self) -> bool {
        let logprobs = self.prompt.iter().chain(&self.tokens).filter_map(|token| token.logprobs.as_ref());
        logprobs.map(|logprobs| 1 + logprobs.top.len()).sum::<usize>() > 1000
    }

    pub(crate) fn append(&mut self, next: Self) {
        self.parts.append(next.parts);
        self.tokens.extend(next.tokens);
        self.ending = next.ending;
    }
}

/// Sums the deltas of each choice.
#[derive(Default)]
pub(crate) struct Gathered(BTreeMap<usize, Delta>);

impl Gathered {
    pub fn add(&mut self, delta: Delta) {
        match self.0.entry(delta.choice) {
            Entry::Vacant(entry) => drop(entry.insert(delta)),
            Entry::Occupied(entry) => entry.into_mut().append(delta),
        }
    }

    pub fn into_choices(self) -> Vec<Delta> {
        self.0.into_values().collect()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TokenCounts {
    pub prompt: usize,
    pub cached: usize,
    pub output: usize,
    /// This many of the output tokens were part of a thought.
    pub reasoning: usize,
}

struct Choice {
    text: OutputText,
    parser: ReplyParser,
    repetition: Option<Detector>,
    /// These are the prompt's tokens with their logprobs, which wait for the first delta.
    scored: Vec<Token>,
    timeline: Timeline,
    has_begun: bool,
    has_ended: bool,
}

/// A running job, which is cancelled when this is dropped.
pub struct Output {
    service: Arc<Service>,
    generation: Generation,
    choices: Vec<Choice>,
    caller: Caller,
    /// The log gets this when the output is dropped.
    outcome: &'static str,
    _permit: Permit,
    /// These tasks fetch KV from a prefill worker, and are aborted with the job.
    imports: JoinSet<()>,
    /// A reply has this if it goes to a router.
    pub(crate) receipt: Option<Receipt>,
    pub(crate) job: Job,
    pub(crate) usage: TokenCounts,
    pub(crate) id: String,
    pub(crate) created: u64,
}

impl Output {
    /// Submits a job to the engine. This blocks for as long as its grammar and its pictures take.
    pub fn start(service: &Arc<Service>, job: Job, caller: Caller) -> Result<Self, ApiError> {
        Self::start_unless(service, job, caller, &AtomicBool::new(false))
    }

    /// Works as `start` does, but gives up on the grammar and the pictures once `is_cancelled` is set.
    pub(crate) fn start_unless(
        service: &Arc<Service>,
        mut job: Job,
        caller: Caller,
        is_cancelled: &AtomicBool,
    ) -> Result<Self, ApiError> {
        job.cache_salt = caller.tenant.salt(&job.cache_salt);
        let seed = caller.seed.unwrap_or_else(|| service.next_seed());
        let claim = service.claim(caller, job.priority);
        let pictures = job.place_pictures(&service.model)?;
        let Submission { mut requests, guide, bytes } = job.prepare(&service.model, seed, claim, is_cancelled)?;
        let bytes = bytes + pictures.as_ref().map_or(0, |pictures| pictures.bytes);
        let permit = service.admission.admit(caller.client, Usage { choices: requests.len(), bytes })?;
        if let Some(pictures) = pictures {
            pictures.decode(&service.model, &mut job, &mut requests, is_cancelled)?;
        }
        let generation = service.engine.submit(requests, guide).map_err(ApiError::unavailable)?;
        let choice = |index: usize| Choice {
            text: OutputText::new(Arc::clone(&job.stops), job.min_tokens),
            parser: ReplyParser::new(Arc::clone(&job.syntax)),
            repetition: job.repetition.map(|rule| Detector::new(rule, job.min_tokens)),
            scored: Vec::new(),
            timeline: Timeline::new(caller.arrived, job.prompts[index / job.choices_per_prompt].tokens.len()),
            has_begun: false,
            has_ended: false,
        };
        let (id, created) = job.origin.id_and_created.unwrap_or_else(|| (rand::random(), unix_time()));
        Ok(Self {
            choices: (0..job.prompts.len() * job.choices_per_prompt).map(choice).collect(),
            usage: TokenCounts { prompt: job.prompt_tokens(), ..TokenCounts::default() },
            id: format!("{id:032x}"),
            created,
            imports: JoinSet::new(),
            outcome: "abandoned",
            receipt: None,
            _permit: permit,
            service: Arc::clone(service),
            job,
            generation,
            caller,
        })
    }

    pub(crate) fn model(&self) -> &ServedModel {
        &self.service.model
    }

    pub(crate) fn prompt(&self, choice: usize) -> &Prompt {
        &self.job.prompts[choice / self.job.choices_per_prompt]
    }

    /// Returns the text of a choice's prompt.
    pub(crate) fn echo(&self, choice: usize) -> String {
        let Prompt { tokens, text } = self.prompt(choice);
        text.clone().unwrap_or_else(|| self.model().tokenizer.decode(tokens))
    }

    /// Returns one delta for each output token, and `None` when every choice has ended.
    pub async fn next(&mut self) -> Result<Option<Delta>, ApiError> {
        let next = self.receive().await;
        match next {
            Ok(Some(_)) => {}
            Ok(None) => self.outcome = "done",
            Err(_) => self.outcome = "failed",
        }
        next
    }

    async fn receive(&mut self) -> Result<Option<Delta>, ApiError> {
        while let Some(Report { index, event, at }) = self.generation.next().await.map_err(from_failure)? {
            match event {
                Event::Started { cached_tokens } => {
                    self.choices[index].timeline.start(&self.service.metrics, at);
                    // A prompt is counted once, however many choices it has.
                    if index % self.job.choices_per_prompt == 0 {
                        let len = self.prompt(index).tokens.len();
                        self.usage.cached += cached_tokens.min(len);
                        self.service.metrics.count_prompt(len, cached_tokens.min(len));
                    }
                }
                Event::Importing { start } => self.import(index, start),
                Event::Exported(_) | Event::Pooled(_) => {}
                Event::Scored(token) => self.choices[index].scored.push(token),
                Event::Sampled(token, finish) => return Ok(Some(self.measured_delta(index, Some(token), finish, at))),
                Event::Finished(Finish::NotFinite) => return Err(not_finite()),
                Event::Finished(finish) => return Ok(Some(self.measured_delta(index, None, Some(finish), at))),
            }
        }
        Ok(None)
    }

    /// Starts to fetch the KV of a choice's tokens from position `start` on, for which the scheduler now waits.
    fn import(&mut self, index: usize, start: usize) {
        let Job { origin, cache_salt, priority, .. } = &self.job;
        let Some(peer) = origin.prefill_peer.clone() else { return };
        let generated =
            origin.marks.iter().filter_map(|&Mark(choice, token, _)| token.filter(|_| choice as usize == index));
        let tokens = self.prompt(index).tokens.iter().copied().chain(generated).collect();
        let order = peer.order(tokens, start, cache_salt.clone(), self.service.claim(self.caller, *priority));
        let import = peer.import(Arc::clone(&self.service), self.generation.importer(index), order);
        self.imports.spawn(import.in_current_span());
    }

    /// Makes the delta for a token that another worker generated before a failover. `index` selects it among the job's
    /// marks, which must all be replayed in order before `next` is called.
    pub(crate) fn replay(&mut self, index: usize) -> Result<Delta, ApiError> {
        let Mark(choice, token, halt) = self.job.origin.marks[index];
        let choice = choice as usize;
        if self.choices[choice].has_ended {
            return Err(bad_marks());
        }
        let finish = match halt {
            Some(Halt::StopToken) => Some(Finish::StopToken),
            Some(Halt::Length) => Some(Finish::Length),
            Some(Halt::Text) | None => None,
        };
        let delta = self.delta(choice, token.map(|id| Token { id, logprobs: None }), finish);
        if delta.ending.is_some() {
            self.choices[choice].timeline.skip_metrics();
        }
        Ok(delta)
    }

    /// Waits for the end, and returns one delta for each choice, in order.
    pub(crate) async fn collect(&mut self) -> Result<Vec<Delta>, ApiError> {
        let mut gathered = Gathered::default();
        while let Some(delta) = self.next().await? {
            gathered.add(delta);
        }
        Ok(gathered.into_choices())
    }

    fn measured_delta(&mut self, index: usize, token: Option<Token>, finish: Option<Finish>, at: Instant) -> Delta {
        let delta = self.delta(index, token, finish);
        let timeline = &mut self.choices[index].timeline;
        let metrics = &self.service.metrics;
        if !delta.tokens.is_empty() {
            timeline.add_token(metrics, at);
        }
        if let Some(ending) = &delta.ending {
            timeline.end(metrics, if ending.is_cut() { "length" } else { "stop" }, at);
        }
        delta
    }

    fn delta(&mut self, index: usize, token: Option<Token>, finish: Option<Finish>) -> Delta {
        let id = token.as_ref().map(|token| token.id);
        let is_first = !std::mem::replace(&mut self.choices[index].has_begun, true);
        let mut delta = Delta { choice: index, is_first, tokens: Vec::from_iter(token), ..Delta::default() };
        if is_first {
            self.add_prompt(&mut delta);
        }
        self.usage.reasoning += usize::from(id.is_some() && self.choices[index].parser.is_thinking());
        delta.ending = self.write(index, id, finish, &mut delta.parts);
        self.usage.output += usize::from(id.is_some());
        let halt = match finish {
            Some(Finish::StopToken) => Some(Halt::StopToken),
            Some(_) => Some(Halt::Length),
            None => delta.ending.as_ref().map(|_| Halt::Text),
        };
        delta.mark = Mark(index as u32, id, halt);
        if delta.ending.is_some() {
            self.choices[index].has_ended = true;
            self.generation.cancel(index);
        }
        delta
    }

    /// Passes a token through the stop strings and the reply's parser into `parts`, and returns the choice's ending if
    /// it ends here.
    fn write(&mut self, index: usize, id: Option<u32>, finish: Option<Finish>, parts: &mut Parts) -> Option<Ending> {
        let job = &self.job;
        let tokenizer = &self.service.model.tokenizer;
        let choice = &mut self.choices[index];
        let stop_token = id.filter(|_| finish == Some(Finish::StopToken));
        let shown = id.filter(|_| stop_token.is_none() || job.stops.keep);
        let bytes = shown.map_or(&[][..], |id| job.syntax.shown(tokenizer, id, job.skip_special_tokens));
        let is_repeating = choice.repetition.as_mut().zip(id).is_some_and(|(detector, id)| detector.push(id));
        let is_last = finish.is_some() || is_repeating;
        let (text, stop) = match choice.parser.hides_from(&job.stops, bytes) {
            true => (choice.text.pass(bytes, is_last), None),
            false => choice.text.push(bytes, is_last),
        };
        choice.parser.push(&text, parts);
        let ending = match (stop, stop_token) {
            _ if choice.parser.is_done() => Ending::EndToken,
            (Some(stop), _) => Ending::StopString(stop.into()),
            (None, Some(id)) if job.stop_tokens.contains(&id) => Ending::StopToken(id),
            (None, Some(_)) => Ending::EndToken,
            (None, None) if finish.is_some() => Ending::Length,
            (None, None) => is_repeating.then_some(Ending::Repetition)?,
        };
        // A stop string or stop token in the middle of a call leaves it as incomplete as a limit does.
        let is_cut = ending.is_cut() || ending != Ending::EndToken && choice.parser.is_inside_call();
        choice.parser.finish(is_cut, parts);
        Some(if choice.parser.has_calls() && !is_cut { Ending::Calls } else { ending })
    }

    fn add_prompt(&mut self, delta: &mut Delta) {
        let scored = std::mem::take(&mut self.choices[delta.choice].scored);
        let tokens = &self.prompt(delta.choice).tokens;
        if self.job.echo {
            delta.parts.push(Part::Text(self.echo(delta.choice)));
        }
        if self.job.echo || self.job.prompt_logprobs.is_some() {
            let unscored = &tokens[..tokens.len() - scored.len()];
            delta.prompt = unscored.iter().map(|&id| Token { id, logprobs: None }).chain(scored).collect();
        }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        let now = Instant::now();
        let reason = if self.outcome == "failed" { "error" } else { "abort" };
        self.choices.iter_mut().for_each(|choice| choice.timeline.end(&self.service.metrics, reason, now));
        if self.outcome == "abandoned" && self.receipt.as_ref().is_some_and(Receipt::is_redeemed) {
            self.outcome = "handed_over";
        }
        let first_token = self.choices.iter().filter_map(|choice| choice.timeline.time_to_first_token()).min();
        tracing::info!(
            target: REQUEST_LOG,
            id = self.id,
            key = self.caller.client,
            outcome = self.outcome,
            prompt_tokens = self.usage.prompt,
            cached_tokens = self.usage.cached,
            output_tokens = self.usage.output,
            first_token_ms = first_token.map(|time| time.as_millis() as u64),
            total_ms = self.caller.arrived.elapsed().as_millis() as u64,
            "request"
        );
    }
}
