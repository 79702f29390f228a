//! Incremental detokenization: turns one choice's token bytes into text that is safe to send, and finds stop strings.

use std::sync::Arc;

#[derive(Debug, Default)]
pub struct Stops {
    /// The stop strings, none of which may be empty.
    pub strings: Vec<String>,
    /// Whether the stop string stays in the text.
    pub keep: bool,
}

/// The text of one choice as it grows. What it returns adds up to the same however the bytes were grouped into pieces.
pub struct OutputText {
    stops: Arc<Stops>,
    /// The bytes of a UTF-8 character that is not complete yet.
    partial: Vec<u8>,
    /// Text that may turn out to begin a stop string.
    held: String,
    /// How many more pieces come before a stop string counts.
    unstoppable_pieces: usize,
}

impl OutputText {
    /// A stop string that ends within the first `min_pieces` is ordinary text.
    pub fn new(stops: Arc<Stops>, min_pieces: usize) -> Self {
        Self { stops, partial: Vec::new(), held: String::new(), unstoppable_pieces: min_pieces }
    }

    /// Returns the text that is now certain, and the stop string that ends it, if any. With `is_last`, nothing is held
    /// back, and a cut character becomes U+FFFD.
    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> (String, Option<&str>) {
        let old_len = self.held.len();
        self.decode(bytes, is_last);
        self.find_stop(old_len, is_last)
    }

    /// Like [`Self::push`], for bytes that are not searched for stop strings.
    pub fn pass(&mut self, bytes: &[u8], is_last: bool) -> String {
        self.decode(bytes, is_last);
        self.unstoppable_pieces = self.unstoppable_pieces.saturating_sub(1);
        std::mem::take(&mut self.held)
    }

    fn decode(&mut self, bytes: &[u8], is_last: bool) {
        self.partial.extend_from_slice(bytes);
        let cut = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = !is_last && std::str::from_utf8(cut).is_err_and(|error| error.error_len().is_none());
        let complete = self.partial.len() - if may_go_on { cut.len() } else { 0 };
        self.held.push_str(&String::from_utf8_lossy(&self.partial[..complete]));
        self.partial.drain(..complete);
    }

    /// Searches the held text for a stop string that ends after its first `old_len` bytes, which were searched before.
    fn find_stop(&mut self, old_len: usize, is_last: bool) -> (String, Option<&str>) {
        let stops = if self.unstoppable_pieces > 0 { &[][..] } else { &self.stops.strings };
        self.unstoppable_pieces = self.unstoppable_pieces.saturating_sub(1);
        // The first to end wins, since a later one might not have arrived yet. Comparing at each new end is much
        // cheaper than a search, which would prepare each long stop string anew for every token.
        let mut ends = (old_len + 1..=self.held.len()).filter(|&end| self.held.is_char_boundary(end));
        let found = ends.find_map(|end| {
            let stop = stops.iter().filter(|stop| self.held[..end].ends_with(*stop)).max_by_key(|stop| stop.len())?;
            Some((end - stop.len(), stop))
        });
        if let Some((start, stop)) = found {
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
        let (mut output, mut text) = (OutputText::new(Arc::clone(stops), 0), String::new());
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
    fn a_stop_that_ends_before_the_minimum_is_text() {
        let mut output = OutputText::new(Arc::new(Stops { strings: vec!["ab".into()], keep: false }), 2);
        let pushed = [&b"ab"[..], b"ab", b"ca", b"b"].map(|piece| {
            let (text, stop) = output.push(piece, false);
            (text, stop.is_some())
        });
        assert_eq!(pushed.clone().map(|(text, _)| text).concat(), "ababc");
        assert_eq!(pushed.map(|(_, has_stopped)| has_stopped), [false, false, false, true]);
    }

    #[test]
    fn only_what_may_begin_a_stop_is_held_back() {
        let mut output = OutputText::new(Arc::new(Stops { strings: vec!["END".into()], keep: false }), 0);
        assert_eq!(output.push(b"the EN", false), ("the ".into(), None));
        assert_eq!(output.push(b"VY", false), ("ENVY".into(), None));
    }
}
