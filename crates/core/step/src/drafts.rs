//! How a learned drafter, which an executor runs beside the target model, is asked for draft tokens.

use crate::{BlockTable, RequestId};

/// Asks for one more draft token for each of some sequences. The rounds for a step come after the step before it has
/// been waited for, and each has only sequences that got a token in the round before.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DraftRound {
    pub rows: Vec<DraftRow>,
    /// Whether the host waits for the tokens. All rounds of a step agree in this, and have to wait unless the executor
    /// runs ahead.
    pub waits: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DraftRow {
    pub request: RequestId,
    /// The position of the draft token. The drafter's row for it lies two positions earlier.
    pub position: usize,
    /// These cover the drafter's row. The first round needs none, since the step before has cached its rows.
    pub tables: Vec<BlockTable>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draft {
    /// This is [`AWAITED`](crate::AWAITED) if the round does not wait.
    pub id: u32,
    /// The drafter's own probability of the token, if the host has it.
    pub probability: Option<f32>,
}
