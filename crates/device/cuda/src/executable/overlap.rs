//! Records a step as two nano-batches on two branches, and times that against the whole step.

use std::io;

use flowrig_device::{Batch, BatchId, Executable, Rotations, Settings, microbatch};
use flowrig_program::{Operation, Pool};
use flowrig_step::Span;
use tracing::{debug, info, warn};

use super::CudaExecutable;
use crate::linear::{Linear, Products};
use crate::model::Model;
use crate::nano_batches::{NanoBatches, Rule, Shares, StepSize, Timing, sample_steps, second_rows, uses_cache};
use crate::stream::{Branch, Stream};

/// Each way to run a step is timed so often, in turn with the others, and its best time counts.
const ROUNDS: usize = 2;

/// What a program has if some of its steps may be split.
pub(super) struct Overlap {
    /// The second nano-batch has its own operands. Attention needs no second workspace, since the two take turns at it.
    pub products: Products,
    /// This is `None` until the tuner has run.
    pub rule: Option<Rule>,
}

/// Returns the key of the timings on disk.
fn key(stream: &Stream, model: &Model, settings: &Settings) -> io::Result<String> {
    let Settings { cache, max_step_tokens, .. } = settings;
    let weights = Vec::from_iter(model.linears.iter().map(Linear::packing_summary));
    let limits = (cache.format, cache.block_size, cache.max_bytes, cache.max_sequences, max_step_tokens);
    Ok(format!("nano-batches on {}: {:?}", stream.gpu.identity()?, (&model.program, weights, limits)))
}

impl Overlap {
    /// Takes the memory of a second nano-batch, unless it is known that there will be none.
    pub fn new(stream: &Stream, model: &Model, first: &Products, settings: &Settings) -> io::Result<Option<Self>> {
        let Some(rows) = second_rows(&model.program, settings.max_step_tokens) else { return Ok(None) };
        let rule = match stream.gpu.nano_batches {
            NanoBatches::Always => Some(Rule::Always(Shares::candidates(stream.multiprocessors())[0])),
            NanoBatches::WhereFaster if settings.tunes => {
                let stored = stream.gpu.cache.read(&key(stream, model, settings)?);
                match stored.and_then(|bytes| serde_json::from_slice::<Vec<Timing>>(&bytes).ok()) {
                    Some(timings) if !timings.iter().any(Timing::gains) => return Ok(None),
                    timings => timings.map(Rule::Timed),
                }
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { products: first.with_own_memory(stream, &model.program, rows)?, rule }))
    }
}

impl CudaExecutable {
    pub(super) fn shares_of(&self, step: StepSize) -> Option<Shares> {
        self.overlap.as_ref()?.rule.as_ref()?.shares(step)
    }

    /// Records the operations for both batches. Those with a cache take turns, each waiting for the other batch's last.
    /// That staggers the two, lets the second read what the first has cached, and keeps their workspace to one user.
    pub(super) fn record_beside(&mut self, operations: &[Operation], batches: [BatchId; 2], shares: Shares) {
        let start = self.stream.signal();
        self.stream.switch_to(Branch::Second);
        self.stream.wait_for(start);
        let fused = Vec::from_iter(operations.iter().zip(crate::fusion::of_run(&self.model, operations)));
        let mut last_use_of_cache = None;
        for turn in fused.chunk_by(|_, (next, _)| !uses_cache(next)) {
            for (batch, branch) in batches.into_iter().zip([Branch::Main, Branch::Second]) {
                self.stream.switch_to(branch);
                for &(operation, fusion) in turn {
                    if uses_cache(operation) {
                        last_use_of_cache.into_iter().for_each(|signal| self.stream.wait_for(signal));
                        self.stream.set_share(Some(shares.attention));
                        self.record(operation, fusion, batch);
                        last_use_of_cache = Some(self.stream.signal());
                    } else {
                        self.stream.set_share(Some(shares.products));
                        self.record(operation, fusion, batch);
                    }
                }
            }
        }
        let end = self.stream.signal();
        self.stream.switch_to(Branch::Main);
        self.stream.wait_for(end);
        self.stream.set_share(None);
    }

