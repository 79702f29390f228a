//! The recent acceptance rates of draft tokens, for each level of confidence that a drafter gives them.

pub(crate) const CONFIDENCE_LEVELS: usize = 16;
/// A rate is a moving average over about this many draft tokens.
const AVERAGED_TOKENS: f64 = 24.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DraftToken {
    pub id: u32,
    /// How sure the drafter is, from zero up to but not including [`CONFIDENCE_LEVELS`].
    pub confidence: usize,
}

pub(crate) struct AcceptanceRates {
    by_confidence: [f64; CONFIDENCE_LEVELS],
    /// The rate to expect for a draft token that has not been made yet.
    pub overall: f64,
}

impl Default for AcceptanceRates {
    fn default() -> Self {
        Self { by_confidence: std::array::from_fn(|level| (level + 1) as f64 / (level + 4) as f64), overall: 0.6 }
    }
}

impl AcceptanceRates {
    /// Returns for each draft token the chance that it and all before it are accepted.
    pub fn chances(&self, drafts: &[DraftToken]) -> impl Iterator<Item = f64> {
        drafts.iter().scan(1.0, |chance, draft| {
            *chance *= self.by_confidence[draft.confidence];
            Some(*chance)
        })
    }

    /// Updates the rates from `drafts` and the tokens that were sampled in their places.
    pub fn learn(&mut self, drafts: &[DraftToken], sampled: &[u32]) {
        for (draft, &token) in drafts.iter().zip(sampled) {
            for rate in [&mut self.by_confidence[draft.confidence], &mut self.overall] {
                *rate += (f64::from(u8::from(draft.id == token)) - *rate) / AVERAGED_TOKENS;
            }
            if draft.id != token {
                break;
            }
        }
    }
}
