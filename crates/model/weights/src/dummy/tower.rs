//! Describes the tensors of a vision tower. They are floats, as in nearly all quantized checkpoints.

use std::path::Path;

use flowrig_checkpoint::{DummyTensor, Error, Fill, Tensors};
use flowrig_program::Program;
use flowrig_quant::FloatFormat;
use flowrig_spec::{Bound, Role, TowerSpec};

use super::encoding::centred;
use super::{BIAS_SIZE, check_size};
use crate::tower::Naming;

/// Returns every tensor that a tower asks for. Errors name `model`.
pub fn tower_tensors(model: &Path, tower: &TowerSpec, format: FloatFormat) -> Result<Tensors, Error> {
    let (program, _) = Program::lower_tower(tower);
    check_size(model, &program)?;
    let naming = Naming { tower, root: &tower.stack.names.roots[0] };
    let mut tensors = Vec::new();
    let mut add = |name, shape, fill| tensors.push(DummyTensor { name, shape, fill });
    for (name, shape) in program.small_tensors() {
        let centre = match name.role {
            _ if name.is_bias => 0.0,
            Role::MergerMeans => 0.0,
            Role::Bound(_, Bound::InputMin | Bound::OutputMin) => -4.0,
            Role::Bound(..) => 4.0,
            // Scores may not be scaled, and these gains then keep attention from being one-hot.
            Role::QueryNorm => (shape[0] as f32).sqrt().recip(),
            _ => 1.0,
        };
        add(naming.first_of(name), shape, Fill::Floats { format, centre, radius: BIAS_SIZE });
    }
    for linear in &program.linears {
        let inputs = linear.whole_inputs;
        let modules = naming.of(linear.name);
        for (module, rows) in modules.iter().zip(linear.rows_of_modules(modules.len())) {
            let (name, shape) = match (linear.name.role, tower.kernel_shape()) {
                (Role::MergerOutput, _) if tower.merger.is_transposed => (module.clone(), vec![inputs, rows]),
                (Role::PatchEmbedding, Some(shape)) => (format!("{module}.weight"), shape),
                _ => (format!("{module}.weight"), vec![rows, inputs]),
            };
            add(name, shape, centred(format, (inputs as f32).sqrt().recip()));
            if linear.has_bias {
                add(format!("{module}.bias"), vec![rows], centred(format, BIAS_SIZE));
            }
        }
    }
    if let Some((name, shape)) = naming.positions() {
        add(name, shape, centred(format, 1.0));
    }
    Tensors::dummy(model, tensors)
}
