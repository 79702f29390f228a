//! Launches the sampler's kernels.
//!
//! `survey` spreads a row over the whole GPU, in chunks of a fixed size, and leaves a summary of each. From those,
//! `draw` samples a token and `score` finds what its logprobs need, with a CTA for each row. They read again only the
//! chunks that matter. `edit` applies biases and penalties in place before the first, and undoes them before the
//! second. `name_tokens` comes last, for logits that have columns for only some tokens.

use std::io;

use bytemuck::{Pod, Zeroable};
use flowrig_device::FIRST_ANSWER;

use super::tasks::{Table, Tasks};
use crate::driver::{Address, Buffer};
use crate::kernel::{Kernel, Source, Variant, source};
use crate::stream::{Cost, Stream};

/// The number of logits in a chunk.
const CHUNK: usize = 512;
const MAX_CHUNKS: usize = 2048;
pub(super) const MAX_VOCAB_SIZE: usize = CHUNK * MAX_CHUNKS;
const SURVEY_WARPS: usize = 4;
const NAMING_THREADS: usize = 128;
const SUMMARY_BYTES: usize = 16;
/// This is enough for 2,048 rows of 128k logits at once.
const MAX_SUMMARIES: usize = 1 << 19;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RowArguments {
    views: Address,
    tasks: Address,
    summaries: Address,
    columns: u32,
    chunks: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct EditArguments {
    views: Address,
    tasks: Address,
    answers: Address,
    undoes: u32,
    unused: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct NamingArguments {
    tasks: Address,
    token_ids: Address,
    rows: u32,
    unused: u32,
}

pub(super) struct SamplingKernels {
    edit: Kernel<EditArguments>,
    survey: Kernel<RowArguments>,
    draw: Kernel<RowArguments>,
    score: Kernel<RowArguments>,
    name_tokens: Kernel<NamingArguments>,
    summaries: Buffer,
}

fn variant(source: Source, threads: usize, shared_bytes: usize) -> Variant {
    let constants = vec![("CHUNK", CHUNK), ("MAX_CHUNKS", MAX_CHUNKS), ("FIRST_ANSWER", FIRST_ANSWER as usize)];
    Variant { source, constants, threads, shared_bytes }
}

impl SamplingKernels {
    pub fn new(stream: &mut Stream) -> io::Result<Self> {
        // `Shared` in ranking.cuh has four words for each chunk, and a few for each warp.
        let ranking_bytes = 16 * MAX_CHUNKS + 512;
        Ok(Self {
            edit: stream.kernels.declare(variant(source!("edit"), 256, 0)),
            survey: stream.kernels.declare(variant(source!("survey"), 32 * SURVEY_WARPS, 0)),
            draw: stream.kernels.declare(variant(source!("draw"), CHUNK, ranking_bytes)),
            score: stream.kernels.declare(variant(source!("score"), CHUNK, ranking_bytes)),
            name_tokens: stream.kernels.declare(variant(source!("name_tokens"), NAMING_THREADS, 0)),
            summaries: Buffer::zeroed(&stream.context, MAX_SUMMARIES * SUMMARY_BYTES)?,
        })
    }

    /// Returns how many rows one launch can take.
    pub fn max_rows(vocab_size: usize) -> usize {
        MAX_SUMMARIES / vocab_size.div_ceil(CHUNK)
    }

    pub fn launch(&self, stream: &mut Stream, tasks: &Tasks, answers: Address, token_ids: Option<Address>) {
        let vocab_size = tasks.bounds.vocab_size;
        let rows = tasks.draws.views.len();
        let draws = self.arguments(stream, &tasks.draws, vocab_size);
        if let Some(draws) = draws {
            let edit = EditArguments { views: draws.views, tasks: draws.tasks, answers, undoes: 0, unused: 0 };
            if tasks.has_edits {
                stream.launch(self.edit, rows, &edit, Cost::default());
            }
            self.survey_for(stream, self.draw, rows, &draws);
            if tasks.undoes_edits {
                stream.launch(self.edit, rows, &EditArguments { undoes: 1, ..edit }, Cost::default());
            }
        }
        if let Some(scores) = self.arguments(stream, &tasks.scores, vocab_size) {
            self.survey_for(stream, self.score, tasks.scores.views.len(), &scores);
        }
        if let Some((draws, token_ids)) = draws.zip(token_ids) {
            let arguments = NamingArguments { tasks: draws.tasks, token_ids, rows: rows as u32, unused: 0 };
            stream.launch(self.name_tokens, rows.div_ceil(NAMING_THREADS), &arguments, Cost::default());
        }
    }

    fn arguments<T: Pod>(&self, stream: &mut Stream, table: &Table<T>, vocab_size: usize) -> Option<RowArguments> {
        (!table.views.is_empty()).then(|| RowArguments {
            views: stream.table(&table.views),
            tasks: stream.table(&table.tasks),
            summaries: self.summaries.address,
            columns: vocab_size as u32,
            chunks: vocab_size.div_ceil(CHUNK) as u32,
        })
    }

    /// Launches `survey`, and then the kernel that reads its summaries.
    fn survey_for(&self, stream: &mut Stream, reader: Kernel<RowArguments>, rows: usize, arguments: &RowArguments) {
        let chunks = arguments.chunks as usize;
        let logit_bytes = rows * arguments.columns as usize * size_of::<f32>();
        stream.launch(self.survey, rows * chunks.div_ceil(SURVEY_WARPS), arguments, Cost::moving(logit_bytes));
        stream.launch(reader, rows, arguments, Cost::moving(rows * chunks * SUMMARY_BYTES));
    }
}
