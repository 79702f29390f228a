//! Runs a program on one device, or as one rank of several. Its *forward* section takes all of a step's tokens through
//! the layers, and its *head* computes the logits of the rows that need them.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_device::{
    Batch, BatchId, CacheSize, Device, Executable, ExpertCounter, HostInputs, Settings, Submission, microbatch,
    selected_spans, write_crops,
};
use flowrig_profile::Phase;
use flowrig_program::{BufferId, Exchange, Operation, Program};
use flowrig_spec::PoolerSpec;
use flowrig_step::{CacheEntry, Capacity, Span};
use flowrig_weights::Weights;

use crate::peers::{Call, Peers};
use crate::tower::Tower;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("a KV cache of {max_bytes} bytes holds no token; raise --kv-cache-memory-bytes to at least {needed}")]
    CacheTooSmall { max_bytes: usize, needed: usize },
    #[error("the model could not be loaded")]
    Device(#[from] io::Error),
}

/// A model, or one rank's shard of a model, that is ready to run.
pub struct Runner {
    pub(crate) program: Arc<Program>,
    pub(crate) executable: Box<dyn Executable>,
    pub(crate) peers: Option<Box<dyn Peers>>,
    pub(crate) inputs: HostInputs,
    pub(crate) tower: Option<Tower>,
    /// The spans of the last step, if the head needs them.
    spans: Vec<Span>,
    pub(crate) capacity: Capacity,
    pub(crate) tokenizer_len: usize,
    pub(crate) pooler: Option<PoolerSpec>,
}

/// A callback that gets a buffer of logits or of pooled vectors, and which range of the requested rows the buffer
/// holds.
pub(crate) type TakeLogits<'a> = dyn FnMut(&mut dyn Executable, BufferId, Range<usize>) -> io::Result<()> + 'a;

/// Rows that the device has prepared.
type Prepared = (BatchId, Range<usize>);

impl Runner {
    /// Compiles `weights` on `device`. A shard of a model needs `peers`, and then this returns when all ranks have
    /// loaded.
    pub fn load(
        device: &dyn Device,
        weights: &Weights,
        settings: &Settings,
        mut peers: Option<Box<dyn Peers>>,
    ) -> Result<Self, LoadError> {
        let program = Arc::clone(&weights.program);
        let mut executable = device.compile(weights, settings)?;
        let limits = executable.limits();
        let own = limits.cache;
        let min_states = if own.state_bytes == 0 { 0 } else { CacheSize::MIN_STATES };
        if own.blocks < program.windows.len() || own.states < min_states {
            // States get half of the memory if the blocks can use the rest.
            let [blocks, states] = [program.windows.len() * own.block_bytes, min_states * own.state_bytes];
            let needed = if states == 0 { blocks } else { 2 * blocks.max(states) };
            return Err(LoadError::CacheTooSmall { max_bytes: settings.cache.max_bytes, needed });
        }
        peers.iter_mut().try_for_each(|peers| peers.connect(executable.as_mut()))?;
        let cache = peers.as_mut().map_or(Ok(own), |peers| peers.join_caches(own))?;
        let inputs = HostInputs::new(weights);
        let pooler = weights.spec.pooler.clone();
        let capacity = Capacity {
            blocks: cache.blocks,
            block_size: settings.cache.block_size,
            block_bytes: cache.block_bytes,
            windows: program.windows.clone(),
            states: cache.states,
            state_bytes: cache.state_bytes,
            vocab_size: program.vocab_size,
            max_step_tokens: settings.max_step_tokens,
            steps_in_flight: program.layout.pipeline,
            // A sampled token stays on rank 0's device until its step is waited for, but the other ranks would need it,
            // and so would a table on disk. Pooled vectors are read before their step ends.
            runs_ahead: limits.runs_ahead && peers.is_none() && !inputs.needs_tokens() && pooler.is_none(),
            takes_whole_prompts: weights.spec.takes_whole_prompts(),
            pools: pooler.is_some(),
            ..Capacity::default()
        };
        let tokenizer_len = settings.tokenizer_len.min(program.vocab_size);
        Ok(Self { inputs, tower: None, spans: Vec::new(), program, executable, peers, capacity, tokenizer_len, pooler })
    }

