//! How a dummy checkpoint stores a weight matrix, as its config says.

use flowrig_checkpoint::{Dtype, DummyTensor, Fill};
use flowrig_quant::FloatFormat;
use flowrig_quant::groups::BLOCK;
use flowrig_quant::packed::{Format, Packing};
use flowrig_quant::stored::{BITS, CODES, ORDER, SCALES};
use flowrig_spec::{ConfigError, Fields, Method, ModelSpec};
use serde_json::Value;

use super::module_formats::ModuleFormats;

const SUPPORTED: &str = "floats, awq, gptq, fp8, mxfp4, modelopt, NVFP4 or symmetric int4 for --load-format dummy";
/// The root mean square of the levels of `flowrig quantize`'s codes, roughly.
const STORED_LEVEL_SIZE: f32 = 40.0;

#[derive(Clone, Debug)]
pub enum Encoding {
    Floats,
    /// Only the experts are in MXFP4.
    Mxfp4,
    /// AWQ or GPTQ, as the spec says.
    Packed {
        /// The modules of a layer, such as queries, keys and values, take these widths in turn.
        bits: Vec<usize>,
        is_symmetric: bool,
        has_act_order: bool,
    },
    /// NVFP4, FP8 or compressed-tensors' int4, which may differ from module to module.
    ByModule(ModuleFormats),
    /// The format of `flowrig quantize`. The groups of a weight row take these widths in turn.
    Stored {
        bits: Vec<u8>,
    },
}

/// One module's matrix, whose weights have the root mean square `size`.
pub(super) struct Module {
    pub name: String,
    pub rows: usize,
    pub inputs: usize,
    pub size: f32,
}

impl Module {
    pub fn tensor(&self, suffix: &str, shape: &[usize], fill: Fill) -> DummyTensor {
        DummyTensor { name: format!("{}.{suffix}", self.name), shape: shape.into(), fill }
    }

    /// Returns the tensors of GPTQ or AWQ.
    pub fn packed(&self, spec: &ModelSpec, bits: usize, is_symmetric: bool, has_act_order: bool) -> Vec<DummyTensor> {
        let Self { rows, inputs, size, .. } = *self;
        let group = spec.quantization.blocks.first().map_or(inputs, |block| block[1]);
        let groups = inputs.div_ceil(group);
        let method = spec.quantization.method;
        let shape = |columns, packing| {
            let packing = if method == Method::Awq { Packing::Awq } else { packing };
            Format { rows, columns, bits, packing, is_transposed: true, is_lowered: false }.tensor_shape()
        };
        let middle = (1 << (bits - 1)) - u8::from(method == Method::Gptq { lowers_zeros: true });
        let zeros = match is_symmetric {
            true => Fill::RepeatedBytes(Dtype::I32, vec![middle * (u8::MAX / (u8::MAX >> (8 - bits)))]),
            false => Fill::RandomBytes(Dtype::I32),
        };
        // Scales have both signs, since the codes' mean is not zero, and would give all weight rows a common part.
        let level_size = (1 << bits) as f32 / 12f32.sqrt();
        let mut tensors = vec![
            self.tensor("qweight", &shape(inputs, Packing::AlongRows), Fill::RandomBytes(Dtype::I32)),
            self.tensor("qzeros", &shape(groups, Packing::AlongColumns), zeros),
            self.tensor("scales", &[groups, rows], centred(FloatFormat::F16, size / level_size)),
        ];
        tensors
            .extend(has_act_order.then(|| self.tensor("g_idx", &[inputs], Fill::ShuffledIndices(Dtype::I32, group))));
        tensors
    }

