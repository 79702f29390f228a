//! Copies a table that stays on disk into a file of its own. It takes no memory when the model is served, so it keeps
//! its type, and loses nothing.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use flowrig_program::DiskTable;
use flowrig_weights::TableFiles;
use serde_json::{Map, json};

use crate::tensor_file::stored_name;

const COPY_BYTES: usize = 1 << 22;

/// Writes a safetensors file piece by piece, since the table may be larger than the memory. Returns its tensors' names.
pub(crate) fn copy(table: &DiskTable, files: &TableFiles, path: &Path) -> io::Result<Vec<String>> {
    let quantized = || io::Error::other("the model is quantized already; start from its weights in floats");
    let dtype = files.shards[0].dtype().ok_or_else(quantized)?;
    let module = stored_name(table.name, None);
    let scale = Vec::from_iter(files.fp8_scale.into_iter().flat_map(f32::to_le_bytes));
    let end = scale.len() + files.shards.iter().map(|shard| shard.size()).sum::<usize>();
    let mut tensors = Map::new();
    if !scale.is_empty() {
        let entry = json!({"dtype": "F32", "shape": [1], "data_offsets": [0, scale.len()]});
        tensors.insert(format!("{module}.weight_scale"), entry);
    }
    let entry = json!({"dtype": dtype, "shape": [table.rows, table.columns], "data_offsets": [scale.len(), end]});
    tensors.insert(format!("{module}.weight"), entry);

    let mut header = serde_json::to_vec(&tensors)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let mut file = File::create(path)?;
    file.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..], &scale].concat())?;
    let mut bytes = Vec::new();
    for shard in &files.shards {
        for start in (0..shard.size()).step_by(COPY_BYTES) {
            shard.read_bytes(start..shard.size().min(start + COPY_BYTES), &mut bytes)?;
            file.write_all(&bytes)?;
        }
    }
    Ok(tensors.into_iter().map(|(name, _)| name).collect())
}
