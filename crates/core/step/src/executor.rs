//! What turns steps into outcomes, and all that a scheduler knows of it.

use crate::{Draft, DraftRound, ImageEncoder, Masks, Outcome, Step};

/// The sizes and abilities of an executor, which are all that a scheduler knows of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Capacity {
    pub blocks: usize,
    /// The number of positions in a block.
    pub block_size: usize,
    pub block_bytes: usize,
    /// A sequence has one block table for each entry, and at least one unless the model is an encoder. An entry is the
    /// sliding window of that table's layers, or `None` for full attention.
    pub windows: Vec<Option<usize>>,
    /// The number of state slots, and the size of each. Both are zero if the model has no recurrent layers. Otherwise
    /// there are at least two slots.
    pub states: usize,
    pub state_bytes: usize,
    pub vocab_size: usize,
    pub max_step_tokens: usize,
    /// How many steps may be submitted before the first is waited for.
    pub steps_in_flight: usize,
    /// Whether a step that is not guided may be followed by one more, with [`AWAITED`](crate::AWAITED) for the tokens
    /// that it samples.
    pub runs_ahead: bool,
    /// Whether the model gives a pooled vector for each prompt, and no tokens.
    pub pools: bool,
    /// Whether a prompt has to be one span, as it does in an encoder and for a mean over its tokens. No part of it can
    /// then come from the prefix cache.
    pub takes_whole_prompts: bool,
    pub image_encoder: Option<ImageEncoder>,
}

impl Capacity {
    /// Returns the most blocks that a table with this window holds at once.
    pub fn max_table_len(&self, window: Option<usize>) -> usize {
        // The positions of a step, and those before them that it attends to, may start anywhere in a block.
        window.map_or(usize::MAX, |window| (window - 1 + self.max_step_tokens).div_ceil(self.block_size) + 1)
    }

    /// Returns the longest sequence that the cache can hold. With a window in every layer, there may be no limit.
    pub fn max_tokens(&self) -> usize {
        let mut limits = Vec::from_iter(self.windows.iter().map(|&window| self.max_table_len(window)));
        limits.sort_unstable();
        let mut left = self.blocks;
        for (index, &limit) in limits.iter().enumerate() {
            let share = left / (limits.len() - index);
            if share < limit {
                return share * self.block_size;
            }
            left -= limit;
        }
        usize::MAX
    }

    /// Returns the size of a stripe, which is the block with the same index in each of a sequence's tables.
    pub fn stripe_bytes(&self) -> usize {
        self.windows.len() * self.block_bytes
    }
}

/// A failure after which the executor cannot go on.
pub type ExecutorError = Box<dyn std::error::Error + Send + Sync>;

/// Runs steps in the order of submission.
pub trait Executor {
    fn capacity(&self) -> Capacity;

    fn submit(&mut self, step: Step) -> Result<(), ExecutorError>;

    /// Returns the outcome of the oldest step that has not been waited for. `masks` are the grammar masks for that
    /// step.
    fn wait(&mut self, masks: Masks) -> Result<Outcome, ExecutorError>;

    /// Runs a round of the model's learned drafter, and returns a draft token for each row. It has none for a sequence
    /// that did not both sample and feed the drafter in the last step.
    fn draft(&mut self, round: &DraftRound) -> Result<Vec<Option<Draft>>, ExecutorError> {
        Ok(vec![None; round.rows.len()])
    }
}
