//! Works out what a program asks of a GPU, before anything is loaded.

use std::collections::BTreeMap;
use std::io;

use flowrig_program::{Buffer, Operation, Program};

use crate::geometry::{
    HeadShape, MAX_EXPERTS, MAX_HEAD_SIZE, MAX_INDEX_HEAD_SIZE, MAX_QUERY_SIZE, MAX_SCAN_KEY_SIZE, padded,
};
use crate::workspace::Scratch;
use crate::{attention, experts, index, linear, sampler, self_attention};

/// The most token ids. More could overflow the integer sums of sampling.
const MAX_VOCABULARY: usize = (1 << 19) - 1;
const MAX_HEAD_ROWS: usize = 256;

/// Refuses a program that the kernels cannot compute.
pub(crate) fn check_limits(program: &Program) -> io::Result<()> {
    let head_sizes = program.paged_caches.iter().map(|cache| cache.key_head_size.max(cache.value_head_size));
    let encoder_head_sizes = program.device_operations().filter_map(|operation| match operation {
        Operation::SelfAttend(attend) => Some(attend.head_size),
        _ => None,
    });
    let scan_key_sizes = program.device_operations().filter_map(|operation| match operation {
        Operation::Scan(scan) => Some(scan.key_head_size),
        _ => None,
    });
    let query_sizes = program.device_operations().filter_map(|operation| match operation {
        Operation::Attend(attend) if attend.is_latent => Some(4 * HeadShape::of(program, attend).query_quads()),
        _ => None,
    });
    let index_head_sizes = program.device_operations().filter_map(|operation| match operation {
        Operation::Index(index) => Some(HeadShape::of_index(program, index).key_size),
        _ => None,
    });
    let limits = [
        ("`kv_lora_rank` plus `qk_rope_head_dim`", query_sizes.max(), MAX_QUERY_SIZE),
        ("size of an indexer's head", index_head_sizes.max(), MAX_INDEX_HEAD_SIZE),
        ("`head_dim`", head_sizes.chain(encoder_head_sizes).max(), MAX_HEAD_SIZE),
        ("`linear_key_head_dim` or Mamba state size", scan_key_sizes.max(), MAX_SCAN_KEY_SIZE),
        ("number of experts", program.mixtures.iter().map(|mixture| mixture.routing.experts).max(), MAX_EXPERTS),
        ("`vocab_size`", Some(program.vocab_size), MAX_VOCABULARY),
    ];
    match limits.into_iter().find(|&(_, size, limit)| size > Some(limit)) {
        Some((name, Some(size), limit)) => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!("the model's {name} is {size}, and a GPU takes at most {limit}; use --device cpu"),
        )),
        _ => Ok(()),
    }
}

/// The memory that a program works in, besides its parameters and its caches.
pub(crate) struct WorkingMemory {
    /// The most rows that the LM head takes at once.
    pub head_rows: usize,
    /// The numbers of rows and columns of each of the program's buffers.
    pub buffers: Vec<[usize; 2]>,
    /// The most bytes that any operation needs in each scratch buffer.
    pub scratch: BTreeMap<Scratch, usize>,
}

impl WorkingMemory {
    pub fn of(program: &Program, step_rows: usize, max_buffer_bytes: usize) -> Self {
        let head_rows =
            (max_buffer_bytes / (4 * padded(program.vocab_size.max(1)))).clamp(1, MAX_HEAD_ROWS).min(step_rows);
        let shape = |buffer: &Buffer| [buffer.rows(step_rows, head_rows), buffer.columns];
        let buffers = Vec::from_iter(program.buffers.iter().map(shape));
        let encoding = |input: usize| linear::scratch_needs(buffers[input][0], buffers[input][1]);

        let mut needs = vec![sampler::ANSWERS];
        needs.extend(program.logits.iter().flat_map(|_| sampler::scratch_needs(head_rows, program.vocab_size)));
        for operation in program.device_operations() {
            match operation {
                Operation::Project(project) => needs.extend(encoding(project.input)),
                Operation::Attend(attend) => {
                    needs.extend(attention::scratch_needs(program, attend, step_rows, max_buffer_bytes));
                }
                Operation::SelfAttend(attend) => needs.extend(self_attention::scratch_needs(attend, step_rows)),
                Operation::Index(own) => needs.extend(index::scratch_needs(program, own, step_rows, max_buffer_bytes)),
                Operation::Experts(mix) => {
                    let mixture = &program.mixtures[mix.mixture];
                    needs.extend(experts::scratch_needs(program, mixture, buffers[mix.input][0]));
                    needs.extend([mix.input, mix.inner].into_iter().flat_map(encoding));
                }
                _ => {}
            }
        }
        // Of the needs for one purpose, the map keeps the last, which is then the largest.
        needs.sort_unstable();
        let mut scratch = BTreeMap::new();
        scratch.extend(needs);
        Self { head_rows, buffers, scratch }
    }

    /// Returns the size in bytes of each buffer and of each scratch buffer.
    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        self.buffers.iter().map(|&[rows, columns]| 4 * rows * padded(columns)).chain(self.scratch.values().copied())
    }
}
