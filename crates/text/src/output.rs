//! Turns one choice's bytes into text that is safe to send, and finds its stop strings.

use std::sync::Arc;

#[derive(Debug, Default)]
pub struct Stops {
    /// None may be empty.
    pub strings: Vec<String>,
    /// Whether the stop string stays in the text.
    pub keep: bool,
}

/// The joined pieces are the same however the bytes were grouped.
pub struct OutputText {
    stops: Arc<Stops>,
    /// The start of a character.
    partial: Vec<u8>,
    /// Text that may turn out to begin a stop string.
    held: String,
}

impl OutputText {
    pub fn new(stops: Arc<Stops>) -> Self {
        Self { stops, partial: Vec::new(), held: String::new() }
    }

    /// Returns the text that is now certain, and the stop string that ends it, if any. With `is_last`, nothing is held
    /// back, and a cut character becomes U+FFFD.
    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> (String, Option<&str>) {
        self.partial.extend_from_slice(bytes);
        let cut = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = !is_last && std::str::from_utf8(cut).is_err_and(|error| error.error_len().is_none());
        let complete = self.partial.len() - if may_go_on { cut.len() } else { 0 };
        self.held.push_str(&String::from_utf8_lossy(&self.partial[..complete]));
        self.partial.drain(..complete);

        // The first to end wins, since a later one might not have arrived yet.
        let found = self.stops.strings.iter().filter_map(|stop| Some((self.held.find(stop)?, stop)));
        if let Some((start, stop)) = found.min_by_key(|&(start, stop)| (start + stop.len(), start)) {
            self.held.truncate(if self.stops.keep { start + stop.len() } else { start });
            return (std::mem::take(&mut self.held), Some(stop));
        }
        let may_stop = |&start: &usize| self.stops.strings.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let uncertain = self.held.char_indices().map(|(start, _)| start).find(may_stop).filter(|_| !is_last);
        let rest = self.held.split_off(uncertain.unwrap_or(self.held.len()));
        (std::mem::replace(&mut self.held, rest), None)
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn run<'a>(stops: &Arc<Stops>, pieces: impl Iterator<Item = &'a [u8]>) -> (String, Option<String>) {
        let (mut output, mut text) = (OutputText::new(Arc::clone(stops)), String::new());
        for (piece, is_last) in pieces.map(|piece| (piece, false)).chain([(&[][..], true)]) {
            let (certain, stop) = output.push(piece, is_last);
            text += &certain;
            if let Some(stop) = stop {
                return (text, Some(stop.into()));
            }
        }
        (text, None)
    }

    #[test]
    fn any_grouping_of_any_bytes_gives_the_text_up_to_the_first_stop() {
        let mut random = StdRng::seed_from_u64(1);
        let alphabet: [&[u8]; 7] = [b"a", b"b", "é".as_bytes(), "😀".as_bytes(), b"\xF0\x9F", b"\xA9", b"\xFF"];
        let mut stopped = 0;
        for _ in 0..3000 {
            let bytes: Vec<u8> = (0..10).flat_map(|_| *alphabet.choose(&mut random).unwrap()).copied().collect();
            let stops =
                Arc::new(Stops { strings: vec!["abab".into(), "ba".into(), "😀é".into()], keep: random.random() });

            let whole = String::from_utf8_lossy(&bytes);
            let stop_at = |end| {
                Some((
                    end,
                    stops.strings.iter().find(|stop| whole.get(..end).is_some_and(|text| text.ends_with(*stop)))?,
                ))
            };
            let expected = match (0..=whole.len()).find_map(stop_at) {
                Some((end, stop)) => {
                    (whole[..if stops.keep { end } else { end - stop.len() }].into(), Some(stop.clone()))
                }
                None => (whole.to_string(), None),
            };
            stopped += usize::from(expected.1.is_some());
            for size in [1, 2, 3, 7, 100] {
                assert_eq!(run(&stops, bytes.chunks(size)), expected, "{bytes:?} in groups of {size}");
            }
        }
        assert!(stopped > 300);
    }

    #[test]
    fn only_what_may_begin_a_stop_is_held_back() {
        let mut output = OutputText::new(Arc::new(Stops { strings: vec!["END".into()], keep: false }));
        assert_eq!(output.push(b"the EN", false), ("the ".into(), None));
        assert_eq!(output.push(b"VY", false), ("ENVY".into(), None));
    }
}
