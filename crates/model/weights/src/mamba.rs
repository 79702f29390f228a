//! Sorts the parameters of a Mamba layer into the order that a scan reads: `C`, `B`, `x`, `z` and the time steps. Every
//! checkpoint but those of `flowrig quantize` has the first four the other way round.

use flowrig_program::Name;
use flowrig_spec::{Body, MambaSpec, Method, ModelSpec, Role};

fn unsorted(spec: &ModelSpec, layer: Option<usize>) -> Option<MambaSpec> {
    let mamba = spec.sublayers.iter().find_map(|sublayer| match sublayer.body {
        Body::Mamba(mamba) if Some(sublayer.layer) == layer => Some(mamba),
        _ => None,
    });
    mamba.filter(|_| spec.quantization.method != Method::Own)
}

/// Returns the stored place of each value, if parts of these `sizes` are stored from the last to the first.
fn of_reversed(sizes: &[usize]) -> Vec<usize> {
    let places = |part: usize| (sizes[part + 1..].iter().sum()..).take(sizes[part]);
    (0..sizes.len()).flat_map(places).collect()
}

/// Returns the stored weight row of each output, if `name` is an input projection that needs sorting.
pub(crate) fn stored_rows(spec: &ModelSpec, name: Name) -> Option<Vec<usize>> {
    let [channels @ .., steps] = unsorted(spec, name.layer).filter(|_| name.role == Role::MambaInput)?.input_sizes();
    let mut rows = of_reversed(&channels);
    rows.extend(rows.len()..rows.len() + steps);
    Some(rows)
}

/// Sorts the `values` of a small tensor, if those are a Mamba layer's filters or their biases.
pub(crate) fn sort(spec: &ModelSpec, name: Name, values: &mut Vec<f32>) {
    if let (Role::Filters | Role::FilterBias, Some(mamba)) = (name.role, unsorted(spec, name.layer)) {
        let channels = of_reversed(&mamba.input_sizes()[..3]);
        let each = values.len() / channels.len();
        *values = channels.iter().flat_map(|channel| &values[channel * each..][..each]).copied().collect();
    }
}
