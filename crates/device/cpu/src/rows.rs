//! Runs the operations that only scale rows: norms and gates.

use std::ops::Range;

use flowrig_kernels::{Kernels, Matrix, Normalisation};
use flowrig_program::{Columns, Gate, Gating, Normalise, SumSquares};

use crate::executable::{DISTINCT, kernel_store};
use crate::parameters::Parameters;

pub(crate) fn normalise(
    kernels: &mut Kernels,
    parameters: &Parameters,
    buffers: &mut [Matrix],
    normalise: &Normalise,
    rows: Range<usize>,
) {
    let &Normalise { input, len, group_len, output, .. } = normalise;
    let mut written = buffers[output.buffer].take();
    let read = |columns: Columns| (&buffers[columns.buffer], columns.first);
    let job = Normalisation {
        input: (input != output).then(|| read(input)),
        columns: output.first..output.first + len,
        group_len,
        norm: &parameters.norms[normalise.norm],
        is_centred: normalise.is_centred,
        bias: normalise.bias.map(|bias| &parameters.vectors[bias][..]),
        mean_square: normalise.mean_square.map(read),
        store: kernel_store(normalise.store),
        factor: normalise.factor.map_or(1.0, |factor| parameters.vectors[factor][0]),
    };
    kernels.normalise(&job, rows, &mut written);
    buffers[output.buffer] = written;
}

pub(crate) fn sum_squares(kernels: &mut Kernels, buffers: &mut [Matrix], squares: &SumSquares, rows: Range<usize>) {
    let &SumSquares { input, len, scale, output } = squares;
    let [read, written] = buffers.get_disjoint_mut([input.buffer, output.buffer]).expect(DISTINCT);
    kernels.sum_squares((read, input.first..input.first + len), rows, scale, (written, output.first));
}

pub(crate) fn gate(kernels: &mut Kernels, buffers: &mut [Matrix], gate: &Gate, rows: Range<usize>) {
    let [gates, values] = buffers.get_disjoint_mut([gate.gates.buffer, gate.values]).expect(DISTINCT);
    match gate.function {
        Gating::Sigmoid => kernels.gate(gates, gate.gates.first, gate.columns_per_gate, rows, values),
        Gating::Gelu => kernels.gate_gelu(gates, gate.gates.first, rows, values),
    }
}