    /// Returns the tensors that `flowrig quantize` writes.
    pub fn stored(&self, bits: &[u8], is_reordered: bool) -> Vec<DummyTensor> {
        let Self { rows, inputs, size, .. } = *self;
        let groups = inputs.div_ceil(BLOCK);
        let row_bytes = bits.iter().cycle().take(groups).map(|&bits| usize::from(bits) * BLOCK / 8).sum();
        let mut tensors = vec![
            self.tensor(CODES, &[rows, row_bytes], Fill::RandomBytes(Dtype::U8)),
            self.tensor(BITS, &[groups], Fill::RepeatedBytes(Dtype::U8, bits.into())),
            self.tensor(SCALES, &[rows, groups], centred(FloatFormat::F16, size / STORED_LEVEL_SIZE)),
        ];
        tensors.extend(is_reordered.then(|| self.tensor(ORDER, &[inputs, 4], Fill::ShuffledIndices(Dtype::U8, 1))));
        tensors
    }
}

/// Returns values around zero whose root mean square is `size`.
pub(super) fn centred(format: FloatFormat, size: f32) -> Fill {
    Fill::Floats { format, centre: 0.0, radius: size * 3f32.sqrt() }
}

/// Returns the first thing that `read` finds in a config, or else in its `text_config`.
fn read_first<T>(
    config: &Value,
    read: impl Fn(&Fields) -> Result<Option<T>, ConfigError>,
) -> Result<Option<T>, ConfigError> {
    let root = Fields::root(config)?;
    let inner = root.object("text_config")?;
    [root].iter().chain(&inner).find_map(|fields| read(fields).transpose()).transpose()
}

/// Returns the format of a config's floats, which is bf16 unless it names another.
pub fn read_float_format(config: &Value) -> Result<FloatFormat, ConfigError> {
    Ok(read_first(config, float_format)?.unwrap_or(FloatFormat::Bf16))
}

/// Returns the encoding of a config's matrices. `spec` must have been read from that config.
pub fn read_encoding(config: &Value, spec: &ModelSpec) -> Result<Encoding, ConfigError> {
    let read = |fields: &Fields| {
        let quantization = fields.object(fields.either("quantization_config", "compression_config"))?;
        quantization.map(|own| encoding(&own, spec)).transpose()
    };
    Ok(read_first(config, read)?.unwrap_or(Encoding::Floats))
}

fn float_format(config: &Fields) -> Result<Option<FloatFormat>, ConfigError> {
    let field = config.either("dtype", "torch_dtype");
    let format = |name| match name {
        "bfloat16" => Ok(FloatFormat::Bf16),
        "float16" => Ok(FloatFormat::F16),
        "float32" => Ok(FloatFormat::F32),
        _ => Err(config.unsupported(field, "bfloat16, float16 or float32")),
    };
    config.text(field)?.map(format).transpose()
}

fn encoding(fields: &Fields, spec: &ModelSpec) -> Result<Encoding, ConfigError> {
    let unsupported = || fields.unsupported("quant_method", SUPPORTED);
    let is_symmetric = match spec.quantization.method {
        // The spec has no method for MXFP4, since the tensors' names announce it.
        Method::None => return Ok(Encoding::Mxfp4),
        Method::Awq => false,
        Method::Gptq { .. } => fields.flag("sym")?.unwrap_or(true),
        Method::ModelOpt => return ModuleFormats::of_modelopt(fields, spec).map(Encoding::ByModule),
        Method::CompressedTensors => {
            return ModuleFormats::of_compressed(fields, spec)?.map(Encoding::ByModule).ok_or_else(unsupported);
        }
        Method::Fp8 => return ModuleFormats::of_fp8(fields, spec).map(Encoding::ByModule),
        Method::Own => return Err(unsupported()),
    };
    let bits = fields.size("bits")?.unwrap_or(4);
    if ![2, 4, 8].contains(&bits) {
        return Err(fields.unsupported("bits", "2, 4 or 8 bits for --load-format dummy"));
    }
    if fields.object("dynamic")?.is_some_and(|rules| rules.names().next().is_some()) {
        return Err(fields.unsupported("dynamic", "one format in all layers for --load-format dummy"));
    }
    Ok(Encoding::Packed { bits: vec![bits], is_symmetric, has_act_order: fields.flag("desc_act")? == Some(true) })
}
