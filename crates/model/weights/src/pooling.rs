//! Decides whether a model pools, and reads its pooler from its config and from the modules of sentence-transformers.

use flowrig_checkpoint::{Error, Folder, Module, files};
use flowrig_spec::{
    Activation, Architecture, ConfigError, Fields, Gate, HeadLayer, ModelSpec, PoolerSpec, PoolingMode,
};
use serde_json::Value;

use crate::describe::{SpecError, read_fields};

const VERDICT_WORDS: &str = "classifier_from_token";
const SUPPORTED_MODULES: &str = "a Transformer, then a Pooling, any Dense layers and perhaps a Normalize";
/// Each pooling has its name, and the flag by which older files choose it. Those without a mode are not supported.
const POOLINGS: [(&str, &str, Option<PoolingMode>); 6] = [
    ("cls", "pooling_mode_cls_token", Some(PoolingMode::First)),
    ("mean", "pooling_mode_mean_tokens", Some(PoolingMode::Mean)),
    ("max", "pooling_mode_max_tokens", Some(PoolingMode::Max)),
    ("lasttoken", "pooling_mode_lasttoken", Some(PoolingMode::Last)),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", None),
    ("weightedmean", "pooling_mode_weightedmean_tokens", None),
];

/// What the settings ask of a model that pools.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolingOptions {
    /// With this, a classifier or a reranker loses its head.
    pub embeds: bool,
    /// This replaces the model's own pooling.
    pub mode: Option<PoolingMode>,
}

/// What has to be done around a model's pooler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PooledOutput {
    Embedding { normalises: bool, pools_prompt: bool },
    Scores,
}

/// Says whether the model's files are those of one that pools.
///
/// Embedders such as Qwen3's name an architecture that generates, and some chat models have sentence-transformers'
/// files by accident. Only the former were saved without the class that has the output layer, which their tensors'
/// names show. Unless it `reads_weights`, this takes all of them for chat models.
pub fn pools(folder: &Folder, reads_weights: bool) -> Result<bool, Error> {
    if folder.gguf().is_some() {
        return Ok(false);
    }
    let modules = folder.modules().unwrap_or_default();
    let has = |kind| modules.iter().any(|module| module.kind == kind);
    let config = folder.config()?;
    if Architecture::of(&config) != Architecture::Generative || has("LogitScore") || has_verdict_words(&config) {
        return Ok(true);
    }
    // A model that is not supported is refused before its weights are downloaded.
    let spec = (reads_weights && has("Pooling")).then(|| ModelSpec::from_config(&config).ok()).flatten();
    let Some(spec) = spec else { return Ok(false) };
    let is_in_root = |name: &str| spec.names.roots.iter().any(|root| name.starts_with(root.decoder));
    Ok(!folder.tensors()?.names().any(is_in_root))
}

/// Reads a model as one that pools, and adds the weights of its modules to `folder`. `token_id` looks up a word.
pub fn read_pooling_spec(
    folder: &mut Folder,
    options: PoolingOptions,
    token_id: impl Fn(&Folder, &str) -> Result<Option<u32>, Error>,
) -> Result<(ModelSpec, PooledOutput), SpecError> {
    if folder.gguf().is_some() {
        let problem = "embeddings and scores are not supported from a GGUF file";
        return Err(Error::new(folder.path(files::CONFIG).display(), problem, "use the model in safetensors").into());
    }
    let config = folder.config()?;
    let in_config = |error| SpecError::Config { path: folder.path(files::CONFIG), error };
    let modules = folder.modules()?;
    let kinds = Vec::from_iter(modules.iter().map(|module| module.kind.as_str()));
    let has_words = has_verdict_words(&config) && !options.embeds;
    let classifies = Architecture::of(&config) == Architecture::Classifier && !options.embeds && !has_words;
    let mut spec = ModelSpec::from_pooling_config(&config, classifies).map_err(in_config)?;
    let mut pooler = spec.pooler.take().expect("the model was read as one that pools");
    let output = match kinds[..] {
        _ if has_words => {
            let words = Fields::root(&config).and_then(|config| verdict_words(&config)).map_err(in_config)?;
            let ids = [token_id(folder, words[0])?, token_id(folder, words[1])?];
            let verdict = Fields::root(&config).and_then(|config| verdict(&config, [VERDICT_WORDS; 2], ids, &spec));
            pooler.layers.push(verdict.map_err(in_config)?);
            PooledOutput::Scores
        }
        ["Transformer", "LogitScore"] if !options.embeds => {
            pooler.layers.push(read_fields(folder, &modules[1].file(files::CONFIG), |own| logit_score(own, &spec))?);
            PooledOutput::Scores
        }
        [] | ["Transformer"] if classifies => PooledOutput::Scores,
        [] | ["Transformer"] | ["Transformer", "LogitScore"] => {
            PooledOutput::Embedding { normalises: true, pools_prompt: true }
        }
        // sentence-transformers leaves out the head of a classifier that it has made an embedder of.
        _ => {
            pooler.layers.clear();
            embedder(folder, &modules, spec.hidden_size, &mut pooler)?
        }
    };
    pooler.pooling = options.mode.unwrap_or(pooler.pooling);
    folder.hash_as_pooling(&format!("{} {}", pooler.pooling, pooler.layers.len()))?;
    Ok((ModelSpec { pooler: Some(pooler), ..spec }, output))
}

/// Says whether the config has the fields with which vLLM makes a reranker of a model that generates.
fn has_verdict_words(config: &Value) -> bool {
    let has_method = config["is_original_qwen3_reranker"] == true || config["method"].is_string();
    has_method && !config[VERDICT_WORDS].is_null()
}

