//! Finds the tensors in which each method of quantization keeps a module's codes, scales and zero points.

use flowrig_checkpoint::{Dtype, Error};
use flowrig_quant::packed::{Format, Packing};
use flowrig_spec::{Method, NVFP4_GROUP};

use super::{IntegerTensor, Number, Scaled, Scales};
use crate::lookup::Lookup;

/// These tensors serve other ways of quantizing activations and the cache, or repeat the config.
pub(super) const NEEDLESS: [&str; 7] = [
    "weight_shape",
    "activation_scale",
    "input_scale",
    "input_zero_point",
    "output_scale",
    "input_scale_ub",
    "input_global_scale",
];

/// What a method calls a module's tensors, and what the log calls its format as it is and after rounding to int8.
pub(super) struct Names {
    pub format: [&'static str; 2],
    codes: &'static str,
    pub scales: &'static str,
    pub zeros: &'static str,
    pub groups: &'static str,
    pub number: Number,
}

const GPTQ: Names = Names {
    format: ["gptq", "gptq as int8"],
    codes: "qweight",
    scales: "scales",
    zeros: "qzeros",
    groups: "g_idx",
    number: Number::Integer,
};
const AWQ: Names = Names { format: ["awq", "awq as int8"], ..GPTQ };
const PACKED: Names = Names {
    format: ["compressed-tensors", "compressed-tensors as int8"],
    codes: "weight_packed",
    scales: "weight_scale",
    zeros: "weight_zero_point",
    groups: "weight_g_idx",
    number: Number::Integer,
};
const BYTES: Names = Names { codes: "weight", ..PACKED };
const FP8: Names = Names { format: ["fp8", "fp8 as int8"], number: Number::Fp8, ..BYTES };
pub(super) const FP8_BLOCKS: Names = Names { scales: "weight_scale_inv", ..FP8 };
const PACKED_NVFP4: Names = Names { format: ["nvfp4", "nvfp4 as int8"], number: Number::Fp4, ..PACKED };
const MODELOPT_NVFP4: Names = Names { codes: "weight", ..PACKED_NVFP4 };

pub(super) fn unfit(tensor: &str, problem: &str) -> Error {
    Error::new(
        format!("the tensor `{tensor}`"),
        problem,
        "check that config.json and the weights come from the same model",
    )
}

impl<'a> Lookup<'a> {
    pub(super) fn scaled_names(&self, module: &str) -> Option<(Names, Packing)> {
        let dtype = |tensor| self.tensors.dtype(&format!("{module}.{tensor}"));
        let has = |tensor| self.tensors.has(&format!("{module}.{tensor}"));
        Some(match (self.spec.quantization.method, dtype(BYTES.codes)) {
            (Method::Gptq { .. }, _) if has(GPTQ.codes) => (GPTQ, Packing::AlongRows),
            (Method::Awq, _) if has(AWQ.codes) => (AWQ, Packing::Awq),
            (Method::ModelOpt, Some(Dtype::U8)) => (MODELOPT_NVFP4, Packing::AlongRows),
            (Method::CompressedTensors, _) if dtype(PACKED.codes) == Some(Dtype::U8) => {
                (PACKED_NVFP4, Packing::AlongRows)
            }
            (Method::CompressedTensors, _) if has(PACKED.codes) => (PACKED, Packing::AlongRows),
            (Method::CompressedTensors, Some(Dtype::I8)) => (BYTES, Packing::SignedBytes),
            (Method::CompressedTensors | Method::Fp8 | Method::ModelOpt, Some(Dtype::F8_E4M3)) => {
                (if has(FP8_BLOCKS.scales) { FP8_BLOCKS } else { FP8 }, Packing::SignedBytes)
            }
            _ => return None,
        })
    }

    pub(crate) fn is_scaled(&self, module: &str) -> bool {
        self.scaled_names(module).is_some()
    }

