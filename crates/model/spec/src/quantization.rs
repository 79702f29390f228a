//! Reads a config's `quantization_config`, and refuses the variants that flowrig cannot load. Whatever the tensors show
//! by their names, types and shapes, such as the number of bits, is taken from them instead.

use serde_json::{Value, json};

use crate::config::{ConfigError, Fields};

const FIELD: &str = "quantization_config";
pub const OWN_METHOD: &str = "flowrig";
const OWN_VERSION: usize = 1;
/// The number of weights that share an FP8 scale in NVFP4.
pub const NVFP4_GROUP: usize = 16;
pub const COMPRESSED_NVFP4: &str = "nvfp4-pack-quantized";
const COMPRESSED_FORMATS: [&str; 7] = [
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    COMPRESSED_NVFP4,
    "mixed-precision",
    "dense",
];
const MODELOPT_ALGORITHMS: [&str; 7] =
    ["fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "fp8_block_scales", "nvfp4", "w4a16_nvfp4", "mixed_precision"];
/// ModelOpt's configs do not state the blocks of `FP8_PB_WO` and `FP8_BLOCK_SCALES`.
const MODELOPT_FP8_BLOCK: [usize; 2] = [128, 128];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Method {
    /// The weights are floats, or each tensor's type or name says how it is stored, as in GGUF files and MXFP4.
    #[default]
    None,
    /// The folder was written by `flowrig quantize`.
    Own,
    Gptq {
        /// Whether zero points are stored less one, as in the first version of GPTQ's format.
        lowers_zeros: bool,
    },
    Awq,
    Fp8,
    CompressedTensors,
    /// NVIDIA's Model Optimizer, with FP8, NVFP4 or both.
    ModelOpt,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quantization {
    pub method: Method,
    /// The shapes, in weight rows and inputs, of the groups that the config lets share a scale. A tensor's last group
    /// may be smaller. One scale for a whole weight row or a whole tensor is always allowed, and is not listed.
    pub blocks: Vec<[usize; 2]>,
}

/// Returns the `quantization_config` that `flowrig quantize` writes. Its `format` is only for people to read.
pub fn stored_config(format: &str) -> Value {
    json!({"quant_method": OWN_METHOD, "format_version": OWN_VERSION, "format": format})
}

/// Reads the quantization config, or returns `None` if there is none. `native` is a further method that only this
/// model's family has.
pub(crate) fn read(config: &Fields, native: Option<&str>) -> Result<Option<Quantization>, ConfigError> {
    const METHODS: &str = "weights in floats, or one of the methods gptq, awq, fp8, compressed-tensors and modelopt";
    let field = config.either(FIELD, "compression_config");
    let Some(fields) = config.object(field)? else { return Ok(None) };
    // Early releases of ModelOpt name no method, and some nest their settings.
    let implied = fields.names().any(|name| ["quant_algo", "quantization"].contains(&name)).then_some("modelopt");
    let method = fields.text("quant_method")?.or(implied).ok_or_else(|| config.unsupported(field, METHODS))?;
    Ok(Some(match &*method.to_lowercase() {
        OWN_METHOD if fields.required_size("format_version")? != OWN_VERSION => {
            return Err(fields.unsupported("format_version", format!("version {OWN_VERSION}, or a later flowrig")));
        }
        OWN_METHOD => Quantization { method: Method::Own, blocks: Vec::new() },
        "gptq" => gptq(&fields)?,
        "awq" => awq(&fields)?,
        "fp8" | "fbgemm_fp8" => fp8(&fields)?,
        "compressed-tensors" => compressed_tensors(&fields)?,
        "modelopt" | "modelopt_fp4" | "modelopt_mixed" => modelopt(&fields.object("quantization")?.unwrap_or(fields))?,
        method if Some(method) == native => Quantization::default(),
        _ => return Err(fields.unsupported("quant_method", METHODS)),
    }))
}

/// Refuses any value of a field but the `known` ones, in upper or lower case.
fn one_of(fields: &Fields, name: &str, known: &[&str]) -> Result<(), ConfigError> {
    match fields.text(name)? {
        Some(value) if !known.contains(&&*value.to_lowercase()) => Err(fields.unsupported(name, known.join(" or "))),
        _ => Ok(()),
    }
}

/// Refuses a setting unless it is absent, false or empty.
fn unset(fields: &Fields, name: &str) -> Result<(), ConfigError> {
    match fields.get(name) {
        Some(value) if *value != false && *value != json!({}) => Err(fields.unsupported(name, "no such setting")),
        _ => Ok(()),
    }
}

/// Reads the shape of a group within a weight row. A `group_size` of -1 means whole weight rows.
fn group(fields: &Fields) -> Result<Option<[usize; 2]>, ConfigError> {
    match fields.get("group_size") {
        Some(size) if *size == -1 => Ok(None),
        _ => Ok(fields.size("group_size")?.map(|inputs| [1, inputs])),
    }
}

fn block(fields: &Fields, name: &str) -> Result<Option<[usize; 2]>, ConfigError> {
    let sizes = fields.list(name, "two sizes", |size| usize::try_from(size.as_u64()?).ok().filter(|&size| size > 0))?;
    sizes.map(|sizes| sizes.try_into().map_err(|_| fields.invalid(name, "a list of two sizes"))).transpose()
}

/// Reads all shapes of groups, including those that the rules under `dynamic` give to some modules.
fn groups(fields: &Fields) -> Result<Vec<[usize; 2]>, ConfigError> {
    let others = fields.get("dynamic").and_then(Value::as_object).into_iter().flat_map(|rules| rules.values());
    let others = others.filter_map(Value::as_object).map(|rule| group(&Fields::of(rule)));
    [group(fields)].into_iter().chain(others).filter_map(Result::transpose).collect()
}

fn gptq(fields: &Fields) -> Result<Quantization, ConfigError> {
    let format = fields.either("checkpoint_format", "format");
    one_of(fields, format, &["gptq", "gptq_v2"])?;
    ["is_marlin_format", "rotation", "adapter"].iter().try_for_each(|name| unset(fields, name))?;
    let lowers_zeros = !fields.text(format)?.is_some_and(|format| format.eq_ignore_ascii_case("gptq_v2"));
    Ok(Quantization { method: Method::Gptq { lowers_zeros }, blocks: groups(fields)? })
}

fn awq(fields: &Fields) -> Result<Quantization, ConfigError> {
    ["version", "format", "checkpoint_format"].iter().try_for_each(|name| one_of(fields, name, &["gemm"]))?;
    ["rotation", "adapter"].iter().try_for_each(|name| unset(fields, name))?;
    if fields.size("bits")?.is_some_and(|bits| bits != 4) {
        return Err(fields.unsupported("bits", "four"));
    }
    Ok(Quantization { method: Method::Awq, blocks: groups(fields)? })
}

fn fp8(fields: &Fields) -> Result<Quantization, ConfigError> {
    one_of(fields, "fmt", &["e4m3", "float8_e4m3fn"])?;
    // GPTQModel writes this field. Its tensors have the same names, but weights are divided by their scales.
    unset(fields, "weight_scale_semantics")?;
    Ok(Quantization { method: Method::Fp8, blocks: block(fields, "weight_block_size")?.into_iter().collect() })
}

fn compressed_tensors(fields: &Fields) -> Result<Quantization, ConfigError> {
    one_of(fields, "format", &COMPRESSED_FORMATS)?;
    unset(fields, "transform_config")?;
    fields.object("sparsity_config")?.map_or(Ok(()), |sparsity| one_of(&sparsity, "format", &["dense"]))?;
    let mut blocks = Vec::new();
    for (_, scheme) in fields.members("config_groups")? {
        one_of(&scheme, "format", &COMPRESSED_FORMATS)?;
        let Some(weights) = scheme.object("weights")? else { continue };
        if scheme.text("format")?.or(fields.text("format")?) == Some(COMPRESSED_NVFP4) {
            one_of(&weights, "strategy", &["tensor_group", "channel", "group"])?;
            blocks.push([1, NVFP4_GROUP]);
        } else {
            one_of(&weights, "strategy", &["tensor", "channel", "group", "block"])?;
            if weights.size("num_bits")? != Some(8) {
                one_of(&weights, "type", &["int"])?;
            }
        }
        blocks.extend(group(&weights)?.into_iter().chain(block(&weights, "block_structure")?));
    }
    Ok(Quantization { method: Method::CompressedTensors, blocks })
}

/// A mixed checkpoint has the settings of each module under `quantized_layers`.
fn modelopt(fields: &Fields) -> Result<Quantization, ConfigError> {
    let mut blocks = vec![[1, NVFP4_GROUP], MODELOPT_FP8_BLOCK];
    let layers = fields.members("quantized_layers")?;
    for settings in [fields].into_iter().chain(layers.iter().map(|(_, settings)| settings)) {
        one_of(settings, "quant_algo", &MODELOPT_ALGORITHMS)?;
        ["pre_quant_scale", "has_zero_point", "lora_rank"].iter().try_for_each(|name| unset(settings, name))?;
        blocks.extend(group(settings)?.filter(|block| !blocks.contains(block)));
    }
    Ok(Quantization { method: Method::ModelOpt, blocks })
}
