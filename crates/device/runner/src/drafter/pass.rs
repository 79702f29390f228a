//! Runs one section of a learned drafter, which all ranks do alike.

use std::io;
use std::sync::Arc;

use flowrig_device::Batch;
use flowrig_step::Span;

use crate::peers::Call;
use crate::runner::Runner;

/// A section of [`flowrig_program::Drafter`] with its rows.
#[derive(Default)]
pub struct DrafterPass {
    pub section: DrafterSection,
    /// These are rows of the step for `First`, of the last `Head` for `Next`, and of the last of those two for `Head`.
    pub selected: Vec<usize>,
    /// The positions of these spans are those within their tables, which may leave blocks out. A head has no spans.
    pub spans: Vec<Span>,
    /// The same spans with their true positions, and with only what RoPE needs.
    pub rotated: Vec<Span>,
}

#[derive(Clone, Copy, Default)]
pub enum DrafterSection {
    #[default]
    First,
    Next,
    Head,
}

impl Runner {
    /// Records a pass of the drafter. The caller submits it.
    pub fn run_drafter(&mut self, pass: &DrafterPass) -> io::Result<()> {
        self.peers.iter_mut().try_for_each(|peers| peers.announce(Call::Drafter(pass)))?;
        let program = Arc::clone(&self.program);
        let drafter = program.drafter.as_ref().ok_or_else(|| io::Error::other("the model has no learned drafter"))?;
        let DrafterPass { section, selected, spans, rotated } = pass;
        let operations = match section {
            DrafterSection::First => &drafter.first,
            DrafterSection::Next => &drafter.next,
            DrafterSection::Head => &drafter.head,
        };
        if !rotated.is_empty() {
            self.inputs.rotations.write(self.executable.as_mut(), rotated);
        }
        let looks_ahead = matches!(section, DrafterSection::Next);
        let prepared = self.prepare(Batch { rows: 0..selected.len(), selected, spans, segments: &[], looks_ahead });
        self.run(operations, &prepared)?;
        self.peers.iter_mut().try_for_each(|peers| peers.launch(self.executable.as_mut()))
    }
}
