//! What of a model the GPU's kernels can compute.

use std::io;

use flowrig_spec::{Gate, LayerSpec, ModelSpec};

/// What fits into workgroup memory on every adapter.
const MAX_HEAD_SIZE: usize = 192;

fn missing_kernel(LayerSpec { attention, feed_forward, output_norms }: &LayerSpec) -> Option<String> {
    let short_context = |window| format!("a sliding window, which --max-model-len {window} would make needless");
    let needs = [
        (feed_forward.routing.is_some(), "experts"),
        (feed_forward.gate != Gate::Silu, "a gate other than SiLU"),
        (*output_norms, "norms after attention and the feed-forward layers"),
        (attention.head_norms, "norms of queries and keys"),
        (attention.sinks, "attention sinks"),
        (attention.score_cap.is_some(), "a soft cap on attention scores"),
    ];
    (needs.into_iter().find(|&(is_needed, _)| is_needed).map(|(_, name)| name.into()))
        .or_else(|| (attention.head_size > MAX_HEAD_SIZE).then(|| format!("a `head_dim` above {MAX_HEAD_SIZE}")))
        .or_else(|| attention.window.map(short_context))
}

pub(crate) fn check(spec: &ModelSpec) -> io::Result<()> {
    match spec.layers.iter().find_map(missing_kernel).or(spec.logit_cap.map(|_| "a soft cap on logits".into())) {
        Some(name) => Err(io::Error::other(format!("a GPU cannot run a model with {name}; use --device cpu"))),
        None => Ok(()),
    }
}
