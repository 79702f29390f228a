//! Lowers the norms over more columns than one rank has, such as a norm over all heads.

use std::ops::Range;

use flowrig_spec::{AttentionSpec, Role};

use crate::ids::BufferId;
use crate::lower::builder::{Builder, Purpose};
use crate::operation::{Columns, Exchange, Normalise, Operation, Store, SumSquares};

/// A rank's share of a norm whose one group spans the ranks of a stage. Its norm is from [`Builder::cut_norm`].
pub(crate) struct NormShare {
    pub normalise: Normalise,
    /// Of the ranks that hold the same columns, only one adds their squares.
    pub is_counted: bool,
}

impl Builder<'_> {
    /// Emits these norms. With tensor parallelism, one narrow sum over the ranks first gives all their mean squares.
    pub fn normalise_across_ranks(&mut self, shares: &[NormShare]) {
        if self.shard.layout.tensor == 1 {
            return shares.iter().for_each(|share| self.emit(Operation::Normalise(share.normalise)));
        }
        let [term, sums] = [Purpose::Term, Purpose::MeanSquares].map(|purpose| self.buffer(purpose, shares.len()));
        for (first, &NormShare { normalise: Normalise { input, len, norm, .. }, is_counted }) in
            shares.iter().enumerate()
        {
            let scale = if is_counted { (self.program.norms[norm].whole_len as f32).recip() } else { 0.0 };
            self.emit(Operation::SumSquares(SumSquares { input, len, scale, output: Columns { buffer: term, first } }));
        }
        self.emit(Operation::Exchange(Exchange::StartSum { term, scatters: false }));
        self.emit(Operation::Exchange(Exchange::FinishSum { output: sums, store: Store::Overwrite }));
        for (first, share) in shares.iter().enumerate() {
            let mean_square = Some(Columns { buffer: sums, first });
            self.emit(Operation::Normalise(Normalise { mean_square, ..share.normalise }));
        }
    }

    /// Normalises the queries of all heads together, and the keys too, in the buffer `qkv` that starts with them.
    pub fn normalise_all_heads(
        &mut self,
        spec: &AttentionSpec,
        qkv: BufferId,
        heads: &Range<usize>,
        kv_heads: &Range<usize>,
    ) {
        let size = spec.head_size;
        // Ranks that share a KV head divide its query heads, so exactly one of them has the first.
        let has_first_query = heads.start.is_multiple_of(spec.heads / spec.kv_heads);
        let sides = [
            (Role::QueryNorm, spec.heads, heads, 0, true),
            (Role::KeyNorm, spec.kv_heads, kv_heads, heads.len() * size, has_first_query),
        ];
        let shares = sides.map(|(role, count, own, first, is_counted)| {
            let norm = self.cut_norm(role, count * size, own.start * size..own.end * size);
            let columns = Columns { buffer: qkv, first };
            let whole_rows = Normalise::of_rows(qkv, norm, own.len() * size, qkv, Store::Overwrite);
            NormShare { normalise: Normalise { input: columns, output: columns, ..whole_rows }, is_counted }
        });
        self.normalise_across_ranks(&shares);
    }
}
