//! Replaces the awaited tokens of a step by ids that tell the device which of its answers to take.

use flowrig_step::{AWAITED, ExecutorError, RequestId, Span, Want};

/// `ids_of` returns the ids for a request's awaited tokens, in their order. They are the last tokens of its span, and
/// each of its histories ends with the first few of them.
pub(crate) fn resolve_awaited<'a>(
    spans: &mut [Span],
    ids_of: impl Fn(RequestId) -> &'a [u32],
) -> Result<(), ExecutorError> {
    for Span { request, tokens, queries, .. } in spans.iter_mut().filter(|span| span.tokens.last() == Some(&AWAITED)) {
        let histories = queries.iter_mut().filter_map(|query| match &mut query.want {
            Want::Sample(draw) => Some(&mut draw.history.tokens),
            Want::Score(_) => None,
        });
        for tokens in histories.chain([tokens]) {
            let count = tokens.iter().rev().take_while(|&&token| token == AWAITED).count();
            let ids = ids_of(*request).get(..count).ok_or("a step awaits a token that is not being sampled")?;
            let known = tokens.len() - count;
            tokens[known..].copy_from_slice(ids);
        }
    }
    Ok(())
}
