//! A vision tower as a program, and the order in which its operations may be cut into pieces.

use std::ops::Range;

use crate::ids::BufferId;
use crate::operation::Operation;
use crate::program::Program;

/// What a runner needs to know to take a crop through a tower's program. A row of the forward section is a patch, and a
/// row of the head is a token.
#[derive(Clone, Debug)]
pub struct TowerPlan {
    /// The host writes each patch's values here, before the first pass reaches its row.
    pub patches: BufferId,
    /// It writes the position embeddings to this, which is the residual stream.
    pub positions: Option<BufferId>,
    /// It writes the cosines and then the sines of each pair of a head's channels to this.
    pub rotations: Option<BufferId>,
    /// Each pass has to finish all rows before the next starts. It may take them in any number of batches.
    pub passes: Vec<Pass>,
}

#[derive(Clone, Debug)]
pub struct Pass {
    pub kind: PassKind,
    /// These are of the head in a merger, and otherwise of the forward section.
    pub operations: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PassKind {
    /// Its operations take each patch by itself.
    Patches,
    /// Its one operation attends to the whole crop, or to a window.
    Attention { is_windowed: bool },
    /// It pools the patches of each token, and leaves this part of the token's row in `output`.
    Merger { part: usize, output: BufferId },
}

impl Pass {
    pub fn operations<'a>(&self, program: &'a Program) -> &'a [Operation] {
        let section = if let PassKind::Merger { .. } = self.kind { &program.head } else { &program.forward };
        &section[self.operations.clone()]
    }

    /// Returns the multiply-adds for one row. In attention, they are for one row and one patch that it sees.
    pub fn work(&self, program: &Program) -> usize {
        let of_operation = |operation: &Operation| match operation {
            Operation::Project(project) => program.linears[project.linear].weights_each(),
            Operation::SelfAttend(attend) => 2 * attend.heads * attend.head_size,
            _ => 0,
        };
        self.operations(program).iter().map(of_operation).sum::<usize>().max(1)
    }
}
