//! The output layer and the embeddings.

use std::io;

use flowrig_model::{LinearWeights, Readable, Walk, Weights};
use flowrig_quant::groups::BLOCK;
use flowrig_quant::stored;
use flowrig_spec::STORED_NAMES as NAMES;

use crate::moments::Moments;
use crate::plan::Plan;
use crate::shard::Shard;
use crate::{Floats, Techniques, gptq, not_finite};

/// Nothing after the output layer evens out its errors, so four are too few.
const BITS: u8 = 6;
/// A model that is mostly its tables becomes smaller instead.
const MAX_SAVING: f64 = 0.3;

/// The output layer comes first.
fn tables<'a>(weights: &'a Weights) -> impl Iterator<Item = (String, &'a LinearWeights<'a>)> {
    let root = &NAMES.roots[0];
    let embeddings = weights.embeddings.as_ref().map(|table| (format!("{}{}", root.decoder, NAMES.embeddings), table));
    [(root.output.into(), &weights.output)].into_iter().chain(embeddings)
}

/// The bits that they save against int8, for each weight of the layers, where those buy more.
pub(crate) fn saving(weights: &Weights) -> f64 {
    let size = |linear: &LinearWeights| (linear.row_count() * linear.inputs) as f64;
    let own: f64 = tables(weights).map(|(_, table)| size(table)).sum();
    let saved = 8.0 - f64::from(BITS) - f64::from(u16::BITS) / BLOCK as f64;
    (saved * own / (weights.linears().map(size).sum::<f64>() - own)).min(MAX_SAVING)
}

pub(crate) fn add_int8(shard: &mut Shard, weights: &Weights) -> io::Result<()> {
    tables(weights).try_for_each(|(module, table)| shard.add_int8(&module, Floats::batches(table)?))
}

pub(crate) fn add_calibrated<D: Readable>(
    shard: &mut Shard,
    weights: &Weights,
    mut walk: Walk<D>,
    techniques: Techniques,
) -> io::Result<()> {
    let inputs = weights.output.inputs;
    // Embeddings are looked up, so all directions count the same.
    let mut moments = [0, 1].map(|_| Moments::new(inputs));
    walk.finish(|normalised| moments[0].add(normalised, 1.0))?;
    for ((module, table), moments) in tables(weights).zip(moments) {
        let (hessian, bits, mut rows) = (moments.finish(), vec![BITS; inputs.div_ceil(BLOCK)], Vec::new());
        for batch in Floats::batches(table)? {
            let batch = batch?;
            let mut plan = Plan::new(&batch, &hessian, (0..inputs).collect(), 1.0);
            plan.bits.clone_from(&bits);
            rows.extend(gptq::quantize(&batch, &hessian, &plan, techniques).ok_or_else(|| not_finite(&module))?);
        }
        shard.add_groups(&module, &rows, &bits, techniques.levels());
    }
    shard.add_bytes(stored::LEVELS.into(), &[16], techniques.levels().map(i8::cast_unsigned).into());
    Ok(())
}
