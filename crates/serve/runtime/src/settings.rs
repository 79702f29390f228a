//! Everything that decides how a model is loaded and run, with the defaults. Fields are named after vLLM's flags.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
pub use flowrig_checkpoint::{Hub, HubToken};
pub use flowrig_media::MediaSettings;
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_server::GenerationDefaults;
use flowrig_spec::Layout;
use flowrig_speculation::Ngram;
use flowrig_text::{ContentFormat, ReasoningFormat, ToolFormat};
use serde_json::{Map, Value};

use crate::backends::DeviceChoice;
pub use crate::pooling_settings::{Convert, PoolingSettings, PoolingType, Runner};

pub const DEFAULT_MAX_NUM_SEQS: usize = 256;
/// Attention reads the cache in tiles of this many tokens, so this is the default block size and the unit of all
/// others.
pub const BLOCK_MULTIPLE: usize = 16;

/// The settings of one model. Where a field is `None`, the model or the hardware decides.
#[derive(Clone, Debug)]
pub struct ModelSettings {
    /// This is a hub id, a folder or a GGUF file.
    pub model: String,
    pub revision: Option<String>,
    /// This is the hub id or the folder of a tokenizer that replaces the model's.
    pub tokenizer: Option<String>,
    pub tokenizer_revision: Option<String>,
    pub hub: Hub,
    /// Requests may use any of these names. If there are none, they use `model`.
    pub served_names: Vec<String>,
    /// Whether the weights are pseudo-random, so that the config is all that is read.
    pub has_dummy_weights: bool,
    /// These fields replace those of the model's `config.json`.
    pub config_overrides: Map<String, Value>,
    pub quantization: Option<Quantization>,
    /// This is the format of the weights that are not quantized.
    pub dtype: Option<FloatFormat>,
    pub kv_cache_dtype: Option<CacheFormat>,
    pub device: DeviceChoice,
    pub gpu_memory_utilization: Option<f64>,
    pub threads: Option<usize>,
    pub max_model_len: Option<usize>,
    pub max_num_seqs: Option<usize>,
    pub max_num_batched_tokens: Option<usize>,
    /// The scheduler keeps the gap between a stream's tokens below this.
    pub target_tpot: Option<Duration>,
    pub speculation: Option<Speculation>,
    pub kv_cache_memory_bytes: Option<usize>,
    /// This is the size of the cache if the model runs on the CPU and the field above is not set.
    pub cpu_kv_cache_bytes: Option<usize>,
    pub block_size: usize,
    pub prefix_caching: bool,
    /// The seeds of requests that have none follow from this.
    pub seed: Option<u64>,
    pub chat: ChatSettings,
    pub generation: GenerationSettings,
    pub pooling: PoolingSettings,
    pub media: MediaSettings,
    pub ranks: RankSettings,
}

impl ModelSettings {
    pub fn new(model: impl Into<String>) -> Self {
        Self {
            model: model.into(),
            revision: None,
            tokenizer: None,
            tokenizer_revision: None,
            hub: Hub::default(),
            served_names: Vec::new(),
            has_dummy_weights: false,
            config_overrides: Map::new(),
            quantization: None,
            dtype: None,
            kv_cache_dtype: None,
            device: DeviceChoice::Auto,
            gpu_memory_utilization: None,
            threads: None,
            max_model_len: None,
            max_num_seqs: None,
            max_num_batched_tokens: None,
            target_tpot: None,
            speculation: None,
            kv_cache_memory_bytes: None,
            cpu_kv_cache_bytes: None,
            block_size: BLOCK_MULTIPLE,
            prefix_caching: true,
            seed: None,
            chat: ChatSettings::default(),
            generation: GenerationSettings::default(),
            pooling: PoolingSettings::default(),
            media: MediaSettings::default(),
            ranks: RankSettings::default(),
        }
    }

    pub(crate) fn rounded_block_size(&self) -> usize {
        self.block_size.next_multiple_of(BLOCK_MULTIPLE)
    }

