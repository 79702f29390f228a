//! Describes a scan to the kernels.

use flowrig_kernels::{self as kernels, Convolution, Recurrence};
use flowrig_program::{OutputGate, Program, Rule, Scan};

use crate::parameters::Parameters;

pub(crate) fn recurrence<'a>(program: &Program, parameters: &'a Parameters, scan: &Scan) -> Recurrence<'a> {
    let &Scan { key_heads, value_heads, key_head_size, value_head_size, width, .. } = scan;
    let vector = |id: usize| &parameters.vectors[id][..];
    let [filters, a_log, dt_bias] = [scan.filters, scan.a_log, scan.dt_bias].map(vector);
    let [history_offset, state_offset] = [scan.history, scan.state].map(|id| program.state_caches[id].offset);
    let rule = match scan.rule {
        Rule::Delta { norm, gate } => {
            let has_silu = gate == OutputGate::Silu;
            kernels::Rule::Delta { epsilon: Scan::EPSILON, norm: &parameters.norms[norm], has_silu }
        }
        Rule::Mamba { skips } => kernels::Rule::Mamba { skips: vector(skips) },
    };
    Recurrence {
        rule,
        key_heads,
        value_heads,
        key_head_size,
        value_head_size,
        convolution: Convolution { width, filters, bias: scan.filter_bias.map(vector), state_offset: history_offset },
        a_log,
        dt_bias,
        state_offset,
    }
}
