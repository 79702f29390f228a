//! Runs a learned drafter between the target's steps. `docs/speculation.md` has the order of the work.
//!
//! After a step has sampled, the drafter is *fed* the step's rows. A sequence that has sampled then has a *chain*, to
//! which each round adds a draft token, until the next step is submitted.

mod answers;
mod filled;
mod pass;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use answers::DraftAnswers;
use filled::FilledRows;
use flowrig_device::Batch;
use flowrig_step::{AWAITED, Draft, DraftRound, DraftRow, Draw, Query, RequestId, Sampling, Span, Want};
pub use pass::{DrafterPass, DrafterSection};

use crate::runner::Runner;

/// A row of a step that has sampled and been fed, from which a chain can start.
pub(crate) struct Root {
    pub request: RequestId,
    /// The position of the first draft token, which follows the row's sample.
    pub position: usize,
    sampling: Arc<Sampling>,
    saved_positions: usize,
    /// The row in the drafter's last batch.
    row: usize,
    /// This stands for the first draft token, if the head has been run before it was asked for.
    early_draft: Option<u32>,
}

struct Chain {
    root: Root,
    /// The draft tokens so far, or the ids that stand for them.
    tokens: Vec<u32>,
}

pub(crate) struct Drafting {
    pub filled: FilledRows,
    pub answers: DraftAnswers,
    chains: HashMap<RequestId, Chain>,
    /// Whether the columns of the drafter's logits are the target's token ids.
    has_all_tokens: bool,
}

/// Returns how the drafter samples for a request, which is greedily. A sample is the place where a random number falls
/// among the ids, which small errors in the tail of a distribution shift, so sharing that number gets fewer accepted.
fn draft_sampling(target: &Sampling, has_all_tokens: bool) -> Arc<Sampling> {
    let allowed = target.allowed.clone().filter(|_| has_all_tokens);
    Arc::new(Sampling { temperature: 0.0, allowed, ..Sampling::default() })
}

/// Returns a span of some of the positions of `span`, in which all its crops count as recent ones. That gives the
/// positions the same rotations, and needs none of the crops' rows.
fn for_rotations(span: &Span, positions: Range<usize>) -> Span {
    let crops = span.crops.iter().map(|crop| (crop.start, crop.grid));
    Span {
        start: positions.start,
        tokens: vec![0; positions.len()],
        saved_positions: span.saved_positions + crops.clone().map(|(_, grid)| grid.saved_positions()).sum::<usize>(),
        recent_crops: span.recent_crops.iter().copied().chain(crops).collect(),
        ..Span::default()
    }
}

impl Drafting {
    pub fn of(runner: &Runner) -> Option<Self> {
        let drafter = runner.program.drafter.as_ref()?;
        let filled = FilledRows::new(&runner.program, &drafter.first, &runner.capacity);
        Some(Self {
            filled,
            answers: DraftAnswers::default(),
            chains: HashMap::new(),
            has_all_tokens: drafter.token_ids.is_none(),
        })
    }

    /// Feeds the drafter the step that has just sampled, and returns the rows from which chains can start. `samples`
    /// has the token of each of the step's queries, or an id that stands for it.
    pub fn feed(&mut self, runner: &mut Runner, spans: &[Span], mut samples: &[u32]) -> io::Result<Vec<Root>> {
        spans.iter().for_each(|span| self.filled.outdate(span));
        let mut roots = Vec::new();
        let mut pass = DrafterPass::default();
        for (span, rows) in spans.iter().zip(Batch::of_spans(0, spans).all_segments()) {
            let own_samples = samples.split_off(..span.queries.len()).expect("each query has a sample");
            let Some(fed) = self.filled.fill(span, span.drafter_inputs.len()) else { continue };
            let mut tokens = span.drafter_inputs[fed.start - span.start..].to_vec();
            let rotated = for_rotations(span, fed.clone());
            for (query, &sample) in span.queries.iter().zip(own_samples) {
                let position = query.position - 1;
                if let (Want::Sample(draw), true) = (&query.want, fed.contains(&position)) {
                    tokens[position - fed.start] = sample;
                    roots.push(Root {
                        request: span.request,
                        position: position + 2,
                        sampling: draft_sampling(&draw.sampling, self.has_all_tokens),
                        saved_positions: rotated.saved_positions,
                        row: pass.selected.len() + position - fed.start,
                        early_draft: None,
                    });
                }
            }
            pass.selected.extend(fed.clone().map(|position| rows.start + position - span.start));
            pass.spans.push(self.filled.span(&span.tables, fed.start, fed.start, tokens));
            pass.rotated.push(rotated);
        }
        if !pass.selected.is_empty() {
            self.answers.open(runner.executable());
            runner.run_drafter(&pass)?;
        }
        Ok(roots)
    }

    /// Records the first round for all `roots`, before it is known which of them are accepted. The device then has work
    /// while the host takes in the outcome. Roots beyond the rows of one head are dropped.
    pub fn draft_early(&mut self, runner: &mut Runner, roots: &mut Vec<Root>) -> io::Result<()> {
        roots.truncate(runner.executable.limits().head_rows);
        if !roots.is_empty() {
            let rows = Vec::from_iter(roots.iter().map(|root| (root.row, query(root, 0, false))));
            let first_id = self.head(runner, rows)?;
            for (row, root) in roots.iter_mut().enumerate() {
                root.row = row;
                root.early_draft = Some(first_id + row as u32);
            }
        }
        Ok(())
    }

