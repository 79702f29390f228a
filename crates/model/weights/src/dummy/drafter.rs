//! Describes the tensors that a drafter's config implies.

use flowrig_checkpoint::{Dtype, Fill, Folder, Tensors, files};
use flowrig_spec::{DrafterSpec, ModelSpec, Role};

use super::{Checkpoint, check_size, read_encoding, read_float_format};
use crate::describe::SpecError;
use crate::drafter::parameters;

/// Returns dummy tensors for a drafter of `target`, in the formats of the config in `folder`.
pub fn drafter_tensors(folder: &Folder, target: &ModelSpec, drafter: &DrafterSpec) -> Result<Tensors, SpecError> {
    let path = folder.path(files::CONFIG);
    let config = folder.config()?;
    let spec = &drafter.stack;
    let in_config = |error| SpecError::Config { path: path.clone(), error };
    let float = read_float_format(&config).map_err(in_config)?;
    let encoding = &read_encoding(&config, spec).map_err(in_config)?;
    let mut program = parameters(target, drafter);
    check_size(&path, &program)?;
    let mut checkpoint = Checkpoint { spec, drafter: Some(drafter), float, encoding, tensors: Vec::new() };
    if let Some(ids) = program.vectors.pop_if(|vector| vector.name.role == Role::DraftTokens) {
        checkpoint.add(spec.names.of(ids.name.role)[0].into(), &ids.shape, Fill::RepeatedBytes(Dtype::I64, vec![0]));
    }
    checkpoint.parameters(&program);
    Ok(Tensors::dummy(&path, checkpoint.tensors)?)
}
