//! The Gated DeltaNet and Mamba-2. Each takes a kernel for the convolution and one for the recurrence, and the former a
//! third for the gated norm of each head.

use flowrig_program::{Convolve, Form, OutputGate, Rule, Scan};

use crate::cache::Caches;
use crate::convolution::convolve;
use crate::geometry::{HEAD_LANES, HEAD_THREADS, MAX_SCAN_KEY_SIZE, SCAN_COLUMNS};
use crate::kernel::{Kernel, word};
use crate::model::Model;
use crate::states::StatePlan;
use crate::stream::{Cost, Stream};

/// Returns the kernels of a scan, in the order in which they run.
pub(crate) fn kernels(scan: &Scan) -> Vec<Kernel> {
    let key_size = scan.key_head_size;
    match scan.rule {
        Rule::Delta { .. } => vec![Kernel::Convolve, Kernel::Delta { key_size }, Kernel::GatedNorm],
        Rule::Mamba { .. } => vec![Kernel::Convolve, Kernel::Mamba { key_size }],
    }
}

pub(crate) fn scan(stream: &mut Stream, model: &Model, caches: &Caches, scan: &Scan, plan: &StatePlan) {
    let &Scan { key_heads, value_heads, key_head_size, value_head_size, filters, width, .. } = scan;
    let [input, filtered, output] = [scan.input, scan.filtered, scan.output].map(|id| &model.buffers[id]);
    let [a_log, dt_bias] = [scan.a_log, scan.dt_bias].map(|id| &model.vectors[id]);
    let (recurrence, skips, rates) = match scan.rule {
        Rule::Delta { .. } => (Kernel::Delta { key_size: key_head_size }, stream.nothing.clone(), 2),
        Rule::Mamba { skips } => (Kernel::Mamba { key_size: key_head_size }, model.vectors[skips].clone(), 1),
    };
    let states = &caches.state_banks[scan.state];
    let rows = &plan.rows;
    let first_rate = scan.rates().first;
    let state_len = key_head_size * output.columns;
    assert!(key_head_size <= MAX_SCAN_KEY_SIZE && value_heads.is_multiple_of(key_heads));
    assert!(first_rate + rates * value_heads <= input.columns && filtered.columns == scan.channels());
    assert!(output.columns == value_heads * value_head_size && rows.end <= output.rows);
    assert!(states.part_bytes == 4 * state_len);

    let convolution = Convolve {
        form: Form::Activated,
        input: scan.input,
        filters,
        bias: scan.filter_bias,
        width,
        state: scan.history,
        output: scan.filtered,
    };
    convolve(stream, model, caches, &convolution, plan);
    let [input_stride, filtered_stride, output_stride] = [input, filtered, output].map(|matrix| matrix.stride());
    stream.dispatch(
        recurrence,
        &[&stream.tables(), &input.buffer, &filtered.buffer, a_log, dt_bias, &skips, &states.buffer, &output.buffer],
        &[
            plan.of_spans,
            key_heads,
            value_heads,
            value_head_size,
            first_rate,
            input_stride,
            filtered_stride,
            output_stride,
            word(Scan::EPSILON),
        ],
        [plan.span_count, value_heads, value_head_size.div_ceil(SCAN_COLUMNS)],
        Cost {
            operations: scan.operations_per_value() * rows.len() * state_len,
            ..Cost::moving(8 * plan.span_count * state_len + 4 * rows.len() * (filtered.columns + output.columns))
        },
    );

    let Rule::Delta { norm, gate } = scan.rule else { return };
    let norm = &model.norms[norm];
    assert_eq!(norm.len, value_head_size);
    let has_silu = usize::from(gate == OutputGate::Silu);
    stream.dispatch(
        Kernel::GatedNorm,
        &[&input.buffer, &norm.gains, &output.buffer],
        &[
            rows.start,
            value_heads,
            value_head_size,
            scan.channels(),
            input_stride,
            output_stride,
            word(norm.epsilon),
            has_silu,
        ],
        [rows.len(), (value_heads * HEAD_LANES).div_ceil(HEAD_THREADS), 1],
        Cost::moving(12 * rows.len() * output.columns),
    );
}
