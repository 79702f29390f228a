//! Dummy matrices in NVFP4, FP8 and compressed-tensors' int4, and which modules a config gives each of these.

use std::collections::HashMap;
use std::sync::Arc;

use flowrig_checkpoint::{Dtype, DummyTensor, Fill};
use flowrig_quant::FloatFormat;
use flowrig_spec::{COMPRESSED_NVFP4, ConfigError, Fields, ModelSpec, NVFP4_GROUP, TensorNames};
use onig::{MatchParam, Regex, RegexOptions, SearchOptions, Syntax};
use serde_json::Value;

use super::FP4_SIZE;
use super::encoding::{Module, centred};
use crate::fp8::FP8_BLOCK;

/// The root mean square of [`Fill::RandomFp8`].
const FP8_SIZE: f32 = 1.15;

/// That of random integers of four bits.
const INT4_SIZE: f32 = 4.6;

#[derive(Clone, Copy, Debug)]
enum Format {
    /// Without a `block` of weight rows and inputs, the matrix has one scale.
    Fp8 {
        block: Option<[usize; 2]>,
    },
    ModelOptNvfp4,
    CompressedNvfp4,
    CompressedInt4 {
        group: usize,
    },
}

/// The format of each module. `None` stands for a module that stays in floats.
#[derive(Clone, Debug, Default)]
pub struct ModuleFormats {
    /// A name also covers the modules within its own. A mixture of experts may list tens of thousands.
    named: HashMap<String, Option<Format>>,
    /// The first of these that matches goes before the names.
    globs: Vec<(String, Option<Format>)>,
    /// These are like the globs, and match the start of a name.
    patterns: Vec<(Arc<Regex>, Option<Format>)>,
    /// This is for the other modules within the layers.
    usual: Option<Format>,
}

impl ModuleFormats {
    pub(super) fn of_modelopt(fields: &Fields, spec: &ModelSpec) -> Result<Self, ConfigError> {
        let fields = &fields.object("quantization")?.unwrap_or_else(|| fields.clone());
        // The spec has refused all other algorithms.
        let format = |settings: &Fields| {
            Ok::<_, ConfigError>(match settings.text("quant_algo")?.map(str::to_lowercase) {
                Some(name) if name.ends_with("nvfp4") => Some(Format::ModelOptNvfp4),
                Some(name) if name.starts_with("fp8_pb") || name.starts_with("fp8_block") => {
                    Some(Format::Fp8 { block: Some([FP8_BLOCK; 2]) })
                }
                Some(name) if name.starts_with("fp8") => Some(Format::Fp8 { block: None }),
                _ => None,
            })
        };
        let mut rules = Self { usual: format(fields)?, ..Self::default() };
        for list in ["ignore", "exclude_modules"] {
            rules.add_listed(spec.names, fields, list, None)?;
        }
        for (entry, settings) in fields.members("quantized_layers")? {
            rules.add(spec.names, entry, format(&settings)?);
        }
        Ok(rules)
    }

    pub(super) fn of_fp8(fields: &Fields, spec: &ModelSpec) -> Result<Self, ConfigError> {
        let block = spec.quantization.blocks.first().copied();
        let mut rules = Self { usual: Some(Format::Fp8 { block }), ..Self::default() };
        for list in ["modules_to_not_convert", "ignored_layers"] {
            rules.add_listed(spec.names, fields, list, None)?;
        }
        Ok(rules)
    }

    /// Returns `None` unless all that the config quantizes is in NVFP4, or in symmetric groups of int4.
    pub(super) fn of_compressed(fields: &Fields, spec: &ModelSpec) -> Result<Option<Self>, ConfigError> {
        let mut rules = Self::default();
        rules.add_listed(spec.names, fields, "ignore", None)?;
        for (_, scheme) in fields.members("config_groups")? {
            let format = match (fields.text("format")?, scheme.object("weights")?) {
                (Some(COMPRESSED_NVFP4), _) => Some(Format::CompressedNvfp4),
                (Some("pack-quantized"), Some(weights))
                    if weights.size("num_bits")? == Some(4) && weights.flag("symmetric")? != Some(false) =>
                {
                    weights.size("group_size")?.map(|group| Format::CompressedInt4 { group })
                }
                _ => None,
            };
            if format.is_none() {
                return Ok(None);
            }
            rules.add_listed(spec.names, &scheme, "targets", format)?;
        }
        Ok(Some(rules))
    }

