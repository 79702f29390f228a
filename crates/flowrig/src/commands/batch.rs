//! `flowrig run-batch`

use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use flowrig_server::ServiceOptions;
use flowrig_server::batch::{self, Batch, Checked, Input, Remote, Summary, Worker};
use serde_json::{Value, json};
use tracing::{info, warn};

use crate::cli::{BatchOptions, ModelOptions};
use crate::load::{load, load_without_weights};

/// A dry run counts the rest.
const MAX_LISTED_LINES: usize = 100;

pub fn run(options: &BatchOptions) -> Result<()> {
    let (input, model) = (Input { path: options.input_file.clone(), shard: options.shard }, &options.model);
    let Some(output) = options.output_file.as_ref().filter(|_| !options.dry_run) else {
        return dry_run(&input, model);
    };
    let runtime = super::network_runtime()?;
    let key = options.api_key.clone().filter(|key| !key.is_empty());
    let remote =
        options.url.as_ref().map(|url| runtime.block_on(Remote::connect(url, key, model.given_name()))).transpose()?;
    let batch = Batch::open(input, output, &settings(model, remote.as_ref())?, options.retry_failed)?;
    if batch.remaining < batch.requests() {
        info!("resuming: {} of {} requests are left", batch.remaining, batch.requests());
    }
    let worker = match remote {
        Some(remote) => Some(Worker::Remote(Box::new(remote))),
        None => (batch.remaining > 0).then(|| load(model, ServiceOptions::default())).transpose()?.map(Worker::Local),
    };
    // The extra requests are tokenized and ready when a place comes free.
    let concurrency = options.max_concurrency.unwrap_or(model.max_num_seqs + model.max_num_seqs.div_ceil(4));
    let summary = batch.run(worker, runtime.handle(), concurrency, model.seed());
    runtime.shutdown_background();
    match summary? {
        Summary { requests, failed: 0 } => info!("done: {requests} results in {output:?}"),
        Summary { requests, failed } => {
            warn!("done: {requests} results in {output:?}, of which {failed} are errors; --retry-failed redoes those");
        }
    }
    Ok(())
}

/// What makes a job another job. Outputs that users keep depend on this text, so a default adds nothing to it.
fn settings(options: &ModelOptions, remote: Option<&Remote>) -> Result<String> {
    fn name(value: Option<impl ValueEnum>) -> Option<String> {
        Some(value?.to_possible_value()?.get_name().to_owned()).filter(|name| name != "auto")
    }
    let (model, text) = (remote.map_or_else(|| options.name(), Remote::model), &options.text);
    let folder = Path::new(model).canonicalize().ok().filter(|path| path.is_dir());
    let mut settings = json!({
        "model": folder.as_deref().and_then(Path::to_str).unwrap_or(model),
        "revision": options.revision.as_ref().filter(|&revision| revision != "main"),
        "quantization": name(options.quantization),
        "dtype": name(Some(options.dtype)),
        "kv_cache_dtype": name(Some(options.kv_cache_dtype)),
        "seed": options.seed(),
        "chat_template": text.given_template()?,
        "chat_template_kwargs": text.default_chat_template_kwargs,
        "generation_config": Some(&text.generation_config).filter(|&source| source != "auto"),
        "generation_overrides": text.override_generation_config,
        "tool_call_parser": name(text.tool_call_parser),
        "reasoning_parser": name(text.reasoning_parser),
    });
    settings.sort_all_objects();
    let given = settings.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    Ok(Value::from_iter(given.map(|(name, value)| (name, value.clone()))).to_string())
}

fn dry_run(input: &Input, options: &ModelOptions) -> Result<()> {
    ensure!(options.given_name().is_some(), "--dry-run needs --model, for its tokenizer");
    let (model, mut stdout, mut listed) = (load_without_weights(options)?, std::io::stdout(), 0);
    let Checked { requests, bad, prompt_tokens, max_output_tokens } = batch::check(input, &model, |number, error| {
        listed += 1;
        if listed <= MAX_LISTED_LINES {
            writeln!(stdout, "line {number}: {}", super::printable(&error.to_string())).ok();
        }
    })?;
    writeln!(
        stdout,
        "{requests} requests, {bad} bad, {prompt_tokens} prompt tokens, at most {max_output_tokens} output tokens"
    )?;
    if bad > 0 {
        bail!("{}: {bad} of {requests} lines would fail", input.path.display());
    }
    Ok(())
}
