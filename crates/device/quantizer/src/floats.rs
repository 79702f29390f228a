//! Reads the weights that are to be quantized.

use std::io;

use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_weights::{LinearWeights, Rows};

const BATCH_ROWS: usize = 4096;

/// Some weight rows of a linear layer, one after the other.
pub(crate) struct Floats {
    pub inputs: usize,
    pub values: Vec<f32>,
}

impl Floats {
    /// Reads a layer `BATCH_ROWS` weight rows at a time, since a whole embedding table in `f32` is large.
    pub fn batches<'a>(linear: &'a LinearWeights) -> io::Result<impl Iterator<Item = io::Result<Self>> + 'a> {
        let Rows::Floats(read) = linear.rows(WeightFormat::Float(FloatFormat::F32))? else {
            return Err(io::Error::other("the model is quantized already; start from its weights in floats"));
        };
        let (inputs, rows) = (linear.inputs, linear.row_count());
        Ok((0..rows).step_by(BATCH_ROWS).map(move |start| {
            let mut values = vec![0.0; BATCH_ROWS.min(rows - start) * inputs];
            read(start..rows.min(start + BATCH_ROWS), &mut values).map(|()| Self { inputs, values })
        }))
    }

    pub fn read(linear: &LinearWeights) -> io::Result<Self> {
        let mut values = Vec::with_capacity(linear.weight_count());
        Self::batches(linear)?.try_for_each(|batch| batch.map(|batch| values.extend(batch.values)))?;
        Ok(Self { inputs: linear.inputs, values })
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.inputs
    }
}

pub(crate) fn not_finite(module: &str) -> io::Error {
    io::Error::other(format!("the weights or inputs of `{module}` are not finite; check the model's files"))
}
