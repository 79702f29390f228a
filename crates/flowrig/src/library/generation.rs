//! The library's stream of a reply, which can be read with or without blocking.

use std::fmt;

use flowrig_server::{Ending, Output};

use super::Error;

/// What one token has added. Its text is empty while a character, or a possible stop string, is incomplete.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Chunk {
    /// More of the answer.
    pub text: String,
    /// More of the thought that a reasoning model writes before its answer.
    pub reasoning: String,
    /// Set in the last chunk.
    pub finish: Option<Finish>,
}

/// Why a generation has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model has finished, or has written a stop string.
    Stop,
    /// It has reached `max_tokens` or the end of the context.
    Length,
}

/// An iterator of chunks that blocks for each. Dropping it cancels the work.
#[must_use]
pub struct Generation(pub(super) Option<Output>);

impl Generation {
    /// The next chunk, without blocking. It works in any async runtime.
    pub async fn next_chunk(&mut self) -> Option<Result<Chunk, Error>> {
        let Some(delta) = self.0.as_mut()?.next().await.map_err(Error::generating).transpose() else {
            self.0 = None;
            return None;
        };
        self.0.take_if(|_| delta.is_err());
        Some(delta.map(|delta| Chunk {
            text: delta.parts.text(),
            reasoning: delta.parts.reasoning(),
            finish: delta.ending.map(|ending| if ending == Ending::Length { Finish::Length } else { Finish::Stop }),
        }))
    }
}

impl Iterator for Generation {
    type Item = Result<Chunk, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        // On a thread of a Tokio runtime, a task that has used up its budget would wait here for ever.
        pollster::block_on(tokio::task::coop::unconstrained(self.next_chunk()))
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Generation").finish_non_exhaustive()
    }
}
