//! Works out how much of a quantized checkpoint is in each format.

use super::Format;
use super::modules::{Module, Part};
use super::rules::Rules;
use flowrig_spec::ConfigError;

#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    /// The quantized format that has the most weights, after which the checkpoint is named.
    pub main: Format,
    /// Whether the checkpoint asks engines for a KV cache of eight bits.
    pub has_8_bit_cache: bool,
    /// The size of each layer's weights, in bytes.
    pub layer_bytes: Vec<f64>,
    /// How many weights each part has in each format.
    weights: Vec<(Part, Format, f64)>,
}

impl Stored {
    /// Returns `None` if the rules leave every weight unquantized.
    pub(super) fn new(modules: &[Module], layers: usize, rules: &Rules) -> Result<Option<Self>, ConfigError> {
        let is_tied = modules.iter().all(|module| module.part != Part::Embeddings);
        let mut weights: Vec<(Part, Format, f64)> = Vec::new();
        let mut layer_bytes = vec![0.0; layers];
        for module in modules {
            let format = match module.part {
                Part::Output if is_tied => rules.format_of(&Module::table(Part::Embeddings, module.weights))?,
                _ => rules.format_of(module)?,
            };
            match weights.iter_mut().find(|(part, known, _)| (*part, *known) == (module.part, format)) {
                Some((.., count)) => *count += module.weights,
                None => weights.push((module.part, format, module.weights)),
            }
            if let Some(layer) = module.layer {
                layer_bytes[layer] += module.weights * format.bytes();
            }
        }
        let count = |format: Format| -> f64 {
            weights.iter().filter(|(_, other, _)| *other == format).map(|(.., count)| count).sum()
        };
        let quantized = weights.iter().map(|&(_, format, _)| format).filter(|format| format.is_quantized());
        match quantized.max_by(|&one, &other| count(one).total_cmp(&count(other))) {
            Some(main) => Ok(Some(Self { main, has_8_bit_cache: rules.has_8_bit_cache, layer_bytes, weights })),
            None if rules.depend_on_names() => Err(ConfigError::Unsupported {
                field: "quantization_config".into(),
                value: "a list of quantized modules of which the planner knows none".into(),
                supported: "modules that are named as in Transformers".into(),
            }),
            None => Ok(None),
        }
    }

    /// Returns the formats of a part, each with its share of that part's weights.
    pub fn shares(&self, part: Part) -> impl Iterator<Item = (Format, f64)> {
        let formats = self.weights.iter().filter(move |(other, ..)| *other == part);
        let total: f64 = formats.clone().map(|(.., count)| count).sum();
        formats.map(move |&(_, format, count)| (format, count / total))
    }
}