fn verdict_words<'a>(config: &Fields<'a>) -> Result<[&'a str; 2], ConfigError> {
    if config.text("method")?.is_some_and(|method| method != "from_2_way_softmax") {
        return Err(config.unsupported("method", "the method from_2_way_softmax"));
    }
    let words = config.list(VERDICT_WORDS, "words", Value::as_str)?.unwrap_or_default();
    words.try_into().map_err(|_| config.invalid(VERDICT_WORDS, r#"two words, such as ["no", "yes"]"#))
}

/// Checks the `ids` of the tokens for "no" and "yes", which come from these `fields`.
fn verdict(
    config: &Fields,
    fields: [&str; 2],
    ids: [Option<u32>; 2],
    spec: &ModelSpec,
) -> Result<HeadLayer, ConfigError> {
    if spec.is_encoder() {
        return Err(config.unsupported(fields[0], "a decoder, which has logits for its tokens"));
    }
    let checked = |index: usize| {
        let id = ids[index].filter(|&id| (id as usize) < spec.vocab_size);
        id.ok_or_else(|| config.invalid(fields[index], "in the model's vocabulary"))
    };
    Ok(HeadLayer::Verdict([checked(0)?, checked(1)?]))
}

fn logit_score(config: &Fields, spec: &ModelSpec) -> Result<HeadLayer, ConfigError> {
    const FIELDS: [&str; 2] = ["false_token_id", "true_token_id"];
    if config.get(FIELDS[0]).is_none() {
        return Err(config.unsupported(FIELDS[0], "a token for each of its two answers"));
    }
    verdict(config, FIELDS, FIELDS.map(|name| config.get(name)?.as_u64()?.try_into().ok()), spec)
}

fn embedder(
    folder: &mut Folder,
    modules: &[Module],
    hidden_size: usize,
    pooler: &mut PoolerSpec,
) -> Result<PooledOutput, SpecError> {
    let normalises = modules.last().is_some_and(|last| last.kind == "Normalize");
    let computing = modules[..modules.len() - usize::from(normalises)].iter();
    let computing = Vec::from_iter(computing.filter(|module| module.kind != "Dropout"));
    let kinds = Vec::from_iter(computing.iter().map(|module| module.kind.as_str()));
    let is_supported = kinds.starts_with(&["Transformer", "Pooling"]) && kinds[2..].iter().all(|kind| *kind == "Dense");
    if !is_supported || !computing[0].folder.is_empty() {
        let listed = Vec::from_iter(modules.iter().map(|module| format!("{:.80}", module.kind))).join(", ");
        let problem = format!("its modules are {listed}, which is not supported");
        let remedy = format!("use a model with {SUPPORTED_MODULES}, and with the Transformer in the top folder");
        return Err(Error::new(folder.path(files::MODULES).display(), problem, remedy).into());
    }
    let pools_prompt = read_fields(folder, &computing[1].file(files::CONFIG), |config| {
        pooler.pooling = pooling_mode(config)?;
        Ok(config.flag("include_prompt")?.unwrap_or(true))
    })?;
    for module in &computing[2..] {
        let inputs = pooler.width(hidden_size);
        pooler.layers.push(read_fields(folder, &module.file(files::CONFIG), |config| dense(config, module, inputs))?);
        folder.add_weights_of(module);
    }
    Ok(PooledOutput::Embedding { normalises, pools_prompt })
}

fn pooling_mode(config: &Fields) -> Result<PoolingMode, ConfigError> {
    const MODE: &str = "pooling_mode";
    let refusal = |field| config.unsupported(field, "just one pooling, which is cls, mean, max or lasttoken");
    if let Some(value) = config.get(MODE) {
        let name = value.as_array().filter(|names| names.len() == 1).map_or(value, |names| &names[0]);
        return POOLINGS.iter().find(|(own, ..)| name == own).and_then(|&(.., mode)| mode).ok_or_else(|| refusal(MODE));
    }
    let mut chosen = None;
    for (_, flag, mode) in POOLINGS {
        if config.flag(flag)? == Some(true) {
            chosen = Some(mode.filter(|_| chosen.is_none()).ok_or_else(|| refusal(flag))?);
        }
    }
    Ok(chosen.unwrap_or(PoolingMode::Mean))
}

fn dense(config: &Fields, module: &Module, inputs: usize) -> Result<HeadLayer, ConfigError> {
    const FUNCTION: &str = "activation_function";
    if config.required_size("in_features")? != inputs {
        return Err(config.invalid("in_features", format!("{inputs}, which is what the module before it gives")));
    }
    if config.flag("use_residual")? == Some(true) {
        return Err(config.unsupported("use_residual", "Dense layers that have no residual"));
    }
    for name in ["module_input_name", "module_output_name"] {
        if config.text(name)?.is_some_and(|feature| feature != "sentence_embedding") {
            return Err(config.unsupported(name, "Dense layers that work on the sentence_embedding"));
        }
    }
    let activation = match config.text(FUNCTION)?.map(torch_class) {
        None | Some("Tanh") => Activation::Capped(1.0),
        Some("Identity") => Activation::None,
        Some("GELU") => Activation::Ungated(Gate::Gelu),
        Some("SiLU") => Activation::Ungated(Gate::Silu),
        Some(_) => return Err(config.unsupported(FUNCTION, "Identity, Tanh, GELU or SiLU of torch.nn")),
    };
    let outputs = config.required_size("out_features")?;
    let has_bias = config.flag("bias")?.unwrap_or(true);
    Ok(HeadLayer::Dense { module: module.file("linear"), outputs, has_bias, activation })
}

/// Returns the name of a class of `torch.nn` without its package, or the whole `path` of any other.
pub fn torch_class(path: &str) -> &str {
    path.strip_prefix("torch.nn.").and_then(|rest| rest.rsplit('.').next()).unwrap_or(path)
}
