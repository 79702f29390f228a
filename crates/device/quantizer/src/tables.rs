//! Quantizes the *tables*: the output layer and the embeddings.

use std::io;

use flowrig_program::LinearId;
use flowrig_quant::groups::BLOCK;
use flowrig_quant::stored;
use flowrig_weights::Weights;

use crate::calibration::CalibrationPass;
use crate::floats::{Floats, not_finite};
use crate::gptq::{self, Techniques};
use crate::moments::Moments;
use crate::plan::Plan;
use crate::tensor_file::{TensorFile, stored_name};

/// The width of the tables' codes. Nothing after the output layer evens out its errors, so four bits are too few.
const BITS: u8 = 6;
/// The layers get at most this many of the saved bits for each weight. A model that is mostly its tables becomes
/// smaller.
const MAX_SAVING: f64 = 0.3;

/// Returns the bits that the tables save against int8, divided by the number of all other weights. The other layers get
/// these extra bits, since they lower the error more there.
pub(crate) fn saving(weights: &Weights) -> f64 {
    let count = |of_tables| {
        weights
            .linears()
            .filter(|linear| linear.is_table == of_tables)
            .map(|linear| linear.weight_count())
            .sum::<usize>()
    };
    let saved = 8.0 - f64::from(BITS) - f64::from(u16::BITS) / BLOCK as f64;
    (saved * count(true) as f64 / count(false) as f64).min(MAX_SAVING)
}

pub(crate) fn add_int8(file: &mut TensorFile, weights: &Weights, tables: &[LinearId]) -> io::Result<()> {
    let module = |id: LinearId| stored_name(weights.program.linears[id].name, None);
    tables.iter().try_for_each(|&id| file.add_int8(&module(id), Floats::batches(weights.linear(id))?))
}

/// Quantizes the tables to `BITS` bits, with the calibration pass at the end of the model. The first of `tables` is the
/// output layer.
pub(crate) fn add_calibrated(
    file: &mut TensorFile,
    weights: &Weights,
    tables: &[LinearId],
    pass: CalibrationPass,
    techniques: Techniques,
) -> io::Result<()> {
    let inputs = weights.spec.hidden_size;
    // Embeddings are looked up and not multiplied, so their moments get no samples, and all directions count the same.
    let mut moments = [0, 1].map(|_| Moments::new(inputs));
    pass.finish(|normalised| moments[0].add(normalised, 1.0))?;
    let bits = vec![BITS; inputs.div_ceil(BLOCK)];
    for (&id, moments) in tables.iter().zip(moments) {
        let module = stored_name(weights.program.linears[id].name, None);
        let hessian = moments.finish();
        let mut rows = Vec::new();
        for batch in Floats::batches(weights.linear(id))? {
            let batch = batch?;
            let mut plan = Plan::new(&batch, &hessian, (0..inputs).collect(), 1.0);
            plan.bits.clone_from(&bits);
            rows.extend(gptq::quantize(&batch, &hessian, &plan, techniques).ok_or_else(|| not_finite(&module))?);
        }
        file.add_groups(&module, &rows, &bits, techniques.levels());
    }
    file.add_bytes(stored::LEVELS.into(), &[16], techniques.levels().map(i8::cast_unsigned).into());
    Ok(())
}
