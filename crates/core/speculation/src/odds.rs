//! How often guesses have been right lately, for each level of confidence.

pub(crate) const LEVELS: usize = 16;
/// A rate is the mean of about this many guesses.
const MEMORY: f64 = 24.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Guess {
    pub token: u32,
    /// Below `LEVELS`. Higher is surer.
    pub level: usize,
}

pub(crate) struct Odds {
    levels: [f64; LEVELS],
    overall: f64,
}

impl Default for Odds {
    fn default() -> Self {
        Self { levels: std::array::from_fn(|level| (level + 1) as f64 / (level + 4) as f64), overall: 0.6 }
    }
}

impl Odds {
    /// For a guess that has not been made yet.
    pub fn overall(&self) -> f64 {
        self.overall
    }

    /// For each guess, the chance that it and all before it are right.
    pub fn chances(&self, guesses: &[Guess]) -> impl Iterator<Item = f64> {
        guesses.iter().scan(1.0, |chance, guess| {
            *chance *= self.levels[guess.level];
            Some(*chance)
        })
    }

    pub fn learn(&mut self, guesses: &[Guess], truth: &[u32]) {
        for (guess, &token) in guesses.iter().zip(truth) {
            for rate in [&mut self.levels[guess.level], &mut self.overall] {
                *rate += (f64::from(u8::from(guess.token == token)) - *rate) / MEMORY;
            }
            if guess.token != token {
                break;
            }
        }
    }
}
