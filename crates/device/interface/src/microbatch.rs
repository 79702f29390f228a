//! Splits a step into two microbatches, so that one can compute while the ranks sum the other, or while a GPU reads
//! the other's cache.

use std::ops::Range;

use flowrig_step::{EncodedCrop, Span, StateView, StateWrite};

/// Returns the two halves of a step, without their queries. They can run one after the other, since a span reads no
/// block that a later span writes. The second has at most half of the rows, rounded up, and may be empty.
pub fn halve(spans: &[Span], has_states: bool) -> [Vec<Span>; 2] {
    split(spans, spans.iter().map(|span| span.tokens.len()).sum::<usize>() / 2, has_states)
}

/// Returns at least the first `rows` rows of `spans`, and the rest.
fn split(spans: &[Span], mut rows: usize, has_states: bool) -> [Vec<Span>; 2] {
    let mut halves = [Vec::new(), Vec::new()];
    for span in spans {
        let Range { start, end } = span.positions();
        let cut = first_allowed_cut(span, start + rows);
        let states = if has_states { split_state(&span.state, cut) } else { Some(Default::default()) };
        match states.filter(|_| (start + 1..end).contains(&cut)) {
            Some([first, second]) => {
                halves[0].push(piece(span, start..cut, first));
                halves[1].push(piece(span, cut..end, second));
            }
            None => halves[usize::from(rows == 0)].push(piece(span, start..end, span.state.clone())),
        }
        rows = rows.saturating_sub(span.tokens.len());
    }
    halves
}

/// Returns the first position from `position` on before which no token attends to a later one. In some models the
/// tokens of a crop do, and in an encoder, which has no block tables, all tokens do.
fn first_allowed_cut(span: &Span, position: usize) -> usize {
    match position {
        _ if position == span.start => position,
        _ if span.tables.is_empty() => span.positions().end,
        _ => span.last_in_crop(position - 1) + 1,
    }
}

fn piece(span: &Span, positions: Range<usize>, state: StateView) -> Span {
    let (before, tokens) = span.tokens[..positions.end - span.start].split_at(positions.start - span.start);
    let passed = span.crops.iter().filter(|crop| crop.positions().end <= positions.start);
    let is_inside = |crop: &&EncodedCrop| !crop.positions_in(&positions).is_empty();
    Span {
        request: span.request,
        start: positions.start,
        tokens: tokens.to_vec(),
        preceding: span.preceding.then(before),
        crops: span.crops.iter().filter(is_inside).cloned().collect(),
        saved_positions: span.saved_positions + passed.map(|crop| crop.grid.saved_positions()).sum::<usize>(),
        second_text: span.second_text,
        tables: span.tables.clone(),
        state,
        ..Span::default()
    }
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
    use flowrig_step::{BlockTable, Grid};

    use super::*;

    fn span(start: usize, len: u32, read: Option<u32>, writes: &[(usize, u32)]) -> Span {
        let writes = writes.iter().map(|&(end, slot)| StateWrite { end, slot }).collect();
        let (tokens, state) = ((0..len).collect(), StateView { read, writes });
        Span { start, tokens, state, tables: vec![BlockTable::default()], ..Span::default() }
    }

    #[test]
    fn a_cut_moves_to_the_end_of_a_crop_or_of_an_encoders_text() {
        let crop = |start| EncodedCrop::new(start, Grid { height: 2, width: 3 }, [0.0; 6].into());
        let pictured = Span { crops: vec![crop(8), crop(16)], saved_positions: 5, ..span(10, 14, None, &[]) };
        for (rows, cut) in [(1, 14), (4, 14), (6, 16)] {
            let [first, second] = split(std::slice::from_ref(&pictured), rows, false);
            assert_eq!((&first[0].crops[..], first[0].saved_positions), (&[crop(8)][..], 5));
            assert_eq!((second[0].start, &second[0].crops[..], second[0].saved_positions), (cut, &[crop(16)][..], 8));
        }
        let text = Span { tables: Vec::new(), second_text: Some(3), ..span(0, 8, None, &[]) };
        assert_eq!(split(&[text.clone(), text.clone()], 4, false), [[text.clone()], [text]]);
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
