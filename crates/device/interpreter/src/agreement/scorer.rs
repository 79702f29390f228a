//! Scores a text with a whole model. It can record or replay the choices of routers and indexers, and plant a fault.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};

use flowrig_device::{Device, single_span};
use flowrig_program::{BufferId, Operation, Program};
use flowrig_runner::{Runner, StepExecutor};
use flowrig_spec::Role;
use flowrig_step::{Executor, Masks, Pick, Query, Step, Want};
use flowrig_weights::Weights;

use crate::formats::BLOCK_SIZE;
use crate::{Call, Failure, Formats, Intercepted};

/// What a near tie could change. Each list has the rows of one token after the other.
#[derive(Clone, Default)]
pub(super) struct Choices {
    /// These are the router's scores for each of a program's mixtures.
    pub router_scores: Vec<VecDeque<f32>>,
    /// These are the selections of each indexer, by its cache.
    selections: Vec<VecDeque<f32>>,
}

impl Choices {
    pub fn none_yet(program: &Program) -> Self {
        let [router_scores, selections] =
            [program.mixtures.len(), program.paged_caches.len()].map(|count| vec![VecDeque::new(); count]);
        Self { router_scores, selections }
    }
}

/// A mistake that a kernel, a lowering or a quantizer might make.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The scale of attention's scores is wrong by this factor.
    ScoreScale(f32),
    /// The output layer leaves out one row, whose logits stay zero.
    SkippedRow(usize),
    /// The last linear layer of attention, and that of a dense network, take their inputs in the wrong order.
    InputOrder,
}

/// How one run differs from serving.
#[derive(Default)]
pub(super) struct Changes {
    /// The experts and attention get these, and not the run's own.
    pub replayed: Option<Choices>,
    /// The run's choices are appended to these.
    pub recorded: Option<Choices>,
    pub fault: Option<Fault>,
}

impl Changes {
    /// Replays or records the call's rows of a `buffer`, which belong to the `list` of some choices.
    fn settle(
        &mut self,
        program: &Program,
        call: &mut Call,
        buffer: BufferId,
        list: impl Fn(&mut Choices) -> &mut VecDeque<f32>,
    ) -> io::Result<()> {
        if let Some(replayed) = &mut self.replayed {
            let values = Vec::from_iter(list(replayed).drain(..call.rows.len() * program.buffers[buffer].columns));
            call.executable.write_rows(buffer, call.rows.clone(), &values);
        }
        if let Some(recorded) = &mut self.recorded {
            list(recorded).extend(call.executable.read_rows(buffer, call.rows.clone())?);
        }
        Ok(())
    }

    fn run(&mut self, program: &Program, mut call: Call) -> io::Result<()> {
        match call.operation {
            Operation::Experts(experts) => {
                self.settle(program, &mut call, experts.scores, |all| &mut all.router_scores[experts.mixture])?;
            }
            Operation::Index(index) => {
                call.run()?;
                return self.settle(program, &mut call, index.selection.buffer, |all| &mut all.selections[index.cache]);
            }
            Operation::Attend(ref mut attend) => {
                if let Some(Fault::ScoreScale(factor)) = self.fault {
                    attend.score_scale *= factor;
                }
            }
            Operation::Project(project) => {
                let linear = &program.linears[project.linear];
                match (self.fault, linear.name.role) {
                    (Some(Fault::SkippedRow(row)), Role::Output) => {
                        // The head runs in batches, so the row is counted down through them.
                        self.fault = row.checked_sub(call.rows.len()).map(Fault::SkippedRow);
                        call.run()?;
                        let skip =
                            |all: &mut [f32]| all.chunks_mut(linear.outputs()).nth(row).map_or((), |own| own.fill(0.0));
                        return call.edit(project.output, skip);
                    }
                    (Some(Fault::InputOrder), Role::AttentionOutput | Role::Down) => {
                        call.edit(project.input, |all| all.chunks_mut(linear.inputs()).for_each(<[f32]>::reverse))?;
                    }
                    _ => {}
                }
            }
            _ => {}
        }
        call.run()
    }
}

pub(super) struct Scorer {
    program: Arc<Program>,
    executor: StepExecutor,
    changes: Arc<Mutex<Changes>>,
}

impl Scorer {
    /// Loads a model for texts of up to `len` tokens.
    pub fn load(device: &dyn Device, weights: &Weights, formats: Formats, len: usize) -> Result<Self, Failure> {
        let changes = Arc::new(Mutex::new(Changes::default()));
        let (shared, program) = (Arc::clone(&changes), Arc::clone(&weights.program));
        let device = Intercepted::new(device, move |call| shared.lock().unwrap().run(&program, call));
        let settings = formats.settings(&weights.program, len, len.div_ceil(BLOCK_SIZE));
        let executor = StepExecutor::new(Runner::load(&device, weights, &settings, None)?);
        Ok(Self { program: Arc::clone(&weights.program), executor, changes })
    }

    /// Returns the logprob of each token after the first, and what is left of `changes`.
    pub fn score(&mut self, tokens: &[u32], changes: Changes) -> Result<(Vec<f32>, Changes), Failure> {
        *self.changes.lock().unwrap() = changes;
        let mut span = single_span(&self.program, BLOCK_SIZE, 0, &tokens[..tokens.len() - 1]);
        let query = |(position, &target)| Query { position, want: Want::Score(target), logprobs: Some(0) };
        span.queries = (1..).zip(&tokens[1..]).map(query).collect();
        self.executor.submit(Step { spans: vec![span], ..Step::default() })?;
        let logprob = |pick: Pick| pick.token.ok().and_then(|token| token.logprobs).map_or(f32::NAN, |all| all.own);
        let logprobs = self.executor.wait(Masks::new())?.picks.into_iter().map(logprob).collect();
        Ok((logprobs, std::mem::take(&mut self.changes.lock().unwrap())))
    }
}
