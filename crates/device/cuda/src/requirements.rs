//! How much of a GPU's memory a program takes, and how much is left for its caches.

use std::io;

use flowrig_device::CacheSettings;
use flowrig_device::parameters::LinearReader;
use flowrig_program::Program;
use flowrig_quant::WeightFormat;
use flowrig_weights::Weights;

use crate::attention::{Attention, Indexers, SelfAttention};
use crate::exchanges::Resources;
use crate::gpu::Gpu;
use crate::linear::{Packing, Products};
use crate::matrix::Matrix;
use crate::model::buffer_shapes;
use crate::nano_batches::second_rows;
use crate::stream::Stream;

/// The logits take at most this much memory. That is enough rows for the output layer to be bound by arithmetic.
const LOGITS_BYTES: usize = 512 << 20;
/// The head of an image encoder, which has no vocabulary, takes so many rows for the same end.
const MERGER_ROWS: usize = 2048;
/// This much stays free for what is allocated while a model runs: graphs, and the tables of steps.
const SPARE_BYTES: usize = 512 << 20;
/// This allows for attention's saved states, for the scratch memory of routing and sampling,
/// and for the kernels' code.
const SCRATCH_BYTES: usize = 384 << 20;

pub(crate) fn head_rows(program: &Program, step_tokens: usize) -> usize {
    let fitting = LOGITS_BYTES.checked_div(Matrix::bytes(1, program.vocab_size)).unwrap_or(MERGER_ROWS).max(1);
    step_tokens.min(1 << fitting.ilog2())
}

/// Returns the size of the weights on a GPU. It may exceed [`Weights::bytes`], since some codes are widened.
pub(crate) fn weight_bytes(gpu: &Gpu, weights: &Weights, wanted: Option<WeightFormat>) -> usize {
    let bytes = |id| {
        let reader = LinearReader::of(weights.experts(id).collect(), weights.served_format(id, wanted));
        reader.experts * Packing::of(gpu, &reader).bytes()
    };
    (0..weights.program.linears.len()).map(bytes).sum()
}

/// Returns about how much memory a program takes beside its weights and its caches.
pub(crate) fn working_bytes(program: &Program, step_tokens: usize) -> usize {
    let shapes = buffer_shapes(program, step_tokens, head_rows(program, step_tokens));
    let buffers: usize = shapes.into_iter().map(|[rows, columns]| Matrix::bytes(rows, columns)).sum();
    let attention = Attention::working_bytes(program, step_tokens)
        + Indexers::working_bytes(program, step_tokens)
        + SelfAttention::working_bytes(program, step_tokens);
    let product_rows = second_rows(program, step_tokens).into_iter().chain([step_tokens]);
    let products: usize = product_rows.map(|rows| Products::working_bytes(program, rows)).sum();
    buffers + attention + products + Resources::bytes(program, step_tokens) + SCRATCH_BYTES + SPARE_BYTES
}

/// Limits the caches to what is left of the GPU's share, given how much memory was free before the model was loaded. A
/// size that the user has set is limited only by the memory itself.
pub(crate) fn cache_settings(
    stream: &Stream,
    program: &Program,
    wanted: CacheSettings,
    free_before: usize,
) -> io::Result<CacheSettings> {
    // An encoder needs no room for caches, and that of images may come after a model that has taken it.
    if program.windows.is_empty() && program.state_caches.is_empty() {
        return Ok(wanted);
    }
    let share = if wanted.max_bytes == usize::MAX { stream.gpu.memory_share } else { 1.0 };
    let kept_free = SPARE_BYTES.max(((1.0 - share) * free_before as f64) as usize);
    let left = stream.context.free_bytes()?.checked_sub(kept_free).ok_or(io::ErrorKind::OutOfMemory)?;
    Ok(CacheSettings { max_bytes: wanted.max_bytes.min(left), ..wanted })
}
