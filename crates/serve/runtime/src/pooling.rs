//! Reads a model as one that pools if its files or the settings say so, and describes it to the server.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use flowrig_checkpoint::{Folder, files};
use flowrig_server::{Dimensions, Pooler, PoolingTask, ScoreActivation};
use flowrig_spec::{Architecture, ConfigError, Fields, ModelSpec, PoolingMode, as_index};
use flowrig_weights::{PooledOutput, PoolingOptions, pools, read_fields, read_pooling_spec, read_spec, torch_class};
use tracing::info;

use crate::generation::optional_json;
use crate::settings::{Convert, ModelSettings, PoolingType, Runner};
use crate::text::read_tokenizer;

const MODALITIES: &str = "modality_config";
/// With these fields, sentence-transformers changes the model's config, its tokenizer or the tokens of a text.
const CHANGES_TO_INPUT: [&str; 6] =
    ["config_args", "config_kwargs", "processing_kwargs", "processor_kwargs", "query_expansion", "tokenizer_args"];
/// These arguments in those fields leave the vector of a text as it is.
const HARMLESS_ARGUMENTS: [&str; 4] = ["model_max_length", "padding_side", "trust_remote_code", "use_fast"];

/// What a model's files say about its texts and its results, if it pools.
pub(crate) struct PoolingFiles {
    pub pooler: Pooler,
    /// The length that it was trained for. Unless the settings give another, longer texts are refused.
    pub max_len: Option<usize>,
}

/// Reads the model's spec, with a pooler if it has one.
pub(crate) fn read(folder: &mut Folder, settings: &ModelSettings) -> Result<(ModelSpec, Option<PoolingFiles>)> {
    let asked = &settings.pooling;
    let is_pooling = match (asked.runner, asked.convert) {
        (Runner::Pooling, _) | (Runner::Auto, Convert::Embed | Convert::Classify) => true,
        (Runner::Auto, _) => pools(folder, !settings.has_dummy_weights)?,
        // A model that cannot generate is read all the same, so that the flag gets the blame.
        (Runner::Generate, _) => {
            folder.gguf().is_none() && Architecture::of(&folder.config()?) != Architecture::Generative
        }
    };
    if !is_pooling {
        if asked.runner == Runner::Auto && folder.has(files::MODULES) {
            info!("this model generates text, although it has {}; with --runner pooling it embeds", files::MODULES);
        }
        return Ok((read_spec(folder)?, None));
    }
    let mode = asked.pooling_type.map(|kind| match kind {
        PoolingType::Cls => PoolingMode::First,
        PoolingType::Mean => PoolingMode::Mean,
        PoolingType::Last => PoolingMode::Last,
    });
    let options = PoolingOptions { embeds: asked.convert == Convert::Embed, mode };
    let (spec, output) = read_pooling_spec(folder, options, |folder, word| Ok(read_tokenizer(folder)?.id(word)))?;
    refuse_unsupported(settings, &spec)?;
    let files = describe(folder, &spec, output)?;
    Ok((spec, Some(files)))
}

fn refuse_unsupported(settings: &ModelSettings, spec: &ModelSpec) -> Result<()> {
    ensure!(
        settings.speculation.is_none(),
        "--speculative-config is given, but this model pools, and drafts no tokens"
    );
    ensure!(
        settings.ranks.pipeline_parallel_size == 1 || !spec.takes_whole_prompts(),
        "--pipeline-parallel-size is only for decoders that pool their last token; use --tensor-parallel-size"
    );
    Ok(())
}

fn describe(folder: &Folder, spec: &ModelSpec, output: PooledOutput) -> Result<PoolingFiles> {
    let width = spec.pooler.as_ref().expect("the model was read as one that pools").width(spec.hidden_size);
    let task = match output {
        PooledOutput::Embedding { normalises, .. } => {
            PoolingTask::Embed { normalises, dimensions: read_fields(folder, files::CONFIG, dimensions)? }
        }
        PooledOutput::Scores => {
            let activation = read_optional(folder, files::SENTENCE_CONFIG, |own| activation(own, "activation_fn"))?;
            read_fields(folder, files::CONFIG, |config| classifier(config, width, activation))?
        }
    };
    let (prompts, default_prompt) = read_optional(folder, files::SENTENCE_CONFIG, prompts)?;
    let (max_len, lowercases) = read_optional(folder, files::TRANSFORMER_CONFIG, |config| {
        check_transformer(config, output)?;
        Ok((config.size("max_seq_length")?, config.flag("do_lower_case")? == Some(true)))
    })?;
    // Newer files keep the limit with the tokenizer. A huge number there stands for none.
    let tokenizer = optional_json(folder, files::TOKENIZER_CONFIG)?;
    let of_tokenizer = as_index(&tokenizer["model_max_length"]);
    let of_tokenizer = of_tokenizer.filter(|&len| len > 0 && (spec.is_encoder() || folder.has(files::MODULES)));
    let kept = read_optional(folder, files::SENTENCE_CONFIG, |config| config.size("truncate_dim"))?;
    let pooler = Pooler {
        prompts,
        default_prompt,
        pools_prompt: !matches!(output, PooledOutput::Embedding { pools_prompt: false, .. }),
        lowercases,
        truncates_left: tokenizer["truncation_side"] == "left",
        default_dimensions: kept.filter(|&count| count < width && output != PooledOutput::Scores),
        has_token_types: spec.encoder_input.is_some_and(|input| input.types > Some(1)),
        ..Pooler::new(task, width)
    };
    Ok(PoolingFiles { pooler, max_len: max_len.or(of_tokenizer) })
}

