//! From a model's name to a running engine.

mod alone;
mod auto;
mod card;
mod cores;
mod counts;
mod draft;
mod engine;
mod generation;
mod gguf;
mod hardware;
mod launch;
mod terms;
mod text;
mod trial;

use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail, ensure};
pub use auto::is_automatic;
use counts::Record;
pub use engine::start as start_engine;
use flowrig_checkpoint::{Folder, files};
use flowrig_model::{Weights, read_spec};
use flowrig_scheduler::Limits;
use flowrig_server::{ServedModel, Service, ServiceOptions};
use flowrig_spec::ModelSpec;
pub use hardware::{Hardware, Part};
pub use launch::Launch;
use tracing::{info, warn};

use crate::cli::{CachePrecision, ModelOptions};

pub fn load(options: &ModelOptions, launch: Option<&Launch>, service: ServiceOptions) -> Result<Arc<Service>> {
    let (hardware, files) = open(options, launch)?;
    files.start(&hardware, options, launch, service)
}

/// Bad flags and a missing driver are refused before anything is downloaded.
pub fn open(options: &ModelOptions, launch: Option<&Launch>) -> Result<(Hardware, SmallFiles)> {
    let (hardware, files) = (choose_hardware(options, launch)?, SmallFiles::read(options)?);
    Ok((files.settle(hardware, options)?, files))
}

pub fn choose_hardware(options: &ModelOptions, launch: Option<&Launch>) -> Result<Hardware> {
    if launch.is_some() { options.ignored.check() } else { check_without_launch(options) }?;
    if let CachePrecision::Fp8 = options.kv_cache_dtype {
        info!("--kv-cache-dtype fp8 selects the eight-bit cache, which is int8");
    }
    Hardware::choose(options, launch.and_then(|launch| launch.group.as_ref()))
}

pub fn check_without_launch(ModelOptions { ranks, ignored, .. }: &ModelOptions) -> Result<()> {
    ensure!(
        ranks.count(1) == 1 && ranks.record_expert_counts.is_none(),
        "--tensor-parallel-size, --pipeline-parallel-size and --record-expert-counts are only for a model that \
         `flowrig serve`, `run-batch` or `chat` loads"
    );
    ignored.check()
}

/// All of a model but its weights.
pub struct SmallFiles {
    pub folder: Folder,
    pub spec: ModelSpec,
    /// Enough to check requests, as if the cache were large enough for any.
    pub model: ServedModel,
    /// The hash of the checkpoint, once something has needed it.
    digest: OnceLock<String>,
}

impl SmallFiles {
    pub fn read(options: &ModelOptions) -> Result<Self> {
        let mut folder = Folder::locate(options.name(), options.revision.as_deref())?;
        let spec = read_spec(&folder)?;
        gguf::derive_text_files(&mut folder)?;
        let max_model_len = options.max_model_len.unwrap_or(spec.max_positions);
        if max_model_len > spec.max_positions {
            bail!(
                "--max-model-len is {max_model_len}, but `max_position_embeddings` and RoPE allow {}; use at most that",
                spec.max_positions
            );
        }
        let limits = Limits { max_model_len, cache_tokens: max_model_len, vocab_size: spec.vocab_size };
        let model = text::read(&folder, options, limits)?;
        Ok(Self { folder, spec: spec.up_to(max_model_len), model, digest: OnceLock::new() })
    }

    /// The one way in which `--max-model-len` changes results.
    pub fn has_short_rope(&self) -> bool {
        self.spec.short_len().is_some_and(|len| self.model.limits.max_model_len <= len)
    }

    pub fn start(
        self,
        hardware: &Hardware,
        options: &ModelOptions,
        launch: Option<&Launch>,
        service: ServiceOptions,
    ) -> Result<Arc<Service>> {
        if let Some(len) = self.spec.short_len().filter(|_| !self.has_short_rope()) {
            info!("LongRoPE: all requests get the long factors; --max-model-len {len} takes those for short ones");
        }
        let tensors = self.folder.tensors()?;
        let weights = Weights::find(&self.spec, &tensors)?;
        if let [first, ..] = weights.unused() {
            warn!("{} has no use for {} tensors, such as {first:?}", files::CONFIG, weights.unused().len());
        }
        let record =
            options.ranks.record_expert_counts.as_ref().map(|path| Record::open(path, &self.spec)).transpose()?;
        let formats = self.formats(hardware, options, &weights);
        let shard = launch.map(|launch| launch.spread(&self, options)).transpose()?.flatten();
        let weights = shard.iter().fold(weights, Weights::cut);
        let (engine, tallies) =
            start_engine(hardware, options, Part::served(options, &weights, &self.model), &self.model.tokenizer)?;
        if let Some((launch, record)) = launch.zip(record) {
            launch.record(record, tallies);
        }
        // By now the weights are in the page cache, so hashing them costs little.
        let fingerprint = self.system_fingerprint(&tensors, &formats)?;
        let model = ServedModel { limits: engine.limits(), fingerprint, ..self.model };
        Ok(Service::new(model, engine, ServiceOptions { seed: options.seed(), ..service }))
    }
}
