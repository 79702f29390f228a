//! The trial of a model that pools, which compares the vectors of a few texts.

use anyhow::{Result, anyhow, ensure};
use flowrig_runner::Runner;
use flowrig_spec::ModelSpec;
use flowrig_step::{RequestId, Span};

use crate::trial::MAX_ERROR;

/// Kernels take different tiles for texts of these lengths.
pub(crate) const LENGTHS: [usize; 5] = [230, 40, 22, 5, 1];

fn texts(spec: &ModelSpec) -> Vec<Span> {
    let text = |(index, len): (usize, usize)| {
        let token = |position: usize| (((position + index).pow(2) * 31 + position) % spec.vocab_size) as u32;
        let tokens = (0..len.min(spec.max_positions)).map(token).collect();
        Span { request: RequestId(index as u64), tokens, ..Span::default() }
    };
    LENGTHS.into_iter().enumerate().map(text).collect()
}

fn pool(runner: &mut Runner, texts: &[Span]) -> Result<Vec<f32>> {
    let vectors: Result<Vec<_>, _> = runner.pool_texts(texts)?.into_iter().collect();
    Ok(vectors.map_err(|_| anyhow!("its results are not finite"))?.concat())
}

/// Returns the vectors of all texts, one after the other.
pub(crate) fn vectors(mut runner: Runner, spec: &ModelSpec) -> Result<Vec<f32>> {
    pool(&mut runner, &texts(spec))
}

pub(crate) fn check(mut runner: Runner, spec: &ModelSpec, expected: &[f32]) -> Result<()> {
    let texts = texts(spec);
    let together = pool(&mut runner, &texts)?;
    let width = expected.len() / texts.len();
    let is_close = |(own, expected): &(&[f32], &[f32])| {
        let error: f32 = own.iter().zip(*expected).map(|(own, expected)| (own - expected).powi(2)).sum();
        // A classifier's one logit may be near zero by chance.
        error <= MAX_ERROR.powi(2) * expected.iter().map(|value| value * value).sum::<f32>().max(1.0)
    };
    let stray = together.chunks(width).zip(expected.chunks(width)).filter(|pair| !is_close(pair)).count();
    // Rounding can send a text's one pooled token to another expert.
    let allowed = usize::from(spec.has_experts());
    ensure!(stray <= allowed, "its results differ from the CPU's for {stray} of {} texts", texts.len());
    for (text, together) in texts.chunks(1).zip(together.chunks(width)) {
        ensure!(pool(&mut runner, text)? == together, "its bits depend on the size of a step");
    }
    Ok(())
}
