//! The tokens before a span, for models that embed n-grams.

/// The last few tokens before some position, the nearest first. Those that would lie before the sequence's start are
/// zero. They travel with each span, so that an executor keeps nothing but its caches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Preceding(pub [u32; Self::LEN]);

impl Preceding {
    pub const LEN: usize = 7;

    /// Returns what precedes the position after `tokens`, if this precedes the first of them.
    pub fn then(self, tokens: &[u32]) -> Self {
        let earlier = tokens.iter().rev().copied().chain(self.0);
        let mut next = Self::default();
        next.0.iter_mut().zip(earlier).for_each(|(place, token)| *place = token);
        next
    }

    /// Returns what precedes the position after `tokens`, with which a sequence starts.
    pub fn after(tokens: &[u32]) -> Self {
        Self::default().then(tokens)
    }
}
