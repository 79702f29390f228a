//! Lowers the indexer of block-sparse attention. Each rank computes all of it, and so chooses the same positions
//! without an exchange.

use flowrig_spec::{BlockIndexer, Role, Rope};

use crate::lower::builder::{Builder, Purpose, declare};
use crate::lower::residual::Source;
use crate::operation::attention::{Index, Selection};
use crate::operation::{Columns, Operation};
use crate::program::PagedCache;

impl Builder<'_> {
    /// Returns the positions that attention sees. The model also divides the scores by a constant, which changes no
    /// choice.
    pub fn block_indexer(&mut self, indexer: BlockIndexer, source: Source, rope: &Rope, table: usize) -> Selection {
        let BlockIndexer { heads, head_size, group_len, groups } = indexer;
        let modules = [heads * head_size, head_size];
        let linear = self.linear(self.plain(Role::IndexerInput, self.spec.hidden_size, &modules, false));
        let buffer = self.project(source, linear, Purpose::IndexerInput);
        let cache = PagedCache { table, kv_heads: 1, key_head_size: head_size, value_head_size: 0 };
        // A group's key is made at its last position, but is rotated by its first.
        let lagging = Rope { lag: group_len - 1, ..rope.clone() };
        let index = Index {
            queries: Columns { buffer, first: 0 },
            heads,
            query_norm: Some(self.norm(Role::IndexerQueryNorm, head_size)),
            weights: None,
            key: Columns { buffer, first: modules[0] },
            key_norm: self.norm(Role::IndexerNorm, head_size),
            key_bias: None,
            rotations: [self.rotations(rope), self.rotations(&lagging)],
            cache: declare(&mut self.program.paged_caches, cache),
            selection: Selection { buffer: self.buffer(Purpose::Selection, groups), group_len, groups },
        };
        self.emit(Operation::Index(index));
        index.selection
    }
}
