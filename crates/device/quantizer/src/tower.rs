//! Copies a vision tower into a file of its own. It keeps its floats, and serving decides on its format.

use std::io;
use std::path::Path;

use flowrig_quant::WeightFormat;
use flowrig_spec::STORED_TOWER;
use flowrig_weights::TowerWeights;

use crate::tensor_file::TensorFile;

pub(crate) const FILE: &str = "tower.safetensors";

/// Writes the tower's tensors, and returns what the file calls them.
pub(crate) fn copy(tower: &TowerWeights, path: &Path) -> io::Result<Vec<String>> {
    let mut file = TensorFile::default();
    for name in &tower.tensor_names {
        let shape = tower.tensors.shape(name).expect("the tower has found its tensors");
        let tensor = tower.tensors.get(name, shape).map_err(io::Error::other)?;
        file.add_as(format!("{STORED_TOWER}{name}"), shape, &tensor.to_vec()?, WeightFormat::Float(tensor.format));
    }
    file.write(path)
}
