//! Where a device that runs ahead keeps the tokens that it has sampled, so that later work can use them unseen by the
//! host.

/// To a device that runs ahead, token id `FIRST_ANSWER + n` stands for the token in its answer slot `n`. Such ids may
/// be among the tokens of a span, and in the output that a query's penalties count.
pub const FIRST_ANSWER: u32 = 1 << 31;

/// The submissions that have queries take turns among the parts of a buffer of slots. An answer thus stays while the
/// next three of them run, which is enough for a step, a learned drafter's rounds and the step that verifies them.
#[derive(Clone, Copy, Debug)]
pub struct AnswerSlots {
    /// The most queries that one submission can have.
    pub max_answers: usize,
    turn: usize,
}

impl AnswerSlots {
    const TURNS: usize = 4;

    pub const fn new(max_answers: usize) -> Self {
        Self { max_answers, turn: 0 }
    }

    /// Returns the number of slots in the whole buffer.
    pub const fn total(self) -> usize {
        Self::TURNS * self.max_answers
    }

    /// Returns the slot of the query with this index in the submission that is being recorded.
    pub fn slot(self, index: usize) -> usize {
        self.turn * self.max_answers + index
    }

    /// Returns the id that stands for the token in that slot.
    pub fn id(self, index: usize) -> u32 {
        FIRST_ANSWER + self.slot(index) as u32
    }

    /// Says whether `id` stands for one of the slots.
    pub fn has(self, id: u32) -> bool {
        (id.wrapping_sub(FIRST_ANSWER) as usize) < self.total()
    }

    /// Moves on after a submission that had queries.
    pub fn end_turn(&mut self) {
        self.turn = (self.turn + 1) % Self::TURNS;
    }
}