/// Refuses the settings of sentence-transformers' first module that would give other results than these.
fn check_transformer(config: &Fields, output: PooledOutput) -> Result<(), ConfigError> {
    for name in CHANGES_TO_INPUT {
        if config.object(name)?.is_some_and(|given| given.names().any(|key| !HARMLESS_ARGUMENTS.contains(&key))) {
            return Err(config.unsupported(name, "no such arguments"));
        }
    }
    // With this, sentence-transformers puts each text into the chat template.
    let takes_messages = config.object(MODALITIES)?.is_some_and(|kinds| kinds.get("message").is_some());
    if takes_messages && output != PooledOutput::Scores {
        return Err(config.unsupported(MODALITIES, "plain texts as its input, and no `message`"));
    }
    Ok(())
}

/// Reads a file that a model need not have.
fn read_optional<T: Default>(
    folder: &Folder,
    name: &str,
    read: impl FnOnce(&Fields) -> Result<T, ConfigError>,
) -> Result<T> {
    Ok(if folder.has(name) { read_fields(folder, name, read)? } else { T::default() })
}

/// Reads the fields by which vLLM knows a Matryoshka model.
fn dimensions(config: &Fields) -> Result<Dimensions, ConfigError> {
    Ok(match config.list("matryoshka_dimensions", "whole numbers", as_index)? {
        Some(counts) if !counts.is_empty() => Dimensions::Listed(counts),
        _ if config.flag("is_matryoshka")? == Some(true) => Dimensions::Any,
        _ => Dimensions::Fixed,
    })
}

/// Returns the prompts, and the name of the default one.
fn prompts(config: &Fields) -> Result<(BTreeMap<String, String>, Option<String>), ConfigError> {
    const DEFAULT: &str = "default_prompt_name";
    let mut prompts = BTreeMap::new();
    if let Some(listed) = config.object("prompts")? {
        for name in listed.names() {
            prompts.insert(name.to_owned(), listed.text(name)?.unwrap_or_default().to_owned());
        }
    }
    match config.text(DEFAULT)? {
        Some(name) if !prompts.contains_key(name) => Err(config.invalid(DEFAULT, "the name of one of the `prompts`")),
        name => Ok((prompts, name.map(String::from))),
    }
}

fn activation(config: &Fields, name: &str) -> Result<Option<ScoreActivation>, ConfigError> {
    let known = |class| match torch_class(class) {
        "Identity" => Ok(ScoreActivation::Identity),
        "Sigmoid" => Ok(ScoreActivation::Sigmoid),
        "Softmax" => Ok(ScoreActivation::Softmax),
        _ => Err(config.unsupported(name, "Identity, Sigmoid or Softmax of torch.nn")),
    };
    config.text(name)?.map(known).transpose()
}

/// Reads the names of `count` labels. Unless an activation is `given`, it reads that too, from where the older versions
/// of sentence-transformers keep it or from the kind of problem.
fn classifier(config: &Fields, count: usize, given: Option<ScoreActivation>) -> Result<PoolingTask, ConfigError> {
    let named = config.object("id2label")?.filter(|labels| labels.names().count() == count);
    let label = |index: usize| {
        let name = named.as_ref().map_or(Ok(None), |labels| labels.text(&index.to_string()))?;
        Ok(name.map_or_else(|| format!("LABEL_{index}"), String::from))
    };
    let older = config.object("sentence_transformers")?.map_or(Ok(None), |own| activation(&own, "activation_fn"))?;
    let oldest = activation(config, "sbert_ce_default_activation_function")?;
    let usual = match config.text("problem_type")? {
        _ if count == 1 => ScoreActivation::Sigmoid,
        Some("multi_label_classification") => ScoreActivation::Sigmoid,
        Some("regression") => ScoreActivation::Identity,
        _ => ScoreActivation::Softmax,
    };
    let labels = (0..count).map(label).collect::<Result<_, ConfigError>>()?;
    Ok(PoolingTask::Classify { labels, activation: given.or(older).or(oldest).unwrap_or(usual) })
}
