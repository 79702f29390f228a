//! What two processes must have in common to be ranks of one model, to continue each other's replies, or to use each
//! other's KV. A term is a setting, under a name that users know, with its value, so that an error can name what
//! differs.

use anyhow::Result;
use flowrig_quant::{CacheFormat, FloatFormat};
use flowrig_weights::Weights;

use crate::backends::HOST;
use crate::expert_counts;
use crate::files::ModelFiles;
use crate::head::HeadFiles;
use crate::loader::{ModelLoader, device_options};
use crate::model::ModelToLoad;
use crate::settings::{DEFAULT_MAX_NUM_SEQS, ModelSettings};
use crate::tower::TowerToLoad;

type Term = (&'static str, String);

const FINGERPRINT_HEX_DIGITS: usize = 16;

/// Returns the terms that change a checkpoint's results whatever the machine. `weights` are the whole model's.
pub(crate) fn formats(loader: &ModelLoader, files: &ModelFiles, weights: &Weights) -> [Term; 3] {
    let model = ModelToLoad::served(loader.settings, weights, &files.model);
    [
        ("the weights' format", model.format_names(&*loader.hardware)),
        ("--kv-cache-dtype", model.cache_format(&*loader.hardware).to_string()),
        ("whether --max-model-len selects LongRoPE's short factors", files.has_short_rope().to_string()),
    ]
}

/// Returns the term that changes what a picture gives: the formats of the tower, and the settings of the processor.
pub(crate) fn of_pictures(
    loader: &ModelLoader,
    files: &ModelFiles,
    text: &Weights,
    tower: Option<&TowerToLoad>,
) -> Term {
    let hardware = &*loader.hardware;
    let wanted = ModelToLoad::served(loader.settings, text, &files.model).weight_format(hardware);
    let value = match tower.zip(files.model.pictures.as_ref().ok()) {
        Some((tower, pictures)) => format!("{} with {}", tower.format_names(hardware, wanted), pictures.describe()),
        None => "none".into(),
    };
    ("the image encoder's format or --mm-processor-kwargs", value)
}

/// Hashes a checkpoint's digest and its formats. The result does not depend on the model's name or on the machine.
pub(crate) fn system_fingerprint(digest: &str, formats: &[Term]) -> String {
    let formats = Vec::from_iter(formats.iter().map(|(_, value)| value.as_str()));
    let hash = blake3::hash(format!("{digest} {formats:?}").as_bytes());
    format!("fp_{}", &hash.to_hex()[..FINGERPRINT_HEX_DIGITS])
}

impl ModelLoader<'_> {
    /// Returns all that the bytes of the KV depend on, for split serving.
    pub fn kv_terms(&self, files: &ModelFiles) -> Result<Vec<(String, String)>> {
        files.require_logits("split serving")?;
        let tensors = files.folder.tensors()?;
        let weights = Weights::find(&files.spec, &tensors)?;
        let formats = formats(self, files, &weights);
        let pictures = of_pictures(self, files, &weights, files.find_tower(&tensors, &weights).as_ref());
        // A head's KV lies in the same blocks.
        let head = files.head.as_ref().map(HeadFiles::identity).transpose()?;
        let terms = [
            ("flowrig's version", env!("CARGO_PKG_VERSION").into()),
            ("the model's files", files.digest(&tensors)?.into()),
            ("the device or instruction set", self.hardware.identity() + &self.describe_ranks(files)?),
            ("the head of --speculative-config", head.unwrap_or_else(|| "none".into())),
            ("--block-size", self.settings.rounded_block_size().to_string()),
        ];
        Ok(terms.into_iter().chain(formats).chain([pictures]).map(|(name, value)| (name.into(), value)).collect())
    }

    /// Describes the layout of the ranks, if there are any. KV moves only between equal layouts, since a cache entry
    /// holds the parts of all ranks in their order, and each layout or placement of experts rounds sums differently.
    fn describe_ranks(&self, files: &ModelFiles) -> Result<String> {
        let Some(group) = &self.group else { return Ok(String::new()) };
        let layout = self.settings.ranks.layout(group.size());
        let mut text = format!(" on ranks with -tp {} -pp {}", layout.tensor, layout.pipeline);
        if layout.spreads_experts && files.spec.has_experts() {
            text += " -ep";
            if let Some(path) = &self.settings.ranks.expert_counts {
                let counts = format!("{:?}", expert_counts::read(path, &files.spec)?);
                text += &format!(" and --expert-counts of hash {:.8}", blake3::hash(counts.as_bytes()).to_hex());
            }
        }
        Ok(text)
    }
}

/// Returns the terms that decide a rank's shard or its arithmetic. Threads, memory and the model's path may differ
/// between hosts, and so may the hardware unless `alike_hardware` is set.
pub(crate) fn of_ranks(settings: &ModelSettings, alike_hardware: bool) -> Result<Vec<(String, String)>> {
    let number = |number: usize| Some(number.to_string());
    let options = device_options(settings, None);
    let hardware = |(name, value): Term| (name, alike_hardware.then_some(value));
    let (backend, index) = settings.device.backend();
    let overrides = &settings.config_overrides;
    let mut terms = vec![("--device", Some(backend.names()[0].into()))];
    if settings.device.is_accelerator() {
        terms.push(hardware(backend.rank_term(index, &options)?));
    }
    terms.extend([
        ("--tensor-parallel-size", settings.ranks.tensor_parallel_size.and_then(number)),
        ("--pipeline-parallel-size", number(settings.ranks.pipeline_parallel_size)),
        ("--enable-expert-parallel", settings.ranks.expert_parallel.then(|| "set".into())),
        ("--load-format", settings.has_dummy_weights.then(|| "dummy".into())),
        ("--hf-overrides", (!overrides.is_empty()).then(|| serde_json::Value::from(overrides.clone()).to_string())),
        ("--quantization", settings.quantization.map(|quantization| format!("{quantization:?}").to_lowercase())),
        ("--dtype", Some(dtype_name(settings.dtype.map(CacheFormat::Float)).into())),
        ("--kv-cache-dtype", Some(dtype_name(settings.kv_cache_dtype).into())),
        ("--max-model-len", settings.max_model_len.and_then(number)),
        ("--max-num-seqs", number(settings.max_num_seqs.unwrap_or(DEFAULT_MAX_NUM_SEQS))),
        ("--max-num-batched-tokens", settings.max_num_batched_tokens.and_then(number)),
        ("--block-size", number(settings.block_size)),
        hardware(HOST.rank_term(None, &options)?),
    ]);
    Ok(terms.into_iter().map(|(name, value)| (name.into(), value.unwrap_or_else(|| "not set".into()))).collect())
}

fn dtype_name(format: Option<CacheFormat>) -> &'static str {
    match format {
        None => "auto",
        Some(CacheFormat::Float(FloatFormat::Bf16)) => "bfloat16",
        Some(CacheFormat::Float(FloatFormat::F16)) => "float16",
        Some(CacheFormat::Float(FloatFormat::F32)) => "float32",
        Some(CacheFormat::Int8) => "int8",
        Some(CacheFormat::Int4) => "int4",
    }
}
