//! Reads a model's tokenizer and chat template.

use std::path::Path;

use anyhow::{Result, anyhow, bail};
use flowrig_checkpoint::{Error, Folder, files, read_text};
use flowrig_scheduler::Limits;
use flowrig_server::ServedModel;
use flowrig_text::{Dialect, Tokenizer, special_tokens, template_in_config};
use serde_json::{Map, Value, json};

use crate::cli::{ModelOptions, TextOptions};

pub fn read_tokenizer(folder: &Folder) -> Result<Tokenizer, Error> {
    Tokenizer::from_json(&folder.text(files::TOKENIZER)?)
        .map_err(|error| Error::damaged(&folder.path(files::TOKENIZER), format!("it is not a tokenizer ({error})")))
}

pub fn read(folder: &Folder, options: &ModelOptions, limits: Limits) -> Result<ServedModel> {
    let tokenizer = read_tokenizer(folder)?;
    let tokenizer_config = optional_json(folder, files::TOKENIZER_CONFIG)?;
    let mut tokens = special_tokens(&optional_json(folder, files::SPECIAL_TOKENS)?);
    tokens.extend(special_tokens(&tokenizer_config));

    let mut defaults = super::generation::read(folder, &optional_json(folder, files::CONFIG)?, &options.generation)?;
    // Fine-tuned models often change the end token only here.
    defaults.end_tokens.extend(tokens.get("eos_token").and_then(|token| tokenizer.id(token.as_str()?)));
    let (template_source, dialect) = read_dialect(folder, &tokenizer_config, &tokens, &tokenizer, &options.text)?;
    if let Ok(dialect) = &dialect {
        dialect.fit_end_tokens(&tokenizer, &mut defaults.end_tokens);
    }
    let names = &options.served_model_name;
    Ok(ServedModel {
        names: if names.is_empty() { vec![options.name().into()] } else { names.clone() },
        root: options.name().into(),
        chat_bos: super::gguf::chat_bos(folder, &tokenizer, &tokens),
        special_tokens: tokens,
        template_variables: options.text.default_chat_template_kwargs.clone().unwrap_or_default(),
        grammars: Default::default(),
        fingerprint: String::new(),
        tokenizer: tokenizer.into(),
        template_source,
        dialect,
        defaults,
        limits,
    })
}

pub(super) fn optional_json(folder: &Folder, name: &str) -> Result<Value, Error> {
    if folder.has(name) { folder.json(name) } else { Ok(json!({})) }
}

/// A model's own template that is missing or cannot be compiled takes away only chat.
fn read_dialect(
    folder: &Folder,
    config: &Value,
    tokens: &Map<String, Value>,
    tokenizer: &Tokenizer,
    options: &TextOptions,
) -> Result<(Option<String>, Result<Dialect, String>)> {
    let (origin, source, tool_source) = match options.given_template()? {
        Some(source) if source.trim().is_empty() => bail!("--chat-template is empty; give a Jinja template"),
        Some(source) => ("--chat-template", Some(source), None),
        None if folder.has(files::CHAT_TEMPLATE) => {
            (files::CHAT_TEMPLATE, Some(folder.text(files::CHAT_TEMPLATE)?), None)
        }
        None => {
            let source = template_in_config(config, "default").map(String::from);
            (files::TOKENIZER_CONFIG, source, template_in_config(config, "tool_use"))
        }
    };
    let Some(source) = source.filter(|source| !source.trim().is_empty()) else {
        let files = format!("{} or {}", files::CHAT_TEMPLATE, files::TOKENIZER_CONFIG);
        return Ok((None, Err(format!("it has no chat template in {files}, and --chat-template gives none"))));
    };
    let mut dialect = Dialect::new(&source, tool_source, tokens, tokenizer)
        .map_err(|error| format!("the chat template in {origin} has a {error}"));
    match &mut dialect {
        Err(reason) if options.chat_template.is_some() => return Err(anyhow!("{reason}; correct it")),
        Err(_) => {}
        Ok(dialect) => options.apply_to(dialect)?,
    }
    Ok((Some(source), dialect))
}

impl TextOptions {
    pub fn given_template(&self) -> Result<Option<String>> {
        Ok(match &self.chat_template {
            Some(path) if Path::new(path).exists() => Some(read_text(Path::new(path))?),
            Some(path) if !path.contains('{') => {
                bail!("--chat-template is {path:?}, which is neither a file nor a template")
            }
            source => source.clone(),
        })
    }
}
