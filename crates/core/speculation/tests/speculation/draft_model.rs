//! A draft model and a target model, each with or without recurrent states.

use std::collections::HashMap;
use std::time::Duration;

use flowrig_scheduler::*;
use flowrig_speculation::{DraftModel, Drafter, DraftsAllowed, Planning, Speculator};

const BLOCK_SIZE: usize = 4;
const VOCAB_SIZE: u64 = 50;
const CONFIG: Config = Config { max_model_len: 200, max_running: 3, prefix_caching: true, target_gap: None };

fn mix(hash: u64, token: u32) -> u64 {
    (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

/// Samples by a running hash of the tokens, which it reads from its states if it has any, and else from its blocks.
struct HashModel {
    capacity: Capacity,
    /// Whether it samples another token than the true model at every fifth position.
    errs: bool,
    kv: HashMap<(BlockId, usize), u64>,
    states: HashMap<StateId, u64>,
    outcome: Outcome,
}

impl HashModel {
    fn new(states: usize, max_step_tokens: usize, errs: bool) -> Self {
        let capacity = Capacity {
            blocks: 200,
            block_size: BLOCK_SIZE,
            block_bytes: 1,
            windows: vec![None],
            states,
            state_bytes: states.min(1),
            vocab_size: VOCAB_SIZE as usize,
            max_step_tokens,
            steps_in_flight: 1,
            ..Capacity::default()
        };
        Self { capacity, errs, kv: HashMap::new(), states: HashMap::new(), outcome: Outcome::default() }
    }
}

impl Executor for HashModel {
    fn capacity(&self) -> Capacity {
        self.capacity.clone()
    }

    fn submit(&mut self, step: Step) -> Result<(), ExecutorError> {
        assert!(step.token_count() <= self.capacity.max_step_tokens);
        for span in &step.spans {
            let place = |position: usize| (span.tables[0].blocks[position / BLOCK_SIZE], position % BLOCK_SIZE);
            let mut hash = span.start.checked_sub(1).map_or(7, |last| self.kv[&place(last)]);
            if self.capacity.states > 0 {
                assert_eq!(span.state.read.map_or(7, |slot| self.states[&slot]), hash);
            }
            for (end, &token) in (span.start + 1..).zip(&span.tokens) {
                hash = mix(hash, token);
                self.kv.insert(place(end - 1), hash);
                self.states
                    .extend(span.state.writes.iter().filter(|write| write.end == end).map(|write| (write.slot, hash)));
                if span.queries.iter().any(|query| query.position == end) {
                    let id = ((hash % VOCAB_SIZE) as u32) ^ u32::from(self.errs && end % 5 == 0);
                    let logprobs = Some(Logprobs { own: -0.1, rank: 1, top: Vec::new() });
                    self.outcome.picks.push(Pick {
                        request: span.request,
                        position: end,
                        token: Ok(Token { id, logprobs }),
                    });
                }
            }
        }
        Ok(())
    }

    fn wait(&mut self, _: Masks) -> Result<Outcome, ExecutorError> {
        Ok(std::mem::take(&mut self.outcome))
    }
}

#[test]
fn most_draft_tokens_are_accepted_and_none_changes_the_output() {
    // In the last case, the draft model could take a long prompt in one step, and has no snapshot to return to.
    let cases = [(0, 0, 16), (8, 0, 16), (0, 8, 16), (8, 8, 16), (8, 2, 16), (0, 8, 128)];
    for (target_states, draft_states, step_tokens) in cases {
        let config = Config { prefix_caching: step_tokens == 16, ..CONFIG };
        let mut target = HashModel::new(target_states, step_tokens, false);
        let mut scheduler = Scheduler::new(config, target.capacity());
        let draft_model = DraftModel::new(Box::new(HashModel::new(draft_states, step_tokens, true)), config);
        let mut speculator = Speculator::new(Drafter::Model(draft_model.into()), 4);
        let mut sequences = Vec::from_iter([3, 70, 20, 70].map(|len| Vec::from_iter((0..len).map(|index| index % 9))));
        for (id, prompt) in (0..).zip(&sequences) {
            scheduler
                .add(
                    RequestId(id),
                    Request { prompt: prompt.clone(), max_tokens: 60, may_retract: true, ..Request::default() },
                )
                .unwrap();
        }
        // The target's steps count as so slow that drafting always pays, however slow this machine is.
        let mut times = StepTimes::default();
        (1..16).for_each(|rows| times.observe(Work::of_span(0..rows, rows), Duration::from_secs(1000)));

        for turn in 0.. {
            let Some(mut step) = scheduler.schedule(&times) else { break };
            let planning =
                Planning { scheduler: &mut scheduler, executor: &mut target, times: &times, step_target: None };
            speculator.extend(&mut step, planning, |_| DraftsAllowed::Any).unwrap();
            let late = step.sampling_requests().next().filter(|_| turn % 7 == 0);
            target.submit(step).unwrap();
            let mut outcome = target.wait(Masks::new()).unwrap();
            late.into_iter().for_each(|id| scheduler.retract(id, &mut outcome));
            scheduler.apply(outcome);
            scheduler.audit().unwrap();
            for (id, event) in scheduler.take_events() {
                let Event::Sampled(token, finish) = event else { continue };
                let tokens = &mut sequences[id.0 as usize];
                assert_eq!(u64::from(token.id), tokens.iter().copied().fold(7, mix) % VOCAB_SIZE);
                tokens.push(token.id);
                finish.into_iter().for_each(|_| speculator.forget(id));
            }
        }
        assert_eq!(Vec::from_iter(sequences.iter().map(Vec::len)), [63, 130, 80, 130]);
        // Two slots let the draft model serve only one sequence at a time.
        let least = if draft_states == 2 { 50 } else { 100 };
        let DraftCounts { tried, accepted, .. } = scheduler.load().drafts;
        assert!(
            accepted > least && accepted < tried,
            "{accepted} of {tried} with {target_states} and {draft_states} states"
        );
    }
}
