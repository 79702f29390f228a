//! Decides which failed requests to the hub are worth another try, and how long to wait before it.

use std::fmt::Display;
use std::time::Duration;

use crate::Error;

pub(super) const NETWORK_REMEDY: &str = "check the network and HF_ENDPOINT, then run the command again";
/// The delay doubles with each try.
const FIRST_DELAY: Duration = Duration::from_millis(500);

/// Why one try failed.
pub(super) struct Failure {
    pub problem: String,
    pub remedy: String,
    /// The least time to wait before another try, or `None` if that would fail in the same way.
    pub retry_after: Option<Duration>,
}

impl Failure {
    pub fn permanent(problem: impl Display, remedy: impl Display) -> Self {
        Self { problem: problem.to_string(), remedy: remedy.to_string(), retry_after: None }
    }

    pub fn transient(problem: impl Display) -> Self {
        Self { retry_after: Some(Duration::ZERO), ..Self::permanent(problem, NETWORK_REMEDY) }
    }

    pub fn about(self, subject: &str) -> Error {
        Error::new(subject, self.problem, self.remedy)
    }
}

#[derive(Clone, Copy)]
pub(super) struct RetryPolicy {
    tries: u32,
    longest_wait: Duration,
}

impl RetryPolicy {
    /// The policy for a model with no cached copy. It waits out the hub's rate limits, which last five minutes.
    pub const REQUIRED: Self = Self { tries: 6, longest_wait: Duration::from_secs(310) };
    /// The policy for a newer commit of a model that could start from the cache. It gives up within seconds.
    pub const UPDATE: Self = Self { tries: 3, longest_wait: Duration::from_secs(5) };

    pub fn run<T>(self, subject: &str, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        let mut tries = 0;
        loop {
            let mut failure = match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            tries += 1;
            let Some(asked) = failure.retry_after else { return Err(failure) };
            if asked > self.longest_wait {
                failure.remedy = format!("run the command again in {} seconds, as the hub asks", asked.as_secs());
                return Err(failure);
            }
            if tries == self.tries {
                failure.problem += &format!(", in the last of {tries} tries");
                return Err(failure);
            }
            // The jitter keeps replicas that failed together from coming back together.
            let delay = asked.max(FIRST_DELAY * (1 << (tries - 1))) + FIRST_DELAY.mul_f64(rand::random_range(0.0..0.5));
            tracing::warn!("{subject}: {}; trying again in {delay:.1?}", failure.problem);
            std::thread::sleep(delay);
        }
    }
}
