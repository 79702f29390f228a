//! Lowers the bodies that are built around a [`Scan`], each up to its last linear layer.

use std::ops::Range;

use flowrig_spec::{DeltaNetSpec, MambaSpec, Role};

use crate::ids::BufferId;
use crate::lower::Closing;
use crate::lower::builder::{Builder, Purpose};
use crate::lower::mixers::channels;
use crate::lower::residual::Source;
use crate::lower::wide_norms::NormShare;
use crate::operation::scan::{Rule, Scan};
use crate::operation::{Normalise, Operation, Store};
use crate::parameter::{Cut, Linear};

/// The key heads or the value heads of a scan.
#[derive(Clone, Copy)]
struct Heads<'a> {
    count: usize,
    size: usize,
    /// The heads of this rank.
    own: &'a Range<usize>,
}

struct Filters {
    width: usize,
    has_bias: bool,
}

impl Builder<'_> {
    /// Projects the source with the `whole` layer, and scans the result. Heads are independent, so a rank needs the
    /// weight rows, the filters and the state of only its own.
    fn scan(&mut self, source: Source, whole: Linear, heads: [Heads; 2], filters: Filters, rule: Rule) -> BufferId {
        let [keys, values] = heads;
        let Filters { width, has_bias } = filters;
        let rates = Heads { size: 1, ..values };
        let rate_count = if matches!(rule, Rule::Delta { .. }) { 2 } else { 1 };
        let mut kept = Vec::new();
        let mut first = 0;
        for part in [keys, keys, values, values].iter().chain(&[rates; 2][..rate_count]) {
            kept.push(channels(first, part.own, part.size));
            first += part.count * part.size;
        }
        let filtered = kept[..3].to_vec();
        let filtered_len = filtered.iter().map(Range::len).sum();
        let all_filtered = 2 * keys.count * keys.size + values.count * values.size;
        let outputs = values.own.len() * values.size;

        let opening = self.linear(Linear { cut: Cut::Outputs(kept), ..whole });
        let scan = Scan {
            rule,
            input: self.project(source, opening, Purpose::MixerInput),
            key_heads: keys.own.len(),
            value_heads: values.own.len(),
            key_head_size: keys.size,
            value_head_size: values.size,
            filters: self.vector(Role::Filters, &[all_filtered, 1, width], filtered.clone()),
            filter_bias: has_bias.then(|| self.vector(Role::FilterBias, &[all_filtered], filtered)),
            width,
            a_log: self.vector(Role::ALog, &[values.count], [values.own.clone()]),
            dt_bias: self.vector(Role::DtBias, &[values.count], [values.own.clone()]),
            history: self.state((width - 1) * filtered_len),
            state: self.state(keys.size * outputs),
            filtered: self.buffer(Purpose::Filtered, filtered_len),
            output: self.buffer(Purpose::MixerOutput, outputs),
        };
        self.emit(Operation::Scan(scan));
        scan.output
    }

    pub fn delta_net(&mut self, spec: &DeltaNetSpec, value_heads: &Range<usize>, key_heads: &Range<usize>) -> Closing {
        let source = self.source(Role::DeltaNorm);
        let [queries, keys, values, z, b, a] = spec.input_sizes();
        let whole = self.plain(Role::DeltaInput, self.spec.hidden_size, &[queries + keys + values, z, b, a], false);
        let heads = [
            Heads { count: spec.key_heads, size: spec.key_head_size, own: key_heads },
            Heads { count: spec.value_heads, size: spec.value_head_size, own: value_heads },
        ];
        let norm = self.norm(Role::DeltaHeadNorm, spec.value_head_size);
        // Unlike the model's other norms, this one has its gains stored as they are.
        self.program.norms[norm].offset = 0.0;
        let filters = Filters { width: spec.width, has_bias: false };
        let input = self.scan(source, whole, heads, filters, Rule::Delta { norm, gate: spec.gate });
        let kept = channels(0, value_heads, spec.value_head_size);
        let linear = self.linear(self.closing_linear(Role::DeltaOutput, spec.output_size(), kept, false));
        Closing { input, linear, norm: None }
    }

    pub fn mamba(&mut self, spec: &MambaSpec, own_heads: &Range<usize>, own_groups: &Range<usize>) -> Closing {
        let source = self.source(Role::MambaNorm);
        let rows = spec.input_sizes().iter().sum();
        let whole = self.plain(Role::MambaInput, self.spec.hidden_size, &[rows], spec.bias);
        let heads = [
            Heads { count: spec.groups, size: spec.state_size, own: own_groups },
            Heads { count: spec.heads, size: spec.head_size, own: own_heads },
        ];
        let skips = self.vector(Role::Skips, &[spec.heads], [own_heads.clone()]);
        let filters = Filters { width: spec.width, has_bias: spec.filter_bias };
        let input = self.scan(source, whole, heads, filters, Rule::Mamba { skips });
        let kept = channels(0, own_heads, spec.head_size);
        let norm = self.cut_norm(Role::MambaGroupNorm, spec.output_size(), kept.clone());
        let normalise = Normalise::of_rows(input, norm, kept.len(), input, Store::Overwrite);
        // Ranks either share out the heads of the only group, or hold whole groups.
        match spec.groups {
            1 => self.normalise_across_ranks(&[NormShare { normalise, is_counted: true }]),
            groups => {
                self.emit(Operation::Normalise(Normalise { group_len: spec.output_size() / groups, ..normalise }))
            }
        }
        let linear = self.linear(self.closing_linear(Role::MambaOutput, spec.output_size(), kept, spec.bias));
        Closing { input, linear, norm: None }
    }
}
