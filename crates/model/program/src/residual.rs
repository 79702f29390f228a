//! What a body reads of the residual stream, and where its output goes. Bodies know nothing else of the stream.

use flowrig_spec::Role;

use crate::builder::{Builder, Purpose};
use crate::ids::{BufferId, LinearId, NormId};
use crate::operation::{Operation, Project, Store};

/// The input of a body, or of the output layer: a buffer, and a norm that whatever reads it has to apply.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub buffer: BufferId,
    pub norm: Option<NormId>,
}

impl Builder<'_> {
    /// Returns the input of the body whose norm has this role. A body calls this once, before it declares or emits
    /// anything else, since this may emit operations.
    pub fn source(&mut self, role: Role) -> Source {
        Source { norm: Some(self.residual_norm(role)), buffer: self.hidden(Purpose::Residual) }
    }

    /// Returns where a body stores its output, and how.
    pub fn destination(&mut self) -> (BufferId, Store) {
        (self.hidden(Purpose::Residual), Store::Add)
    }

    /// Projects a source into a buffer, as every body does first.
    pub fn project(&mut self, source: Source, linear: LinearId, purpose: Purpose) -> BufferId {
        let Source { buffer: input, norm } = source;
        let output = self.buffer(purpose, self.program.linears[linear].outputs());
        self.emit(Operation::Project(Project { input, norm, linear, output, store: Store::Overwrite }));
        output
    }
}
