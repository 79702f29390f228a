//! `flowrig run-batch` runs a file of requests on a local model or on a server, and resumes after an interruption.

use std::io::Write;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use flowrig_checkpoint::{Folder, files};
use flowrig_runtime::settings::DEFAULT_MAX_NUM_SEQS;
use flowrig_runtime::settings::GenerationConfig;
use flowrig_runtime::{Launch, ModelFiles, ModelSettings, choose_hardware, start_service};
use flowrig_server::ServiceOptions;
use flowrig_server::batch::{self, Batch, Checked, Input, Remote, Summary, Worker};
use flowrig_server::upstream::Upstream;
use serde_json::{Map, Value, json};
use tracing::{info, warn};

use crate::cli::{BatchOptions, ModelOptions};

/// A dry run prints the problems of so many lines, and only counts the rest.
const MAX_LISTED_LINES: usize = 100;

/// What will answer the requests. A local model's weights are loaded only if any request is left to run.
enum Answerer {
    Local(Box<ModelFiles>),
    Server(Box<Remote>),
}

/// Runs the command. `launch` is this process's part in an MPI job, if any, and is `None` if no model is loaded.
pub fn run(options: &BatchOptions, launch: Option<&Launch>) -> Result<()> {
    let input = Input { path: options.input_file.clone(), shard: options.shard };
    let model = options.model.settings();
    let Some(output) = options.output_file.as_ref().filter(|_| !options.dry_run) else {
        ensure!(options.model.name().is_some(), "--dry-run needs --model, for its tokenizer");
        return dry_run(&input, &model);
    };
    input.check()?;
    let runtime = super::network_runtime()?;
    let answerer = match &options.url {
        Some(url) => {
            let connecting = Upstream::connect(url, options.api_key.as_deref(), options.model.name());
            let server = runtime.block_on(connecting).map_err(anyhow::Error::msg)?;
            Answerer::Server(Box::new(Remote::new(server, options.request_timeout)))
        }
        None => Answerer::Local(Box::new(ModelFiles::read(&model)?)),
    };
    let batch = Batch::open(input, output, &pinned_settings(&options.model, &answerer)?, options.retry_failed)?;
    if batch.remaining < batch.requests() {
        info!(
            "resuming: {} of {} requests are left, and {} have failed",
            batch.remaining,
            batch.requests(),
            batch.failed()
        );
    }
    let mut running = model.max_num_seqs.unwrap_or(DEFAULT_MAX_NUM_SEQS);
    let worker = match answerer {
        Answerer::Server(remote) => Some(Worker::Remote(remote)),
        Answerer::Local(_) if batch.remaining == 0 => None,
        Answerer::Local(files) => {
            options.model.check()?;
            let loader = choose_hardware(&model, launch)?.settle(&files)?;
            let service;
            (service, running) = start_service(loader, *files, launch, ServiceOptions::default(), |loader, _| {
                Ok(loader.max_sequences())
            })?;
            Some(Worker::Local(service))
        }
    };
    // The extra requests are tokenized and ready when a place comes free.
    let concurrency = options.max_concurrency.unwrap_or(running + running.div_ceil(4));
    let summary = batch.run(worker, runtime.handle(), concurrency, model.seed);
    runtime.shutdown_background();
    match summary? {
        Summary { requests, failed: 0 } => info!("done: {requests} results in {output:?}"),
        Summary { requests, failed } => {
            warn!("done: {requests} results in {output:?}, of which {failed} are errors; --retry-failed redoes those");
        }
    }
    Ok(())
}

/// Returns the settings that an output file is pinned to, so that a job resumes only with the same ones. Files that
/// users keep depend on their JSON, so it spells values as their flags do, and a default must add nothing to it.
fn pinned_settings(options: &ModelOptions, answerer: &Answerer) -> Result<Map<String, Value>> {
    fn name(value: Option<impl ValueEnum>) -> Option<String> {
        Some(value?.to_possible_value()?.get_name().to_owned()).filter(|name| name != "auto")
    }
    let ModelOptions { text, generation, .. } = options;
    let generation_config = match generation.settings().config {
        GenerationConfig::OfModel => None,
        GenerationConfig::Ignored => Some(json!({})),
        GenerationConfig::InFolder(folder) => Some(Folder::local(folder).json(files::GENERATION_CONFIG)?),
    };
    let mut settings = json!({
        "quantization": name(options.quantization),
        "dtype": name(Some(options.dtype)),
        "kv_cache_dtype": name(Some(options.kv_cache_dtype)),
        "chat_template": text.settings().given_template()?,
        "chat_template_content_format": name(Some(text.chat_template_content_format)),
        "allow_control_tokens": text.allow_control_tokens.then_some(true),
        "default_chat_template_kwargs": text.default_chat_template_kwargs,
        "mm_processor_kwargs": Some(options.settings().media.processor_options).filter(|options| !options.is_empty()),
        "generation_config": generation_config,
        "override_generation_config": generation.override_generation_config,
        "return_tokens_as_token_ids": generation.return_tokens_as_token_ids.then_some(true),
        "tool_call_parser": name(text.tool_call_parser),
        "reasoning_parser": name(text.reasoning_parser),
    });
    for (name, value) in options.pooling.pinned() {
        settings[name] = value;
    }
    match answerer {
        Answerer::Server(remote) => {
            options.ranks.settings().require_single()?;
            options.check()?;
            // These are pinned through the fingerprint of the model's files.
            let ModelSettings { config_overrides, has_dummy_weights, tokenizer, tokenizer_revision, .. } =
                options.settings();
            let of_files = [
                ("hf_overrides", !config_overrides.is_empty()),
                ("load_format", has_dummy_weights),
                ("tokenizer", tokenizer.is_some()),
                ("tokenizer_revision", tokenizer_revision.is_some()),
            ];
            let pinned = settings.as_object().into_iter().flatten().map(|(name, value)| (&name[..], !value.is_null()));
            if let Some((name, _)) = pinned.chain(of_files).find(|&(_, is_given)| is_given) {
                bail!("--{} has no effect with --url; give it to the server instead", name.replace('_', "-"));
            }
            settings["model"] = remote.model().into();
        }
        Answerer::Local(files) => {
            settings["files"] = files.folder.fingerprint()?.into();
            settings["tokenizer"] = files.folder.other_tokenizer_hash()?.into();
            settings["short_rope"] = files.has_short_rope().then_some(true).into();
        }
    }
    settings["seed"] = options.seed().into();
    settings.sort_all_objects();
    let given = settings.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    Ok(given.map(|(name, value)| (name.clone(), value.clone())).collect())
}

fn dry_run(input: &Input, settings: &ModelSettings) -> Result<()> {
    let model = ModelFiles::read(settings)?.model;
    let mut stdout = std::io::stdout();
    let mut listed = 0;
    let Checked { requests, bad, repeated, prompt_tokens, max_output_tokens } =
        batch::check(input, &model, |number, problem| {
            listed += 1;
            if listed <= MAX_LISTED_LINES {
                writeln!(stdout, "line {number}: {}", super::printable(problem)).ok();
            }
        })?;
    writeln!(
        stdout,
        "{requests} requests, {bad} bad, {prompt_tokens} prompt tokens, at most {max_output_tokens} output tokens"
    )?;
    if repeated > 0 {
        warn!("{repeated} lines repeat a `custom_id`, so only the order tells their results apart");
    }
    if bad > 0 {
        bail!("{}: {bad} of {requests} lines would fail", input.path.display());
    }
    Ok(())
}