    /// Lets the model take pictures. Of several ranks, only the first has the tower.
    pub fn add_tower(&mut self, tower: Tower) {
        self.capacity.image_encoder = Some(tower.description());
        self.tower = Some(tower);
    }

    /// Returns the memory that the blocks and states take on this rank.
    pub fn cache_bytes(&self) -> usize {
        let own = self.executable.limits().cache;
        CacheSize { blocks: self.capacity.blocks, states: self.capacity.states, ..own }.bytes()
    }

    /// Returns the counters of the experts that this rank reports.
    pub fn expert_counters(&self) -> Vec<ExpertCounter> {
        let counters = self.executable.expert_counters().into_iter().zip(&self.program.mixtures);
        counters.filter(|(_, mixture)| mixture.is_counted).map(|(counter, _)| counter).collect()
    }

    /// Gives direct access to this rank's device, so that the rank can read and write its cache when rank 0 asks.
    pub fn executable(&mut self) -> &mut dyn Executable {
        self.executable.as_mut()
    }

    /// Runs the program's forward section on all rows of a step.
    pub fn forward(&mut self, spans: &[Span]) -> io::Result<()> {
        self.peers.iter_mut().try_for_each(|peers| peers.announce(Call::Forward(spans)))?;
        let preparing = Phase::Embedding.span();
        let rows = Batch::of_spans(0, spans).rows;
        let mut microbatches: Vec<Prepared> = Vec::new();
        if self.peers.as_ref().map_or_else(|| self.executable.overlaps(spans), |peers| peers.overlaps(rows.len())) {
            let halves = microbatch::halve(spans, self.capacity.states > 0);
            for half in halves.iter().filter(|half| !half.is_empty()) {
                let first_row = microbatches.last().map_or(0, |(_, rows)| rows.end);
                microbatches.push(self.prepare(Batch::of_spans(first_row, half)));
            }
        } else {
            microbatches.push(self.prepare(Batch::of_spans(0, spans)));
        }
        self.inputs.write(self.executable.as_mut(), spans)?;
        if self.program.attends_in_head() {
            self.spans = spans.to_vec();
        }
        drop(preparing);

        let program = Arc::clone(&self.program);
        let has_crops = spans.iter().any(|span| !span.crops.is_empty());
        let mut done = 0;
        for input in program.crop_inputs.iter().filter(|_| has_crops) {
            self.run_microbatches(&program.forward[done..input.after], &microbatches)?;
            write_crops(self.executable.as_mut(), &program, input, spans)?;
            done = input.after;
        }
        self.run_microbatches(&program.forward[done..], &microbatches)?;
        self.peers.iter_mut().try_for_each(|peers| peers.launch(self.executable.as_mut()))?;
        if program.layout.pipeline > 1 {
            // The device would otherwise hold this step's batches until a head runs, which on later stages is never.
            self.executable.submit()?;
        }
        Ok(())
    }

    /// Runs the head for some `rows` of the oldest step whose head has not run yet, and submits the step. On rank 0,
    /// `take` is given their logits.
    pub fn head(&mut self, rows: &[usize], take: &mut TakeLogits) -> io::Result<Submission> {
        self.head_of_segments(rows, &[], take)
    }

