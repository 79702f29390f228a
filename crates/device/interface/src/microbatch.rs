//! Splits a step into two microbatches, so that one can compute while the ranks sum the other, or while a GPU reads
//! the other's cache.

use flowrig_step::{Span, StateView, StateWrite};

/// Returns the two halves of a step, without their queries. They can run one after the other, since a span reads no
/// block that a later span writes. The second has at most half of the rows, rounded up, and may be empty.
pub fn halve(spans: &[Span], has_states: bool) -> [Vec<Span>; 2] {
    split(spans, spans.iter().map(|span| span.tokens.len()).sum::<usize>() / 2, has_states)
}

/// Returns at least the first `rows` rows of `spans`, and the rest.
fn split(spans: &[Span], mut rows: usize, has_states: bool) -> [Vec<Span>; 2] {
    let mut halves = [Vec::new(), Vec::new()];
    for span in spans {
        let piece = |from: usize, to: usize, state| Span {
            request: span.request,
            start: span.start + from,
            tokens: span.tokens[from..to].to_vec(),
            preceding: span.preceding.then(&span.tokens[..from]),
            tables: span.tables.clone(),
            state,
            ..Span::default()
        };
        let len = span.tokens.len();
        let states = if has_states { split_state(&span.state, span.start + rows) } else { Some(Default::default()) };
        match states.filter(|_| (1..len).contains(&rows)) {
            Some([first, second]) => {
                halves[0].push(piece(0, rows, first));
                halves[1].push(piece(rows, len, second));
            }
            None => halves[usize::from(rows == 0)].push(piece(0, len, span.state.clone())),
        }
        rows = rows.saturating_sub(len);
    }
    halves
}

/// Splits the recurrent state of a span that is cut at the position `cut`. The first half hands its state to the second
/// through a snapshot at the cut, or else through a slot that the second overwrites anyway. Returns `None` if there is
/// neither, and the span has to stay whole.
fn split_state(state: &StateView, cut: usize) -> Option<[StateView; 2]> {
    let (before, after) = state.writes.split_at(state.writes.partition_point(|write| write.end <= cut));
    // No two writes may have the same end.
    let snapshot = before.last().filter(|write| write.end == cut);
    let slot = snapshot.or(after.last())?.slot;
    let handover = snapshot.is_none().then_some(StateWrite { end: cut, slot });
    let writes = before.iter().copied().chain(handover).collect();
    Some([StateView { read: state.read, writes }, StateView { read: Some(slot), writes: after.to_vec() }])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(start: usize, len: u32, read: Option<u32>, writes: &[(usize, u32)]) -> Span {
        let writes = writes.iter().map(|&(end, slot)| StateWrite { end, slot }).collect();
        let (tokens, state) = ((0..len).collect(), StateView { read, writes });
        Span { start, tokens, state, ..Span::default() }
    }

    #[test]
    fn a_state_crosses_the_cut_in_a_slot_that_is_written_later() {
        let [first, second] = split(&[span(10, 8, Some(1), &[(12, 2), (18, 3)])], 4, true);
        assert_eq!(second[0].preceding.0[..3], [3, 2, 1]);
        assert_eq!(first[0].state, span(0, 0, Some(1), &[(12, 2), (14, 3)]).state);
        assert_eq!((second[0].start, &second[0].state), (14, &span(0, 0, Some(3), &[(18, 3)]).state));
    }

    #[test]
    fn a_state_crosses_in_a_snapshot_that_lies_at_the_cut() {
        let [first, second] = split(&[span(10, 8, Some(1), &[(14, 2), (18, 1)])], 4, true);
        assert_eq!(first[0].state, span(0, 0, Some(1), &[(14, 2)]).state);
        assert_eq!(second[0].state, span(0, 0, Some(2), &[(18, 1)]).state);
    }

    #[test]
    fn a_span_that_keeps_no_later_state_is_only_cut_if_the_model_has_none() {
        let spans = [span(0, 8, None, &[]), span(5, 1, Some(0), &[(6, 0)])];
        let lens = |has_states| {
            split(&spans, 4, has_states).map(|half| half.iter().map(|span| span.tokens.len()).sum::<usize>())
        };
        assert_eq!((lens(true), lens(false)), ([8, 1], [4, 5]));
    }
}
