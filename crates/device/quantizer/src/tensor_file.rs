//! Collects the tensors of one file of a quantized model, in the layout of [`flowrig_quant::stored`].

use std::io;
use std::path::Path;

use flowrig_program::Name;
use flowrig_quant::groups::{BLOCK, Row, UNIT};
use flowrig_quant::{FloatFormat, WeightFormat, int8, stored};
use flowrig_spec::{ExpertNames, Role, STORED_NAMES};
use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::floats::{Floats, not_finite};

/// Returns what a quantized folder calls a parameter, or its module if it is a linear layer, perhaps of an `expert`.
pub(crate) fn stored_name(Name { layer, role, .. }: Name, expert: Option<usize>) -> String {
    let [root] = STORED_NAMES.roots else { unreachable!("the stored names have no alternatives") };
    let [ExpertNames::Separate { experts, .. }] = STORED_NAMES.experts else { unreachable!("nor have their experts") };
    let own = match role {
        Role::Output => return root.output.into(),
        Role::Router => STORED_NAMES.routers[0],
        _ => STORED_NAMES.of(role)[0],
    };
    let layer = layer.map_or(String::new(), |layer| format!("{}.{layer}.", STORED_NAMES.layers[0]));
    let expert = expert.map_or(String::new(), |expert| format!("{experts}.{expert}."));
    format!("{}{layer}{expert}{own}", root.decoder)
}

/// Each tensor comes with its name, type and shape.
#[derive(Default)]
pub(crate) struct TensorFile(Vec<(String, Dtype, Vec<usize>, Vec<u8>)>);

impl TensorFile {
    pub fn add_bytes(&mut self, name: String, shape: &[usize], bytes: Vec<u8>) {
        self.0.push((name, Dtype::U8, shape.into(), bytes));
    }

    pub fn add_floats(&mut self, name: String, shape: &[usize], values: &[f32]) {
        self.0.push((name, Dtype::F32, shape.into(), values.iter().flat_map(|value| value.to_le_bytes()).collect()));
    }

    /// Adds the weights of a layer that is served in floats. They keep their 16 bits if that is what it is served in.
    pub fn add_matrix(&mut self, module: &str, weights: &Floats, served: WeightFormat) {
        self.add_as(format!("{module}.weight"), &[weights.rows(), weights.inputs], &weights.values, served);
    }

    /// Adds floats in 16 bits if that is what they are served in, and otherwise in 32.
    pub fn add_as(&mut self, name: String, shape: &[usize], values: &[f32], served: WeightFormat) {
        let (dtype, encode): (Dtype, fn(f32) -> [u8; 2]) = match served {
            WeightFormat::Float(FloatFormat::Bf16) => (Dtype::BF16, |value| bf16::from_f32(value).to_le_bytes()),
            WeightFormat::Float(FloatFormat::F16) => (Dtype::F16, |value| f16::from_f32(value).to_le_bytes()),
            _ => return self.add_floats(name, shape, values),
        };
        self.0.push((name, dtype, shape.into(), values.iter().copied().flat_map(encode).collect()));
    }

    pub fn add_bias(&mut self, module: &str, bias: Option<Vec<f32>>) {
        bias.into_iter().for_each(|bias| self.add_floats(format!("{module}.bias"), &[bias.len()], &bias));
    }

    /// Rounds a layer to int8 and adds it. The rows come in `batches`, since an embedding table in floats is large.
    pub fn add_int8(&mut self, module: &str, batches: impl Iterator<Item = io::Result<Floats>>) -> io::Result<()> {
        let (mut codes, mut scales) = (Vec::new(), Vec::new());
        for batch in batches {
            let Floats { inputs, values } = batch?;
            for row in Vec::from_par_iter(values.par_chunks(inputs).map(int8::Row::encode)) {
                codes.extend(row.codes.into_iter().map(i8::cast_unsigned));
                scales.push(row.scale);
            }
        }
        if !scales.iter().all(|scale| scale.is_finite()) {
            return Err(not_finite(module));
        }
        self.add_bytes(format!("{module}.{}", stored::CODES), &[scales.len(), codes.len() / scales.len()], codes);
        self.add_floats(format!("{module}.{}", stored::ROW_SCALES), &[scales.len()], &scales);
        Ok(())
    }

    pub fn add_groups(&mut self, module: &str, rows: &[Row], bits: &[u8], levels: [i8; 16]) {
        let codec = stored::Codec::new(bits, levels).expect("the plan has only widths that are stored");
        let codes = rows.par_iter().flat_map_iter(|row| codec.encode(&row.levels)).collect();
        self.add_bytes(format!("{module}.{}", stored::CODES), &[rows.len(), codec.row_bytes()], codes);
        self.add_bytes(format!("{module}.{}", stored::BITS), &[bits.len()], bits.into());
        let scales = rows.iter().flat_map(|row| row.scales.iter().step_by(BLOCK / UNIT));
        let scales = scales.flat_map(|&scale| bf16::from_f32(scale).to_le_bytes()).collect();
        self.0.push((format!("{module}.{}", stored::SCALES), Dtype::BF16, vec![rows.len(), bits.len()], scales));
    }

    /// Stores the order of a layer's inputs, unless they have not been reordered.
    pub fn add_order(&mut self, module: &str, order: &[usize]) {
        if !order.is_sorted() {
            let bytes = order.iter().flat_map(|&input| (input as u32).to_le_bytes()).collect();
            self.add_bytes(format!("{module}.{}", stored::ORDER), &[order.len(), size_of::<u32>()], bytes);
        }
    }

    /// Writes a safetensors file, and returns the names of its tensors.
    pub fn write(self, path: &Path) -> io::Result<Vec<String>> {
        let views = self.0.iter().map(|(name, dtype, shape, bytes)| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).expect("each shape is that of its bytes"))
        });
        std::fs::write(path, safetensors::serialize(views, None).map_err(io::Error::other)?)?;
        Ok(self.0.into_iter().map(|(name, ..)| name).collect())
    }
}
