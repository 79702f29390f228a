//! Starts the engine on the served model, with whatever proposes draft tokens for it.

use anyhow::{Context, Result};
use flowrig_device::ExpertCounter;
use flowrig_device::backend::show_bytes;
use flowrig_engine::Engine;
use flowrig_quant::CacheFormat;
use flowrig_runner::StepExecutor;
use flowrig_scheduler::Config;
use flowrig_speculation::{DraftModel, Drafter, Speculator};
use flowrig_step::{Capacity, Executor};
use flowrig_text::Tokenizer;
use flowrig_weights::Weights;
use tracing::{info, warn};

use crate::draft::DraftFiles;
use crate::loader::ModelLoader;
use crate::model::ModelToLoad;
use crate::settings::DraftMethod;

pub(crate) const DRAFT_CONTEXT: &str = "the draft model of --speculative-config";

impl ModelLoader<'_> {
    /// Returns the running engine, and the counters of the served model's experts.
    pub fn start_engine(&self, served: ModelToLoad, tokenizer: &Tokenizer) -> Result<(Engine, Vec<ExpertCounter>)> {
        let settings = self.settings;
        let config = Config {
            max_model_len: served.max_len,
            max_running: self.max_sequences(),
            prefix_caching: settings.prefix_caching,
            target_gap: settings.target_tpot,
        };
        let cache_format = served.cache_format(&*self.hardware);
        let counts_experts = settings.ranks.record_expert_counts.is_some();
        let load = |models: &[ModelToLoad]| self.load(models, self.max_sequences(), counts_experts);
        let (mut runners, drafter) = match settings.speculation.as_ref().map(|speculation| &speculation.method) {
            _ if served.weights.program.drafter.is_some() => (load(&[served])?, Some(Drafter::learned())),
            Some(DraftMethod::Model(draft)) => {
                let files = DraftFiles::read(draft, &settings.hub, &served, tokenizer).context(DRAFT_CONTEXT)?;
                let tensors = files.folder.tensors().context(DRAFT_CONTEXT)?;
                let weights = Weights::find(&files.spec, &tensors).context(DRAFT_CONTEXT)?;
                let model = files.model(&served, &weights);
                let config = Config { max_model_len: model.max_len, ..config };
                let mut runners = load(&[model, served])?;
                let draft = DraftModel::new(Box::new(StepExecutor::new(runners.remove(0))), config);
                (runners, Some(Drafter::Model(draft.into())))
            }
            Some(DraftMethod::Ngram(ngram)) => (load(&[served])?, Some(Drafter::Ngram(ngram.clone()))),
            Some(DraftMethod::Unsupported(reason)) => {
                warn!(
                    "--speculative-config has no effect, since {reason}; use the method \"ngram\", or a draft `model`"
                );
                (load(&[served])?, None)
            }
            Some(DraftMethod::Head(_)) | None => (load(&[served])?, None),
        };
        let runner = runners.remove(0);
        let counters = runner.expert_counters();
        let cache_bytes = runner.cache_bytes();
        let executor = StepExecutor::new(runner);
        log_cache(&executor.capacity(), cache_bytes, cache_format, &config);
        let speculator = drafter.zip(settings.speculation.as_ref()).map(|(drafter, speculation)| {
            speculation.unused_keys.iter().for_each(|key| warn!("{key:?} in --speculative-config has no effect"));
            info!("speculation: up to {} tokens ahead, where that saves time", speculation.max_draft_tokens);
            Speculator::new(drafter, speculation.max_draft_tokens)
        });
        Ok((Engine::start(Box::new(executor), config, speculator, self.hardware.thread_setup())?, counters))
    }
}

fn log_cache(capacity: &Capacity, bytes: usize, format: CacheFormat, config: &Config) {
    if capacity.windows.is_empty() {
        return;
    }
    let tokens = capacity.blocks / capacity.windows.len().max(1) * capacity.block_size;
    let windows = if capacity.windows.iter().any(Option::is_some) { ", and more where windows slide" } else { "" };
    let states = if capacity.states > 0 { format!(", and {} states", capacity.states) } else { String::new() };
    info!("KV cache: {tokens} tokens in {} of {format}{windows}{states}", show_bytes(bytes));
    let longest = capacity.max_tokens();
    if longest < config.max_model_len {
        warn!("requests above {longest} tokens will be refused, since they do not fit into the KV cache");
    }
    let running = config.running_limit(capacity);
    if running < config.max_running {
        info!("the states limit the running requests to {running}; a larger KV cache would run more at once");
    }
}