    /// Starts a chain from each of `roots`, and drops all others.
    pub fn start_chains(&mut self, roots: impl IntoIterator<Item = Root>) {
        self.chains.clear();
        self.chains.extend(roots.into_iter().map(|root| (root.request, Chain { root, tokens: Vec::new() })));
    }

    /// Returns a request's draft tokens, or the ids that stand for them.
    pub fn drafts(&self, request: RequestId) -> &[u32] {
        self.chains.get(&request).map_or(&[], |chain| &chain.tokens)
    }

    pub fn round(&mut self, runner: &mut Runner, round: &DraftRound) -> io::Result<Vec<Option<Draft>>> {
        let has_chain = |(_, row): &(usize, &DraftRow)| {
            self.chains.get(&row.request).is_some_and(|chain| chain.root.position + chain.tokens.len() == row.position)
        };
        let free_answers = runner.capacity.max_step_tokens - self.answers.recorded(runner.executable());
        let most = runner.executable.limits().head_rows.min(free_answers);
        let (places, rows): (Vec<_>, Vec<_>) = round.rows.iter().enumerate().filter(has_chain).take(most).unzip();
        let mut drafts = vec![None; round.rows.len()];
        if rows.is_empty() {
            return Ok(drafts);
        }
        let ids = self.record_round(runner, &rows, round.waits)?;
        if round.waits {
            self.answers.wait(runner.executable())?;
        }
        for ((place, row), id) in places.into_iter().zip(rows).zip(ids) {
            let (token, draft) = match self.answers.get(id) {
                _ if !round.waits => (id, Draft { id: AWAITED, probability: None }),
                Some(Ok(token)) => {
                    let probability = token.logprobs.as_ref().map(|logprobs| logprobs.own.exp());
                    (token.id, Draft { id: token.id, probability })
                }
                Some(Err(_)) | None => continue,
            };
            self.chain(row).tokens.push(token);
            drafts[place] = Some(draft);
        }
        Ok(drafts)
    }

    fn chain(&mut self, row: &DraftRow) -> &mut Chain {
        self.chains.get_mut(&row.request).expect("only rows with chains are drafted")
    }

    /// Records whatever of a round has not run yet, and returns the id of each row's answer.
    fn record_round(&mut self, runner: &mut Runner, rows: &[&DraftRow], waits: bool) -> io::Result<Vec<u32>> {
        let chains = Vec::from_iter(rows.iter().map(|row| &self.chains[&row.request]));
        let depth = chains[0].tokens.len();
        if let Some(ids) = chains.iter().map(|chain| chain.root.early_draft.filter(|_| depth == 0)).collect() {
            return Ok(ids);
        }
        let mut selected = Vec::from_iter(chains.iter().map(|chain| chain.root.row));
        let queries = Vec::from_iter(chains.iter().map(|chain| query(&chain.root, depth, waits)));
        if depth > 0 {
            let spans_of = |(row, Chain { root, tokens }): (&&DraftRow, &&Chain)| {
                let start = row.position - 2;
                let tokens = tokens[depth - 1..].to_vec();
                let span = self.filled.span(&row.tables, root.position - 2, start, tokens.clone());
                (span, Span { start, tokens, saved_positions: root.saved_positions, ..Span::default() })
            };
            let (spans, rotated) = rows.iter().zip(&chains).map(spans_of).unzip();
            let section = DrafterSection::Next;
            self.answers.open(runner.executable());
            runner.run_drafter(&DrafterPass { section, selected, spans, rotated })?;
            selected = (0..rows.len()).collect();
        }
        let first_id = self.head(runner, selected.into_iter().zip(queries).collect())?;
        rows.iter().enumerate().for_each(|(index, row)| self.chain(row).root.row = index);
        Ok((first_id..).take(rows.len()).collect())
    }

    /// Records the head and a query for some rows of the drafter's last batch, and returns the id of the first answer.
    fn head(&mut self, runner: &mut Runner, rows: Vec<(usize, Query)>) -> io::Result<u32> {
        let first_id = self.answers.open(runner.executable());
        let selected = rows.iter().map(|&(row, _)| row).collect();
        runner.run_drafter(&DrafterPass { section: DrafterSection::Head, selected, ..DrafterPass::default() })?;
        let drafter = runner.program.drafter.as_ref().expect("the pass has found it");
        let logits = drafter.logits.expect("only rank 0 samples");
        let queries = Vec::from_iter(rows.iter().map(|(_, query)| query));
        match drafter.token_ids {
            Some(token_ids) => runner.executable.sample_among(logits, &queries, token_ids),
            None => runner.executable.sample(logits, &queries, runner.tokenizer_len.min(drafter.vocab_size)),
        }
        Ok(first_id)
    }
}

/// Asks for the draft token that follows `depth` others.
fn query(root: &Root, depth: usize, wants_probability: bool) -> Query {
    let want = Want::Sample(Draw { sampling: Arc::clone(&root.sampling), ..Draw::default() });
    Query { position: root.position + depth, want, logprobs: wants_probability.then_some(0) }
}
