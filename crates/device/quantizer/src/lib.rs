//! Calibrates a model's weights layer by layer, and writes them in the stored format. Internal to flowrig: nothing here
//! is a stable API.
//!
//! This crate knows nothing of text, families or instruction sets.

mod gptq;
mod layer;
mod moments;
mod plan;
mod shard;
mod tables;

use std::io;
use std::path::Path;

use flowrig_checkpoint::files;
use flowrig_model::{LinearWeights, Readable, Rows, Walk, Weights};
use flowrig_quant::{FloatFormat, WeightFormat, int4};
use flowrig_spec::STORED_NAMES as NAMES;
use layer::{Calibrator, Modules};
use serde_json::{Map, json};
use shard::Shard;

const BATCH_ROWS: usize = 4096;

/// The parts of the method. Each can be left out, to see what it buys.
#[derive(Clone, Copy, Debug)]
pub struct Techniques {
    pub table: bool,
    pub clipping: bool,
    pub reordering: bool,
    pub outliers: bool,
    pub gptq: bool,
}

impl Techniques {
    pub const ALL: Self = Self { table: true, clipping: true, reordering: true, outliers: true, gptq: true };

    fn levels(self) -> [i8; 16] {
        const EVEN: [i8; 16] = [-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15];
        if self.table { int4::LEVELS } else { EVEN }
    }
}

pub enum Method<'a, D: Readable> {
    Int8,
    Int4 { walk: Box<Walk<'a, D>>, techniques: Techniques },
}

/// Sets how many threads [`quantize`] takes for its own arithmetic. It comes before any other work of the process.
pub fn set_threads(threads: usize) -> io::Result<()> {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build_global().map_err(io::Error::other)
}

/// Writes the weights and their index into `folder`, and calls `progress` after each layer.
pub fn quantize<D: Readable>(
    weights: &Weights,
    method: Method<D>,
    folder: &Path,
    mut progress: impl FnMut(),
) -> io::Result<()> {
    let (root, count, mut index) = (&NAMES.roots[0], weights.layers.len() + 1, Map::new());
    let mut write = |shard: Shard, number: usize| {
        let file = format!("model-{number:05}-of-{count:05}.safetensors");
        shard.write(&folder.join(&file)).map(|names| index.extend(names.into_iter().map(|name| (name, json!(file)))))
    };
    let mut calibrator = match method {
        Method::Int8 => None,
        Method::Int4 { walk, techniques } => Some(Calibrator::new(*walk, techniques, tables::saving(weights))),
    };
    for (number, layer) in weights.layers.iter().enumerate() {
        let (mut shard, prefix) = (Shard::default(), format!("{}{}.{number}.", root.decoder, NAMES.layers));
        layer::add_small_tensors(&mut shard, &prefix, layer)?;
        let modules = Modules { prefix, is_routed: layer.router.is_some() };
        match &mut calibrator {
            None => layer::add_int8(&mut shard, &modules, layer)?,
            Some(calibrator) => calibrator.add_layer(&mut shard, &modules, layer)?,
        }
        write(shard, number + 1)?;
        progress();
    }

    let mut shard = Shard::default();
    shard.copy_vector(format!("{}{}.weight", root.decoder, NAMES.final_norm), &weights.final_norm)?;
    match calibrator {
        None => tables::add_int8(&mut shard, weights)?,
        Some(Calibrator { walk, techniques, .. }) => tables::add_calibrated(&mut shard, weights, walk, techniques)?,
    }
    write(shard, count)?;
    std::fs::write(folder.join(files::WEIGHTS_INDEX), json!({"weight_map": index}).to_string())
}

fn not_finite(module: &str) -> io::Error {
    io::Error::other(format!("the weights or inputs of `{module}` are not finite; check the model's files"))
}

/// Rows of weights, one after the other.
struct Floats {
    inputs: usize,
    values: Vec<f32>,
}

impl Floats {
    fn batches<'a>(linear: &'a LinearWeights) -> io::Result<impl Iterator<Item = io::Result<Self>> + 'a> {
        let Rows::Floats(read) = linear.rows(WeightFormat::Float(FloatFormat::F32))? else {
            return Err(io::Error::other("the model is quantized already; start from its weights in floats"));
        };
        let (inputs, rows) = (linear.inputs, linear.row_count());
        Ok((0..rows).step_by(BATCH_ROWS).map(move |start| {
            let mut values = vec![0.0; BATCH_ROWS.min(rows - start) * inputs];
            read(start..rows.min(start + BATCH_ROWS), &mut values).map(|()| Self { inputs, values })
        }))
    }

    fn read(linear: &LinearWeights) -> io::Result<Self> {
        let mut values = Vec::with_capacity(linear.row_count() * linear.inputs);
        Self::batches(linear)?.try_for_each(|batch| batch.map(|batch| values.extend(batch.values)))?;
        Ok(Self { inputs: linear.inputs, values })
    }

    fn rows(&self) -> usize {
        self.values.len() / self.inputs
    }
}