    /// Finds a module's quantized matrix, or returns `None` if the module is not quantized by one of these methods.
    pub(crate) fn scaled(&mut self, module: &str, rows: usize, inputs: usize) -> Result<Option<Scaled<'a>>, Error> {
        let Some((names, packing)) = self.scaled_names(module) else { return Ok(None) };
        let (name, method) = (|tensor| format!("{module}.{tensor}"), self.spec.quantization.method);
        let is_transposed = names.codes == GPTQ.codes;
        let shape = |tensor: &str| self.tensors.shape(tensor).unwrap_or_default();
        let (codes_name, scales_name) = (name(names.codes), name(names.scales));
        let (codes_shape, scales_shape) = (shape(&codes_name), shape(&scales_name));

        let with_bits = |bits| Format { rows, columns: inputs, bits, packing, is_transposed, is_lowered: false };
        let bits = match packing {
            Packing::SignedBytes => 8,
            Packing::AlongRows if names.number == Number::Integer => {
                (2..=8).find(|&bits| with_bits(bits).tensor_shape() == codes_shape).unwrap_or(4)
            }
            _ => 4,
        };
        let number = names.number;
        let codes = self.integers(codes_name, with_bits(bits), number)?;
        let scales = match self.tensors.dtype(&scales_name) {
            Some(dtype @ Dtype::F8_E4M3) if number == Number::Fp4 => {
                Scales::Fp8(self.raw(scales_name.clone(), dtype, scales_shape)?)
            }
            Some(dtype @ Dtype::F8_E8M0) if number == Number::Fp8 => {
                Scales::Exponents(self.raw(scales_name.clone(), dtype, scales_shape)?)
            }
            _ => Scales::Floats(self.tensor(scales_name.clone(), scales_shape)?),
        };
        // The levels of four-bit floats are twice their values.
        let scale_factor = if number == Number::Fp4 { self.global_scale(module, &scales)? / 2.0 } else { 1.0 };
        let counts = match *scales_shape {
            [] => [1, 1],
            [rows] => [rows, 1],
            [groups, rows] if is_transposed => [rows, groups],
            [rows, groups] | [rows, 1, groups, 1] => [rows, groups],
            _ => [0, 0],
        };
        let block = self.block(&scales_name, [rows, inputs], counts)?;

        let zeros_name = name(names.zeros);
        let zeros = Format {
            rows: counts[0],
            columns: counts[1],
            packing: match packing {
                _ if self.tensors.dtype(&zeros_name) == Some(Dtype::I8) => Packing::SignedBytes,
                Packing::AlongRows => Packing::AlongColumns,
                other => other,
            },
            is_lowered: method == Method::Gptq { lowers_zeros: true },
            ..codes.format
        };
        let has_zeros = is_transposed || self.tensors.has(&zeros_name);
        let zeros = if has_zeros { self.zero_points(zeros_name, zeros, number)? } else { None };
        let groups = self.group_indices(name(names.groups), inputs, block[1])?;
        NEEDLESS.into_iter().for_each(|tensor| self.pass_over(name(tensor)));
        // AutoGPTQ gives every module a bias, of zeros where the model has none.
        let bias = self.tensors.get(&name("bias"), &[rows]).ok().and_then(|bias| bias.to_vec().ok());
        if bias.is_some_and(|bias| bias.iter().all(|&value| value == 0.0)) {
            self.pass_over(name("bias"));
        }
        let matrix =
            Scaled { names: names.format, codes, number, zeros, scales, scale_factor, block, groups, run: None };
        Ok(Some(Scaled { run: matrix.longest_run(), ..matrix }))
    }

    /// Returns the numbers of weight rows and of inputs that share a scale, given the `counts` of `scales`.
    pub(super) fn block(
        &self,
        scales: &str,
        [rows, inputs]: [usize; 2],
        counts: [usize; 2],
    ) -> Result<[usize; 2], Error> {
        let mut blocks = [[1, inputs], [rows, inputs]].into_iter().chain(self.spec.quantization.blocks.iter().copied());
        blocks.find(|block| [rows.div_ceil(block[0]), inputs.div_ceil(block[1])] == counts).ok_or_else(|| {
            let shape = self.tensors.shape(scales).unwrap_or_default();
            unfit(scales, &format!("its shape {shape:?} fits no group size of the config"))
        })
    }