    /// Times some steps whole and split, unless an earlier start has.
    pub(super) fn tune_overlap(&mut self, settings: &Settings) -> io::Result<()> {
        let Some(Overlap { rule: None, .. }) = self.overlap else { return Ok(()) };
        let mut timings = Vec::new();
        for spans in sample_steps(&self.model.program, settings, self.caches.size) {
            let Some(timing) = self.compare_ways(&spans)? else {
                warn!("a step has other bits as two nano-batches, so none is split; please report this");
                timings.clear();
                break;
            };
            debug!("nano-batches: {timing:?}");
            timings.push(timing);
        }
        self.router.counts.forget(&mut self.stream);
        self.stream.gpu.cache.write(&key(&self.stream, &self.model, settings)?, &serde_json::to_vec(&timings)?);

        let gaining = Vec::from_iter(timings.iter().filter(|timing| timing.gains()).map(|timing| timing.size.rows));
        if gaining.is_empty() {
            self.overlap = None;
        } else if let Some(overlap) = &mut self.overlap {
            info!("steps of {gaining:?} tokens are faster as two nano-batches");
            overlap.rule = Some(Rule::Timed(timings));
        }
        Ok(())
    }

    /// Returns the times of a step, or `None` if a split changes the bits of its results. The check against the CPU
    /// has only seen whole steps.
    fn compare_ways(&mut self, spans: &[Span]) -> io::Result<Option<Timing>> {
        let size = StepSize::of(spans);
        let shares = Shares::candidates(self.stream.multiprocessors());
        let mut timing = Timing { size, whole_seconds: f64::MAX, split_seconds: f64::MAX, shares: shares[0] };
        Rotations::new(&self.model.program).write(self, spans);
        for _ in 0..ROUNDS {
            timing.whole_seconds = timing.whole_seconds.min(self.time_step(spans, None)?);
            let expected = self.hash_results(size.rows)?;
            for shares in shares {
                let split_seconds = self.time_step(spans, Some(shares))?;
                if self.hash_results(size.rows)? != expected {
                    return Ok(None);
                }
                if split_seconds < timing.split_seconds {
                    timing = Timing { split_seconds, shares, ..timing };
                }
            }
        }
        Ok(Some(timing))
    }

    /// Returns a hash of all that the forward section leaves for the head.
    fn hash_results(&mut self, rows: usize) -> io::Result<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        for operation in &self.model.program.head {
            if let &Operation::Select { input, .. } | &Operation::Pool(Pool { input, .. }) = operation {
                hasher.update(bytemuck::cast_slice(&self.model.buffers[input].read(&mut self.stream, 0..rows)?));
            }
        }
        Ok(hasher.finalize())
    }

    fn time_step(&mut self, spans: &[Span], shares: Option<Shares>) -> io::Result<f64> {
        let program = self.model.program.clone();
        // Zeros stand in for the rows of tables on disk. Each step needs them anew, since it may overwrite them.
        let rows = StepSize::of(spans).rows;
        for table in &program.disk_tables {
            self.write_rows(table.buffer, 0..rows, &vec![0.0; rows * program.buffers[table.buffer].columns]);
        }
        self.stream.flush()?;
        if let Some(shares) = shares {
            let [first, second] = &microbatch::halve(spans, program.state_len() > 0);
            let first = Batch::of_spans(0, first);
            let batches = [self.prepare(&first), self.prepare(&Batch::of_spans(first.rows.end, second))];
            self.record_beside(&program.forward, batches, shares);
        } else {
            let batch = self.prepare(&Batch::of_spans(0, spans));
            self.record_all(&program.forward, batch);
        }
        let seconds = self.stream.time_recorded()?;
        self.forget_batches();
        self.stream.end_step().map(|_| seconds)
    }
}
