//! The Gated DeltaNet and Mamba-2: a short convolution, a recurrence, and for the former a gated norm. Each of these is
//! one job.
//!
//! The recurrence takes the rows one after the other in `f32`, in prefill as in decode, and each column of a head's
//! state is independent of the others. So a row's result is the same bits however its sequence was cut into steps, and
//! however the columns are dealt to threads.

mod decode;
mod delta;
mod job;
mod mamba;
mod strip;

use crate::convolution::Form;
use crate::isa::with_simd;
use crate::memory::{prefetch_all, with_scratch};
use crate::simd::{MAX_LANES, Simd, vectorized};
use crate::{Convolution, Kernels, Matrix, Norm, StateRows, gate};

/// The shape and the parameters of one layer, and where its states lie.
#[derive(Clone, Copy)]
pub struct Recurrence<'a> {
    pub rule: Rule<'a>,
    pub key_heads: usize,
    /// This is a multiple of `key_heads`, and neighbouring value heads share a key head.
    pub value_heads: usize,
    pub key_head_size: usize,
    pub value_head_size: usize,
    /// The filters of the queries, the keys and the values.
    pub convolution: Convolution<'a>,
    /// A head's state decays by `exp(-exp(a_log) * softplus(a + dt_bias))` in each row.
    pub a_log: &'a [f32],
    pub dt_bias: &'a [f32],
    /// The heads' states start at this column of a slot. Each is `key_head_size` rows of `value_head_size` columns.
    pub state_offset: usize,
}

/// How a row adds to the decayed state, and what follows.
#[derive(Clone, Copy)]
pub enum Rule<'a> {
    Delta {
        /// This is added to a query's or a key's sum of squares, before it is scaled to a length of one.
        epsilon: f32,
        /// The norm of one value head.
        norm: &'a Norm,
        /// Whether the normalised results are multiplied by the SiLU of their gates, and not by the sigmoid.
        has_silu: bool,
    },
    /// A head's values, times its one of the `skips`, are added to its results before the SiLU gate.
    Mamba { skips: &'a [f32] },
}

impl Kernels {
    /// Computes a layer for each sequence's rows, which must follow each other. A row of `states` is a state slot.
    ///
    /// A row of `input` holds the queries, the keys, the values and the output gates, then for the delta rule `b` for
    /// each value head, and then `a` for each. The first three are left in `filtered` after their convolution.
    pub fn scan(
        &mut self,
        sequences: &[StateRows],
        states: &mut Matrix,
        layer: Recurrence,
        input: &Matrix,
        filtered: &mut Matrix,
        output: &mut Matrix,
    ) {
        let Recurrence { key_heads, value_heads, key_head_size, value_head_size, .. } = layer;
        assert!(value_heads.is_multiple_of(key_heads));
        assert_eq!(output.columns(), value_heads * value_head_size);
        assert_eq!(filtered.columns(), 2 * key_heads * key_head_size + output.columns());
        assert!(layer.state_offset + key_head_size * output.columns() <= states.columns());
        assert!(sequences.windows(2).all(|pair| pair[0].rows.end == pair[1].rows.start));
        let Some((first, last)) = sequences.first().zip(sequences.last()) else { return };
        let isa = self.isa;
        self.filter(Form::Activated, sequences, states, layer.convolution, input, filtered);
        with_simd!(isa, |simd| job::run(simd, &mut self.pool, sequences, states, layer, [input, filtered], output));

        let Rule::Delta { norm, has_silu, .. } = layer.rule else { return };
        assert_eq!(norm.len, value_head_size);
        let columns = output.columns();
        let output = output.share();
        self.pool.run_rows(first.rows.start..last.rows.end, &|rows| {
            with_scratch(value_head_size.next_multiple_of(MAX_LANES), |padded| {
                padded.fill(0.0);
                for row in rows {
                    let gates = &input.row(row)[filtered.columns()..][..columns];
                    prefetch_all(gates);
                    // SAFETY: `run_rows` gives each row to one task.
                    let heads = unsafe { output.part(row, 0, columns) };
                    with_simd!(isa, |simd| vectorized!(simd, gated_norm(simd, norm, has_silu, heads, gates, padded)));
                }
            });
        });
    }
}

/// Normalises each of `heads`, and multiplies it by the SiLU or the sigmoid of its gates. `padded` has zeros beyond a
/// head's length.
#[inline(always)]
fn gated_norm<S: Simd>(simd: S, norm: &Norm, has_silu: bool, heads: &mut [f32], gates: &[f32], padded: &mut [f32]) {
    for (head, gates) in heads.chunks_exact_mut(norm.len).zip(gates.chunks_exact(norm.len)) {
        padded[..norm.len].copy_from_slice(head);
        for ((value, gate), normalised) in head.iter_mut().zip(gates).zip(norm.apply(simd, padded)) {
            *value = if has_silu { normalised * gate } else { normalised };
        }
    }
    gate::times_sigmoid(simd, heads, gates);
}