    /// Reads what NVFP4's scales are multiplied by. ModelOpt stores that factor, and compressed-tensors its reciprocal.
    fn global_scale(&mut self, module: &str, scales: &Scales) -> Result<f32, Error> {
        let is_modelopt = self.spec.quantization.method == Method::ModelOpt;
        let name = format!("{module}.{}", if is_modelopt { "weight_scale_2" } else { "weight_global_scale" });
        // In compressed-tensors, scales for whole weight rows are wide floats, and have no global scale.
        if !is_modelopt && matches!(scales, Scales::Floats(_)) && !self.tensors.has(&name) {
            return Ok(1.0);
        }
        let shape = self.tensors.shape(&name).filter(|shape| shape.iter().all(|&size| size == 1)).unwrap_or_default();
        let stored = self.tensor(name.clone(), shape)?.to_vec().map_err(|error| unfit(&name, &error.to_string()))?[0];
        let scale = if is_modelopt { stored } else { stored.recip() };
        if scale.is_finite() { Ok(scale) } else { Err(unfit(&name, &format!("it is {stored}"))) }
    }

    fn integers(&mut self, name: String, format: Format, number: Number) -> Result<IntegerTensor<'a>, Error> {
        if number == Number::Fp4 {
            let Format { rows, columns, .. } = format;
            if !columns.is_multiple_of(NVFP4_GROUP) {
                return Err(unfit(&name, &format!("its rows of {columns} weights are not whole groups of NVFP4")));
            }
            // A byte has its first weight in its low half, so four bytes are a word of `Packing::AlongRows`.
            return Ok(IntegerTensor { bytes: self.bytes(name, &[rows, columns / 2])?, format });
        }
        let dtype = match format.packing {
            _ if number == Number::Fp8 => Dtype::F8_E4M3,
            Packing::SignedBytes => Dtype::I8,
            _ => Dtype::I32,
        };
        // One zero point for a whole tensor is a scalar or a vector.
        let is_single = |shape: &&[usize]| [format.rows, format.columns].iter().chain(*shape).all(|&size| size == 1);
        let own = format.tensor_shape();
        let shape = self.tensors.shape(&name).filter(is_single).unwrap_or(&own);
        Ok(IntegerTensor { bytes: self.raw(name, dtype, shape)?, format })
    }

    /// Finds the zero points. Returns `None` if all are in the middle of the range, so that no offsets need be stored.
    fn zero_points(
        &mut self,
        name: String,
        format: Format,
        number: Number,
    ) -> Result<Option<IntegerTensor<'a>>, Error> {
        // The zero points of four-bit floats are in FP8, as their scales are.
        let (format, number) = match number {
            Number::Fp4 => (Format { bits: 8, packing: Packing::SignedBytes, ..format }, Number::Fp8),
            _ => (format, number),
        };
        let tensor = self.integers(name.clone(), format, number)?;
        let zeros = tensor.read().map_err(|error| unfit(&name, &error.to_string()))?;
        match (0..format.rows).all(|row| zeros.row(row).iter().all(|&zero| zero == 0)) {
            false if number == Number::Fp8 => Err(unfit(&name, "zero points are not supported for FP8 or NVFP4")),
            is_symmetric => Ok((!is_symmetric).then_some(tensor)),
        }
    }

    /// Reads GPTQ's `g_idx`. Returns `None` if the groups are just runs of `len` inputs.
    fn group_indices(&mut self, name: String, inputs: usize, len: usize) -> Result<Option<Vec<u32>>, Error> {
        if !self.tensors.has(&name) {
            return Ok(None);
        }
        let bytes = self.raw(name.clone(), Dtype::I32, &[inputs])?.to_vec();
        let bytes = bytes.map_err(|error| unfit(&name, &error.to_string()))?;
        let groups = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes));
        // compressed-tensors writes -1 for none.
        let is_unset = groups.iter().all(|&group| group == u32::MAX);
        if is_unset || groups.iter().enumerate().all(|(input, &group)| group as usize == input / len) {
            return Ok(None);
        } else if groups.iter().any(|&group| group as usize >= inputs.div_ceil(len)) {
            return Err(unfit(&name, "it names a group that has no scales"));
        }
        Ok(Some(groups))
    }
}