    /// Runs a head that may pool. There is then a segment of the step's rows for each of `rows`, which lies within it.
    pub(crate) fn head_of_segments(
        &mut self,
        rows: &[usize],
        segments: &[Range<usize>],
        take: &mut TakeLogits,
    ) -> io::Result<Submission> {
        self.peers.iter_mut().try_for_each(|peers| peers.announce(Call::Head(rows)))?;
        let program = Arc::clone(&self.program);
        let (receive, head) = program.head.split_at(program.head.iter().take_while(|op| crosses_stages(op)).count());
        if !receive.is_empty() {
            let needed =
                self.prepare(Batch { rows: 0..rows.iter().max().map_or(0, |last| last + 1), ..Batch::default() });
            self.run(receive, &needed)?;
        }
        // The batches are of nearly equal size, so that none reads the output layer for just a few rows.
        let batches = rows.len().div_ceil(self.executable.limits().head_rows);
        let batch_rows = rows.len().div_ceil(batches.max(1)).max(1);
        for (start, selected) in (0..).step_by(batch_rows).zip(rows.chunks(batch_rows)) {
            let spans = &selected_spans(&program, &Batch::of_spans(0, &self.spans), selected);
            let segments = segments.get(start..start + selected.len()).unwrap_or_default();
            let batch = self.prepare(Batch { rows: 0..selected.len(), spans, selected, segments, looks_ahead: false });
            Phase::Logits.time(|| self.run(head, &batch))?;
            if let Some(results) = program.logits.or(program.outputs.first().copied()) {
                take(self.executable.as_mut(), results, start..start + selected.len())?;
            }
        }
        self.executable.submit()
    }

    pub(crate) fn read_cache(&mut self, entries: &[CacheEntry]) -> io::Result<Vec<u8>> {
        match &mut self.peers {
            Some(peers) => peers.read_cache(self.executable.as_mut(), entries),
            None => self.executable.read_cache(entries),
        }
    }

    pub(crate) fn write_cache(&mut self, entry: CacheEntry, bytes: &[u8]) -> io::Result<()> {
        match &mut self.peers {
            Some(peers) => return peers.write_cache(self.executable.as_mut(), entry, bytes),
            None => self.executable.write_cache(entry, bytes),
        }
        Ok(())
    }

    /// Runs a stretch of the forward section on all rows of a step.
    fn run_microbatches(&mut self, operations: &[Operation], microbatches: &[Prepared]) -> io::Result<()> {
        if let (None, [(first, _), (second, _)]) = (&self.peers, microbatches) {
            return self.executable.run_beside(operations, [*first, *second]);
        }
        // With ranks, microbatches take turns whenever one has started a sum. Stages pass on the whole step at once.
        let rows = 0..microbatches.last().map_or(0, |(_, rows)| rows.end);
        let starts_sum = |operation: &Operation| matches!(operation, Operation::Exchange(Exchange::StartSum { .. }));
        for turn in operations.chunk_by(|a, b| !starts_sum(a) && !crosses_stages(a) && !crosses_stages(b)) {
            match crosses_stages(&turn[0]) {
                true => self.run(turn, &(microbatches[0].0, rows.clone()))?,
                false => microbatches.iter().try_for_each(|microbatch| self.run(turn, microbatch))?,
            }
        }
        Ok(())
    }

    pub(crate) fn prepare(&mut self, batch: Batch) -> Prepared {
        (self.executable.prepare(&batch), batch.rows)
    }

    /// Gives the device each run of operations between two exchanges at once, so that it can launch them together.
    pub(crate) fn run(&mut self, operations: &[Operation], (batch, rows): &Prepared) -> io::Result<()> {
        let is_exchange = |operation: &Operation| matches!(operation, Operation::Exchange(_));
        for run in operations.chunk_by(|a, b| !is_exchange(a) && !is_exchange(b)) {
            match (run, &mut self.peers) {
                ([Operation::Exchange(exchange)], Some(peers)) => {
                    peers.exchange(exchange, self.executable.as_mut(), *batch, rows.clone())?;
                }
                _ => self.executable.run(run, *batch)?,
            }
        }
        Ok(())
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.peers.iter_mut().for_each(|peers| peers.close(self.executable.as_mut()));
    }
}

fn crosses_stages(operation: &Operation) -> bool {
    matches!(operation, Operation::Exchange(Exchange::Send(_) | Exchange::Receive(_)))
}
