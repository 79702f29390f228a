//! Quantizes a model's weights one layer at a time, and writes them in the stored format of `docs/format.md`. Internal
//! to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of text, families or instruction sets. Its calibration pass runs on any device.

mod calibration;
mod disk_tables;
mod floats;
mod gptq;
mod moments;
mod plan;
mod sublayer;
mod tables;
mod tensor_file;
mod tower;

use std::io;
use std::path::Path;

pub use calibration::{CalibrationPass, Routed, Visit};
use flowrig_checkpoint::files;
use flowrig_program::Piece;
use flowrig_spec::Role;
use flowrig_weights::{TowerWeights, Weights};
pub use gptq::Techniques;
use serde_json::{Map, json};
use sublayer::Calibrator;
use tensor_file::TensorFile;

#[expect(clippy::large_enum_variant, reason = "a run has only one")]
pub enum Method<'a> {
    /// Rounding to int8 needs no calibration.
    Int8,
    Int4 {
        pass: CalibrationPass<'a>,
        techniques: Techniques,
    },
}

/// Sets how many threads [`quantize`] takes for its own arithmetic. It has to come before any other work of the
/// process.
pub fn set_threads(threads: usize) -> io::Result<()> {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build_global().map_err(io::Error::other)
}

/// Writes one file for each layer, one for the *tables* (the embeddings and the output layer), one for each table
/// that stays on disk, one for any `tower`, and their index into `folder`. It calls `progress` after each layer.
pub fn quantize(
    weights: &Weights,
    tower: Option<&TowerWeights>,
    method: Method,
    folder: &Path,
    mut progress: impl FnMut(),
) -> io::Result<()> {
    let file_count = weights.spec.layer_count() + 1;
    let mut index = Map::new();
    let mut write = |file: TensorFile, number: usize| {
        let name = format!("model-{number:05}-of-{file_count:05}.safetensors");
        file.write(&folder.join(&name))
            .map(|tensors| index.extend(tensors.into_iter().map(|tensor| (tensor, json!(name)))))
    };
    let mut calibrator = match method {
        Method::Int8 => None,
        Method::Int4 { pass, techniques } => Some(Calibrator::new(pass, techniques, tables::saving(weights))),
    };
    for layer in 0..weights.spec.layer_count() {
        let mut file = TensorFile::default();
        for (number, sublayer) in weights.spec.sublayers.iter().enumerate().filter(|(_, own)| own.layer == layer) {
            let (own, taps) = weights.piece(Piece::Sublayer(number));
            sublayer::add_unquantized(&mut file, &own)?;
            match &mut calibrator {
                None => sublayer::add_int8(&mut file, &own)?,
                Some(calibrator) => calibrator.add_sublayer(&mut file, &own, &taps, number, &sublayer.body)?,
            }
        }
        write(file, layer + 1)?;
        progress();
    }

    let mut file = TensorFile::default();
    sublayer::add_outside_layers(&mut file, weights)?;
    let is_table = |id: &usize| matches!(weights.program.linears[*id].name.role, Role::Embeddings | Role::Output);
    let tables = Vec::from_iter((0..weights.program.linears.len()).filter(is_table).rev());
    match calibrator {
        None => tables::add_int8(&mut file, weights, &tables)?,
        Some(Calibrator { pass, techniques, .. }) => {
            tables::add_calibrated(&mut file, weights, &tables, pass, techniques)?
        }
    }
    write(file, file_count)?;
    for (number, table) in weights.program.disk_tables.iter().enumerate() {
        let name = format!("table-{:05}.safetensors", number + 1);
        let tensors = disk_tables::copy(table, weights.table_files(table), &folder.join(&name))?;
        index.extend(tensors.into_iter().map(|tensor| (tensor, json!(name))));
    }
    if let Some(tower) = tower {
        let tensors = tower::copy(tower, &folder.join(tower::FILE))?;
        index.extend(tensors.into_iter().map(|tensor| (tensor, json!(tower::FILE))));
    }
    std::fs::write(folder.join(files::WEIGHTS_INDEX), json!({"weight_map": index}).to_string())
}
