//! The interface through which a job's output becomes the text of one API.

use flowrig_protocol::ApiError;

use crate::{Delta, Job, Output};

/// A request's body is read into the job to run and the writer of its reply.
pub(super) type ParsedRequest = (Job, Box<dyn Writer>);

/// Holds the state of one reply. A stream calls `delta` for each token and then `end` or `fail`, which return
/// server-sent events. Any other reply is one call of `whole`.
pub(super) trait Writer: Send {
    fn whole(&mut self, output: &Output, choices: Vec<Delta>) -> String;

    fn delta(&mut self, output: &Output, delta: Delta) -> String;

    /// Advances the state past a delta whose text another worker has already sent.
    fn replay(&mut self, output: &Output, delta: Delta) {
        self.delta(output, delta);
    }

    fn end(&mut self, output: &Output) -> String;

    fn fail(&mut self, output: &Output, error: &ApiError) -> String;
}
