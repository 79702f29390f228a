//! What is left of a step: tokens, and with a latency target also time.
//!
//! The next tokens of interactive streams always run. Prompts, and requests of low priority, share what they leave.

use std::time::Duration;

use crate::sequence::Sequence;
use crate::{StepTimes, Work};

/// A target that the machine cannot meet still lets other work take this much, relative to one stream's step.
const LEAST_STRETCH: f64 = 1.25;
/// Streams that fill the target still leave interactive prompts one row for this many of theirs, so none waits for ever.
const STREAMS_PER_OWED_ROW: usize = 8;

/// In a pipeline, a prompt is spread over about this many rounds of the steps in flight.
const ROUNDS_PER_PROMPT: usize = 4;
/// Fewer rows would not be worth reading the weights for.
const LEAST_PROMPT_ROWS: usize = 32;

/// A stage waits whenever a step is longer than its neighbours, so a pipeline's steps each get a like part of the work.
#[derive(Clone, Copy)]
pub(crate) struct Portion {
    pub streams: usize,
    prompt_rows: usize,
}

impl Portion {
    pub const ALL: Self = Self { streams: usize::MAX, prompt_rows: usize::MAX };

    /// Of the work that `sequences` have left, for one of `steps` in flight.
    pub fn of<'a>(sequences: impl Iterator<Item = &'a Sequence>, steps: usize) -> Self {
        let (mut streams, mut prompt_rows) = (0_usize, 0);
        for sequence in sequences.filter(|sequence| sequence.pause.is_none()) {
            match sequence.uncomputed() {
                0 | 1 if sequence.has_output() => streams += 1,
                rows => prompt_rows += rows,
            }
        }
        let prompt_rows = prompt_rows.div_ceil(steps * ROUNDS_PER_PROMPT).max(LEAST_PROMPT_ROWS);
        Self { streams: streams.div_ceil(steps).max(1), prompt_rows }
    }
}

pub(crate) struct Budget<'a> {
    tokens: usize,
    portion: Portion,
    pace: Option<Pace<'a>>,
}

struct Pace<'a> {
    times: &'a StepTimes,
    seconds: f64,
    /// With the interactive streams that the step has not yet reached.
    work: Work,
    unreached_streams: usize,
    owed_rows: usize,
    has_streams: bool,
    /// Someone got less than they wanted, so nobody behind them gets anything.
    is_spent: bool,
}

impl<'a> Budget<'a> {
    pub fn new(tokens: usize, portion: Portion) -> Self {
        Self { tokens, portion, pace: None }
    }

    /// `streams` are the interactive requests that only need their next token.
    pub fn with_target(self, times: &'a StepTimes, target: Duration, streams: &[Work]) -> Self {
        let lone = streams.iter().map(|&work| times.seconds(work)).fold(0.0, f64::max);
        let least = if times.has_seen_a_small_step() { LEAST_STRETCH * lone } else { 0.0 };
        let pace = Pace {
            times,
            seconds: times.safely_within(target).max(least),
            work: streams.iter().copied().sum(),
            unreached_streams: streams.len(),
            owed_rows: streams.len().div_ceil(STREAMS_PER_OWED_ROW),
            has_streams: !streams.is_empty(),
            is_spent: false,
        };
        Self { pace: Some(pace), ..self }
    }

    pub fn has_tokens(&self) -> bool {
        self.tokens > 0
    }

    /// How many tokens `sequence` may compute.
    pub fn offer(&self, sequence: &Sequence) -> usize {
        let portion = if sequence.is_stream() { self.portion.streams } else { self.portion.prompt_rows };
        let wanted = sequence.uncomputed().min(self.tokens).min(portion);
        let Some(pace) = &self.pace else { return wanted };
        if sequence.is_interactive_stream() || sequence.ticket.is_interactive() && !pace.has_streams {
            return wanted;
        }
        if pace.is_spent {
            return 0;
        }
        let known = pace.times.max_known_rows().saturating_sub(pace.work.rows);
        let wanted = wanted.min(self.tokens.saturating_sub(pace.unreached_streams));
        let owed = if sequence.ticket.is_interactive() { pace.owed_rows } else { 0 };
        let (mut fitting, mut most) = (wanted.min(owed), wanted.min(known));
        while fitting < most {
            let middle = (fitting + most).div_ceil(2);
            if pace.times.seconds(pace.work + sequence.work(middle)) <= pace.seconds {
                fitting = middle;
            } else {
                most = middle - 1;
            }
        }
        fitting
    }

    /// Comes before `sequence` advances by the `tokens` that were offered.
    pub fn spend(&mut self, sequence: &Sequence, tokens: usize) {
        self.tokens -= tokens;
        *if sequence.is_stream() { &mut self.portion.streams } else { &mut self.portion.prompt_rows } -= tokens;
        match &mut self.pace {
            Some(pace) if sequence.is_interactive_stream() => {
                pace.unreached_streams = pace.unreached_streams.saturating_sub(1);
            }
            Some(pace) => {
                pace.is_spent |= tokens < sequence.uncomputed();
                pace.owed_rows = pace.owed_rows.saturating_sub(tokens);
                if tokens > 0 {
                    pace.work = pace.work + sequence.work(tokens);
                }
            }
            None => {}
        }
    }
}
