//! Starts the engine on the served model, with whatever guesses for it.

use anyhow::{Context, Result};
use flowrig_engine::Engine;
use flowrig_model::{Tally, Weights};
use flowrig_quant::CacheFormat;
use flowrig_scheduler::Config;
use flowrig_speculation::{Draft, Guesser, Speculator};
use flowrig_text::Tokenizer;
use tracing::{info, warn};

use super::draft::DraftFiles;
use super::hardware::Loaded;
use super::{Hardware, Part};
use crate::cli::{Method, ModelOptions};
use crate::sizes::show_bytes;

const DRAFT_PROBLEM: &str = "the draft model of --speculative-config";

/// With the counts of the served model's experts.
pub fn start(
    hardware: &Hardware,
    options: &ModelOptions,
    served: Part,
    tokenizer: &Tokenizer,
) -> Result<(Engine, Vec<Tally>)> {
    let config = Config {
        max_model_len: served.max_len,
        max_running: options.max_num_seqs,
        prefix_caching: !options.no_enable_prefix_caching,
        target_gap: options.target_tpot_ms,
    };
    let (speculation, cache_format) = (options.speculative_config.as_ref(), hardware.formats(options, &served).1);
    let load = |parts: &[Part]| hardware.load(options, parts, options.max_num_seqs);
    let (model, guesser) = match speculation.map(|speculation| &speculation.method) {
        Some(Method::Draft(draft)) => {
            let files = DraftFiles::read(draft, &served, tokenizer).context(DRAFT_PROBLEM)?;
            let tensors = files.folder.tensors().context(DRAFT_PROBLEM)?;
            let weights = Weights::find(&files.spec, &tensors).context(DRAFT_PROBLEM)?;
            let part = files.part(&served, &weights);
            let config = Config { max_model_len: part.max_len, ..config };
            let mut models = load(&[part, served])?;
            let draft = Draft::new(models.remove(0), config);
            (models.remove(0), Some(Guesser::Draft(draft.into())))
        }
        Some(Method::Ngram(ngram)) => (load(&[served])?.remove(0), Some(Guesser::Ngram(ngram.clone()))),
        Some(Method::Unsupported(reason)) => {
            warn!("--speculative-config has no effect, since {reason}; use the method \"ngram\", or a draft `model`");
            (load(&[served])?.remove(0), None)
        }
        None => (load(&[served])?.remove(0), None),
    };
    describe_cache(&*model, cache_format, config.max_model_len);
    let speculator = guesser.zip(speculation).map(|(guesser, speculation)| {
        speculation.unused_keys.iter().for_each(|key| warn!("{key:?} in --speculative-config has no effect"));
        info!("speculation: up to {} tokens ahead, where that saves time", speculation.max_guesses);
        Speculator::new(guesser, speculation.max_guesses)
    });
    let tallies = model.tallies().to_vec();
    Ok((Engine::start(model, config, speculator)?, tallies))
}

fn describe_cache(model: &dyn Loaded, format: CacheFormat, max_model_len: usize) {
    let capacity = model.capacity();
    let (tokens, longest) = (capacity.blocks / capacity.windows.len() * capacity.block_size, capacity.max_tokens());
    let beyond = if capacity.windows.iter().any(Option::is_some) { ", and more where windows slide" } else { "" };
    info!("KV cache: {tokens} tokens in {} of {format}{beyond}", show_bytes(model.cache_bytes()));
    if longest < max_model_len {
        warn!("requests above {longest} tokens will be refused, since they do not fit into the KV cache");
    }
}