    /// Gives `format` to the modules in the list `field`.
    fn add_listed(
        &mut self,
        names: &TensorNames,
        fields: &Fields,
        field: &str,
        format: Option<Format>,
    ) -> Result<(), ConfigError> {
        for entry in fields.list(field, "names of modules", Value::as_str)?.unwrap_or_default() {
            match entry.strip_prefix("re:") {
                Some(pattern) => {
                    let pattern = Regex::with_options(pattern, RegexOptions::REGEX_OPTION_NONE, Syntax::python());
                    let pattern = pattern.map_err(|_| fields.invalid(field, "a list of valid patterns"))?;
                    self.patterns.push((pattern.into(), format));
                }
                None if entry == "Linear" => self.usual = format,
                None => self.add(names, entry, format),
            }
        }
        Ok(())
    }

    /// Adds a rule, unless there is one for that name. Dummy tensors lie under the first of a family's roots, whichever
    /// the config has.
    fn add(&mut self, names: &TensorNames, entry: &str, format: Option<Format>) {
        let first = &names.roots[0];
        let moved = names.roots.iter().find_map(|root| match entry.strip_prefix(root.decoder) {
            _ if entry == root.output => Some(first.output.into()),
            Some(rest) if rest.starts_with(names.layers[0]) => Some(format!("{}{rest}", first.decoder)),
            _ => None,
        });
        let entry = moved.unwrap_or_else(|| entry.into());
        if entry.contains('*') {
            self.globs.push((entry, format));
        } else {
            self.named.entry(entry).or_insert(format);
        }
    }

    fn format_of(&self, module: &str, is_in_layer: bool) -> Option<Format> {
        let by_glob = self.globs.iter().find(|(glob, _)| fits_glob(module, glob)).map(|(_, format)| format);
        let mut patterns = self.patterns.iter().filter(|(pattern, _)| starts_with(module, pattern));
        let mut holders = [module].into_iter().chain(module.rmatch_indices('.').map(|(dot, _)| &module[..dot]));
        let stated = by_glob
            .or(patterns.next().map(|(_, format)| format))
            .or_else(|| holders.find_map(|name| self.named.get(name)));
        stated.copied().unwrap_or(self.usual.filter(|_| is_in_layer))
    }

    /// Returns the tensors of a module, or `None` if it stays in floats.
    pub(super) fn tensors(&self, module: &Module, is_in_layer: bool) -> Option<Vec<DummyTensor>> {
        let Module { rows, inputs, size, .. } = *module;
        let scalar =
            |name, centre| module.tensor(name, &[], Fill::Floats { format: FloatFormat::F32, centre, radius: 0.0 });
        let scale = size / FP8_SIZE;
        let (codes, global_scale) = match self.format_of(&module.name, is_in_layer)? {
            Format::Fp8 { block } => {
                let shape = block.map_or(Vec::new(), |block| vec![rows.div_ceil(block[0]), inputs.div_ceil(block[1])]);
                let scales = Fill::Floats { format: FloatFormat::F32, centre: scale, radius: scale / 2.0 };
                return Some(vec![
                    module.tensor("weight", &[rows, inputs], Fill::RandomFp8),
                    module.tensor("weight_scale", &shape, scales),
                ]);
            }
            Format::CompressedInt4 { group } => {
                // Scales have both signs, since the codes' mean is not zero.
                let scales = centred(FloatFormat::Bf16, size / INT4_SIZE);
                return Some(vec![
                    module.tensor("weight_packed", &[rows, inputs.div_ceil(8)], Fill::RandomBytes(Dtype::I32)),
                    module.tensor("weight_scale", &[rows, inputs.div_ceil(group)], scales),
                ]);
            }
            Format::ModelOptNvfp4 => ("weight", scalar("weight_scale_2", scale / FP4_SIZE)),
            Format::CompressedNvfp4 => ("weight_packed", scalar("weight_global_scale", FP4_SIZE / scale)),
        };
        Some(vec![
            module.tensor(codes, &[rows, inputs / 2], Fill::RandomBytes(Dtype::U8)),
            module.tensor("weight_scale", &[rows, inputs / NVFP4_GROUP], Fill::RandomFp8),
            global_scale,
        ])
    }
}

/// A pattern that backtracks too much counts as not matching. That changes only the format of some random weights.
fn starts_with(name: &str, pattern: &Regex) -> bool {
    let mut limits = MatchParam::default();
    limits.set_retry_limit_in_match(10_000);
    matches!(pattern.match_with_param(name, 0, SearchOptions::SEARCH_OPTION_NONE, None, limits), Ok(Some(_)))
}

/// Whether `name` fits a pattern in which each `*` stands for any text.
fn fits_glob(name: &str, glob: &str) -> bool {
    let mut pieces = glob.split('*');
    let rest = name.strip_prefix(pieces.next().unwrap_or_default());
    let rest = rest.and_then(|rest| rest.strip_suffix(pieces.next_back().unwrap_or_default()));
    rest.and_then(|rest| pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1))).is_some()
}