    /// Returns the size of the KV cache, if one is set.
    pub(crate) fn cache_bytes(&self) -> Option<usize> {
        self.kv_cache_memory_bytes.or(self.cpu_kv_cache_bytes.filter(|_| !self.device.is_accelerator()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    Int8,
    Int4,
    /// This is vLLM's name for eight bits. It selects int8, and the log says so.
    Fp8,
    /// The checkpoint has to be quantized already, and is served as it is.
    Stored,
}

impl Quantization {
    /// Returns the format that float weights are converted to.
    pub fn format(self) -> Option<WeightFormat> {
        match self {
            Self::Int8 | Self::Fp8 => Some(WeightFormat::Int8),
            Self::Int4 => Some(WeightFormat::Int4),
            Self::Stored => None,
        }
    }
}

/// The settings of speculative decoding.
#[derive(Clone, Debug)]
pub struct Speculation {
    pub method: DraftMethod,
    pub max_draft_tokens: usize,
    /// The log warns of these keys of `--speculative-config`.
    pub unused_keys: Vec<String>,
}

#[derive(Clone, Debug)]
pub enum DraftMethod {
    Ngram(Ngram),
    Model(DraftSettings),
    Head(HeadSettings),
    /// The method is not supported, and the log gives this reason. The output is the same without speculation, so the
    /// model still starts.
    Unsupported(String),
}

#[derive(Clone, Debug)]
pub struct DraftSettings {
    pub model: String,
    pub revision: Option<String>,
    /// Unless this is set, the draft model is quantized like the served one.
    pub quantization: Option<Quantization>,
}

/// The settings of a learned drafter, which reads the served model's hidden rows.
#[derive(Clone, Debug)]
pub struct HeadSettings {
    pub method: HeadMethod,
    /// The checkpoint that has the head. Without one, that is the served model's own.
    pub model: Option<String>,
    pub revision: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadMethod {
    Mtp,
    Eagle3,
}

/// How conversations become prompts, and how replies are parsed. What is `None` is detected from the chat template.
#[derive(Clone, Debug, Default)]
pub struct ChatSettings {
    /// This is a Jinja template, or the path of one, that replaces the model's.
    pub template: Option<String>,
    pub template_variables: Map<String, Value>,
    pub content_format: Option<ContentFormat>,
    pub allows_control_tokens: bool,
    /// This replaces the detected format of tool calls, unless both are variants of Mistral's format.
    pub tool_format: Option<ToolFormat>,
    /// This replaces the detected format of thoughts. `Some(None)` turns their parsing off, so they stay in the text.
    pub reasoning_format: Option<Option<ReasoningFormat>>,
}

/// The defaults for the fields that a request leaves out, and the most that it may ask for.
#[derive(Clone, Debug)]
pub struct GenerationSettings {
    pub config: GenerationConfig,
    /// These fields replace those of the generation config.
    pub overrides: Map<String, Value>,
    pub max_logprobs: usize,
    pub returns_tokens_as_ids: bool,
}

/// Says which `generation_config.json` the sampling defaults come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GenerationConfig {
    OfModel,
    Ignored,
    InFolder(PathBuf),
}

impl Default for GenerationSettings {
    fn default() -> Self {
        Self {
            config: GenerationConfig::OfModel,
            overrides: Map::new(),
            max_logprobs: GenerationDefaults::MAX_LOGPROBS,
            returns_tokens_as_ids: false,
        }
    }
}

/// How a model is spread over the ranks of an MPI job.
#[derive(Clone, Debug)]
pub struct RankSettings {
    pub tensor_parallel_size: Option<usize>,
    pub pipeline_parallel_size: usize,
    pub expert_parallel: bool,
    /// So many workers serve a copy of the model each, behind a router.
    pub data_parallel_size: usize,
    /// This is set in such a worker, and in each of its ranks.
    pub worker: Option<WorkerShare>,
    /// This file is kept up to date with how many tokens each expert has had.
    pub record_expert_counts: Option<PathBuf>,
    /// This is a file of recorded counts, by which experts are placed so that the ranks are equally busy.
    pub expert_counts: Option<PathBuf>,
    /// A rank that is silent for this long has died.
    pub timeout: Duration,
}

/// A worker's place among those that share this host's cores, GPUs and memory.
#[derive(Clone, Copy, Debug)]
pub struct WorkerShare {
    pub index: usize,
    pub count: usize,
    /// The worker's ranks may take so many bytes of the host's memory together.
    pub memory: usize,
}

impl Default for RankSettings {
    fn default() -> Self {
        Self {
            tensor_parallel_size: None,
            pipeline_parallel_size: 1,
            expert_parallel: false,
            data_parallel_size: 1,
            worker: None,
            record_expert_counts: None,
            expert_counts: None,
            timeout: Duration::from_secs(10),
        }
    }
}

impl RankSettings {
    /// Returns the layout that is asked for, given that a launcher has started `launched` ranks. Expert parallelism
    /// without a tensor-parallel size takes all of them.
    pub fn layout(&self, launched: usize) -> Layout {
        let pipeline = self.pipeline_parallel_size;
        let default_tensor = if self.expert_parallel { (launched / pipeline).max(1) } else { 1 };
        let tensor = self.tensor_parallel_size.unwrap_or(default_tensor);
        Layout { tensor, pipeline, spreads_experts: self.expert_parallel && tensor > 1 }
    }

    /// Refuses the setting that needs a router.
    pub fn require_one_worker(&self) -> Result<()> {
        ensure!(
            self.data_parallel_size == 1,
            "--data-parallel-size is only for `flowrig serve`; a batch job can use such a server with --url, or be \
             split with --shard"
        );
        Ok(())
    }

    /// Refuses the settings that need a [`crate::Launch`].
    pub fn require_single(&self) -> Result<()> {
        self.require_one_worker()?;
        ensure!(
            self.layout(1).ranks() == 1 && self.record_expert_counts.is_none(),
            "--tensor-parallel-size, --pipeline-parallel-size and --record-expert-counts are only for a model that \
             `flowrig serve`, `run-batch` or `chat` loads"
        );
        Ok(())
    }
}
