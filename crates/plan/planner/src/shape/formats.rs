//! The number format of a matrix, and the ways in which quantization configs state one.

use serde_json::Value;

use flowrig_spec::{ConfigError, Fields, as_index};

/// Scales take about this many bits for each weight of under eight bits, where the size of a group is not stated.
const USUAL_SCALE_BITS: f64 = 0.4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    pub bits: usize,
    pub is_float: bool,
    /// The bits of the activations that the weights are multiplied with. A weight-only format has 16.
    pub activation_bits: usize,
    /// The bits that scales and zero points add to each weight.
    scale_bits: f64,
}

impl Format {
    pub const UNQUANTIZED: Self = Self::new(16, true, 16);

    /// Wider weights count as 16 bits, since engines load them so.
    pub const fn new(bits: usize, is_float: bool, activation_bits: usize) -> Self {
        if bits >= 16 {
            return Self { bits: 16, is_float: true, activation_bits: 16, scale_bits: 0.0 };
        }
        Self { bits, is_float, activation_bits, scale_bits: if bits < 8 { USUAL_SCALE_BITS } else { 0.0 } }
    }

    /// Returns the size of one weight, with its share of the scales.
    pub fn bytes(self) -> f64 {
        (self.bits as f64 + self.scale_bits) / 8.0
    }

    pub fn is_quantized(self) -> bool {
        self.bits < 16
    }

    pub fn is_weight_only(self) -> bool {
        self.is_quantized() && self.activation_bits >= 16
    }

    /// Counts the scales of the `group_size` in `fields`, if there is one. Formats of floats have scales of one byte.
    pub(super) fn with_groups(self, fields: &Fields) -> Self {
        let group = fields.get("group_size").and_then(as_index).filter(|&size| size > 0 && self.is_quantized());
        let has_zero_points = fields.get("symmetric").is_none_or(|symmetric| *symmetric == false);
        let group_bits = if self.is_float { 8 } else { 16 + usize::from(has_zero_points) * self.bits };
        group.map_or(self, |size| Self { scale_bits: group_bits as f64 / size as f64, ..self })
    }

    /// Reads the name of a method or an algorithm, such as `fbgemm_fp8`, `NVFP4`, `INT4_AWQ` or `W4A16_NVFP4`.
    pub(super) fn named(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        let stated = [(4, 16), (4, 8), (4, 4), (8, 16), (8, 8)];
        if let Some((bits, activations)) = stated.into_iter().find(|(w, a)| name.contains(&format!("w{w}a{a}"))) {
            return Some(Self::new(bits, name.contains(&format!("fp{bits}")), activations));
        }
        let known = [
            ("fp4", Self::new(4, true, 4)),
            ("fp8", Self::new(8, true, 8)),
            ("int4", Self::new(4, false, 16)),
            ("int8", Self::new(8, false, 8)),
            ("awq", Self::new(4, false, 16)),
        ];
        let (_, format) = known.into_iter().find(|(part, _)| name.contains(part))?;
        // Engines quantize the activations of ModelOpt's `FP8_PB_WO` in spite of its name.
        let is_weight_only = name.contains("weight_only") || name == "int8_pb_wo";
        Some(if is_weight_only { Self { activation_bits: 16, ..format } } else { format })
    }

    /// Reads a field that holds such a name.
    pub(super) fn of_field(fields: &Fields, name: &str) -> Result<Option<Self>, ConfigError> {
        let format = |text| match text {
            "bf16" | "bfloat16" | "fp16" | "float16" => Ok(Self::UNQUANTIZED),
            _ => Self::named(text).ok_or_else(|| fields.unsupported(name, "weights in fp8, int8, fp4 or int4")),
        };
        fields.text(name)?.map(format).transpose()
    }

    /// Reads one of the `config_groups` of compressed-tensors and ModelOpt.
    pub(super) fn of_group(group: &Fields) -> Result<Self, ConfigError> {
        let Some(weights) = group.object("weights")? else { return Ok(Self::UNQUANTIZED) };
        let activations = group.object("input_activations")?.map(|inputs| inputs.required_size("num_bits"));
        let is_float = weights.text("type")? == Some("float");
        let format = Self::new(weights.required_size("num_bits")?, is_float, activations.transpose()?.unwrap_or(16));
        Ok(format.with_groups(&weights))
    }

    /// Reads one of Quark's schemes.
    pub(super) fn of_quark(scheme: &Fields) -> Result<Self, ConfigError> {
        let Some(weight) = scheme.object("weight")? else { return Ok(Self::UNQUANTIZED) };
        let dtype = |tensor: &Fields| Self::of_field(tensor, "dtype")?.ok_or_else(|| tensor.missing("dtype"));
        let activations = scheme.object("input_tensors")?.map(|inputs| dtype(&inputs)).transpose()?;
        let format = Self { activation_bits: activations.map_or(16, |inputs| inputs.bits), ..dtype(&weight)? };
        Ok(format.with_groups(&weight))
    }

    /// Reads the `bits` of GPTQ, AWQ, AutoRound and the like, which are weight-only unless they say otherwise. What
    /// `fields` leaves out is as in `base`.
    pub(super) fn of_bits(fields: &Fields, base: Option<Self>) -> Result<Option<Self>, ConfigError> {
        let loaded = [("load_in_4bit", 4), ("load_in_8bit", 8)];
        let loaded = loaded.into_iter().find(|(name, _)| fields.get(name) == Some(&Value::Bool(true)));
        let Some(bits) = fields.size("bits")?.or(loaded.map(|(_, bits)| bits)) else {
            return Ok(base.map(|base| base.with_groups(fields)));
        };
        let is_float = fields.text("data_type")?.map(|name| name.contains("fp"));
        let is_float = is_float.unwrap_or(base.is_some_and(|base| base.is_float));
        let activation_bits = fields.size("act_bits")?.or(base.map(|base| base.activation_bits));
        Ok(Some(Self::new(bits, is_float, activation_bits.unwrap_or(16)).with_groups(fields)))
    }
}
