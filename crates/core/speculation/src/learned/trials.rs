//! Chooses the steps that draft against the predictions, since only drafting shows whether those still hold.

use crate::is_trial;

/// A probe comes after this many steps without a draft token, and each further one after twice as many, up to the most.
const FIRST_PATIENCE: u64 = 4;
const MOST_PATIENCE: u64 = 256;
/// With more streams than this, a probe would cost too much.
const PROBED_STREAMS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Usual,
    /// A trial's steps are deep and shallow in turn, which shows the rates of the one and the time of both. A deep one
    /// assumes a high acceptance rate, and that rounds are free.
    Deep,
    Shallow,
    /// One draft token is made and verified whatever that seems to cost, in case a time was measured wrongly.
    Probe,
}

#[derive(Default)]
pub(super) struct Trials {
    steps: u64,
    /// The steps since the last draft token that was not a probe.
    idle_steps: u64,
}

impl Trials {
    pub fn mode(&self, streams: usize) -> Mode {
        let idle = self.idle_steps;
        let is_due = idle >= FIRST_PATIENCE && (idle.is_power_of_two() || idle.is_multiple_of(MOST_PATIENCE));
        match is_trial(self.steps) {
            _ if is_due && streams <= PROBED_STREAMS => Mode::Probe,
            true if self.steps.is_multiple_of(2) => Mode::Deep,
            true => Mode::Shallow,
            false => Mode::Usual,
        }
    }

    /// Moves on after a step. A deep one counts only if it has had a draft token.
    pub fn end_step(&mut self, mode: Mode, has_drafted: bool) {
        self.steps += u64::from(has_drafted || mode != Mode::Deep);
        self.idle_steps = if has_drafted && mode != Mode::Probe { 0 } else { self.idle_steps + 1 };
    }
}
