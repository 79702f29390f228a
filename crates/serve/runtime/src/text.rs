//! Reads a model's tokenizer and chat template, and applies the chat settings to them.

use std::path::Path;

use anyhow::{Result, bail};
use flowrig_checkpoint::{Error, Folder, files, read_text};
use flowrig_scheduler::Limits;
use flowrig_server::{Pooler, ServedModel};
use flowrig_text::{
    Dialect, Tokenizer, ToolFormat, built_in_template, converted, encoders, special_tokens, template_in_config,
};
use serde_json::{Map, Value};

use crate::generation::{self, optional_json};
use crate::gguf;
use crate::settings::{ChatSettings, ModelSettings};

pub(crate) fn read_tokenizer(folder: &Folder) -> Result<Tokenizer, Error> {
    let name = folder.tokenizer_files()[0];
    let model = if folder.gguf().is_some() { Value::Null } else { folder.json(files::CONFIG)? };
    let model_type = model["model_type"].as_str().unwrap_or_default();
    let config = || optional_json(folder, files::TOKENIZER_CONFIG);
    let json = match name {
        files::TIKTOKEN => converted::from_tiktoken(&folder.text(name)?, &config()?),
        files::TEKKEN => converted::from_tekken(&folder.text(name)?),
        files::WORD_LIST => encoders::from_word_list(&folder.text(name)?, &config()?),
        files::VOCABULARY => {
            let Value::Object(vocabulary) = folder.json(name)? else { unreachable!("a folder reads only objects") };
            converted::from_merges(vocabulary, &folder.text(files::MERGES)?, &config()?, model_type)
        }
        _ => Ok(encoders::as_configured(converted::corrected(folder.text(name)?, model_type), &config()?)),
    };
    let path = folder.path(name);
    let json = json.map_err(|reason| Error::new(path.display(), reason, "correct that, or add a tokenizer.json"))?;
    Tokenizer::from_json(&json).map_err(|error| Error::damaged(&path, format!("it is not a tokenizer ({error})")))
}

pub(crate) fn read(
    folder: &Folder,
    settings: &ModelSettings,
    pooler: Option<Pooler>,
    limits: Limits,
) -> Result<ServedModel> {
    let tokenizer = read_tokenizer(folder)?;
    let tokenizer_config = optional_json(folder, files::TOKENIZER_CONFIG)?;
    let mut tokens = special_tokens(&optional_json(folder, files::SPECIAL_TOKENS)?);
    tokens.extend(special_tokens(&tokenizer_config));
    // Mistral's repositories may have no config for their tokenizer.
    if folder.tokenizer_files() == [files::TEKKEN] {
        tokens.entry("bos_token").or_insert("<s>".into());
        tokens.entry("eos_token").or_insert("</s>".into());
    }

    let (mut defaults, chat_sampling) = generation::read(folder, &settings.generation)?;
    // Fine-tuned models often change the end token only in the tokenizer's config.
    defaults.end_tokens.extend(tokens.get("eos_token").and_then(|token| tokenizer.id(token.as_str()?)));
    let pictures = crate::pictures::read(folder, &settings.media, &tokenizer)?;
    let processor = pictures.as_ref().ok().and_then(|pictures| pictures.processor(None).ok());
    let marker = processor.as_ref().map(|processor| processor.marker());
    let (template_source, mut dialect) =
        read_dialect(folder, &tokenizer_config, &tokens, &tokenizer, marker, &settings.chat)?;
    if let Ok(dialect) = &mut dialect {
        dialect.fit_end_tokens(&tokenizer, &mut defaults.end_tokens);
        if let Some(processor) = &processor {
            dialect.accept_pictures(processor.marker(), processor.placeholder());
        }
    }
    let names = &settings.served_names;
    Ok(ServedModel {
        names: if names.is_empty() { vec![settings.model.clone()] } else { names.clone() },
        root: settings.model.clone(),
        chat_bos: gguf::chat_bos(folder, &tokenizer, &tokens),
        special_tokens: tokens,
        template_variables: settings.chat.template_variables.clone(),
        grammars: Default::default(),
        fingerprint: String::new(),
        pictures,
        tokenizer: tokenizer.into(),
        template_source,
        dialect,
        defaults,
        chat_sampling,
        pooler: settings.pooling.apply_to(pooler)?,
        limits,
    })
}

/// Returns the chat template's text, and the model's [`Dialect`] (its compiled template, and its formats for tool calls
/// and thoughts) or the reason why it has none. If the model's own template is missing or cannot be compiled, the model
/// still serves completions.
fn read_dialect(
    folder: &Folder,
    tokenizer_config: &Value,
    tokens: &Map<String, Value>,
    tokenizer: &Tokenizer,
    picture_marker: Option<&str>,
    settings: &ChatSettings,
) -> Result<(Option<String>, Result<Dialect, String>)> {
    // A tokenizer may still have the template of the text model that its model was made from. As in vLLM, that one then
    // serves only conversations with tools.
    let of_tokenizer = template_in_config(tokenizer_config, "default");
    let for_text_only = of_tokenizer.filter(|template| picture_marker.is_some_and(|marker| !template.contains(marker)));
    let lacks_template = tokenizer_config["chat_template"].is_null() || for_text_only.is_some();
    let (origin, template, tool_template) = match settings.given_template()? {
        Some(template) if template.trim().is_empty() => bail!("--chat-template is empty; give a Jinja template"),
        Some(template) => ("--chat-template", Some(template), None),
        None if folder.has(files::CHAT_TEMPLATE) => {
            (files::CHAT_TEMPLATE, Some(folder.text(files::CHAT_TEMPLATE)?), None)
        }
        None if lacks_template && folder.has(files::PROCESSOR_TEMPLATE) => {
            let template = template_in_config(&folder.json(files::PROCESSOR_TEMPLATE)?, "default").map(String::from);
            (files::PROCESSOR_TEMPLATE, template, for_text_only)
        }
        None => {
            let template = of_tokenizer.map(String::from);
            (files::TOKENIZER_CONFIG, template, template_in_config(tokenizer_config, "tool_use"))
        }
    };
    let encoder = folder.has(files::DEEPSEEK_ENCODER).then(|| folder.text(files::DEEPSEEK_ENCODER)).transpose()?;
    let template = template.or_else(|| built_in_template(tokenizer, encoder.as_deref()));
    let Some(template) = template.filter(|template| !template.trim().is_empty()) else {
        let files = format!("{} or {}", files::CHAT_TEMPLATE, files::TOKENIZER_CONFIG);
        return Ok((None, Err(format!("it has no chat template in {files}, and --chat-template gives none"))));
    };
    let mut dialect = Dialect::new(&template, tool_template, tokens, tokenizer)
        .map_err(|error| format!("the chat template in {origin} has a {error}"));
    match &mut dialect {
        Err(reason) if settings.template.is_some() => bail!("{reason}; correct it"),
        Err(_) => {}
        Ok(dialect) => settings.apply_to(dialect)?,
    }
    Ok((Some(template), dialect))
}

impl ChatSettings {
    /// Returns the text of the template that replaces the model's, if there is one.
    pub fn given_template(&self) -> Result<Option<String>> {
        Ok(match &self.template {
            Some(path) if Path::new(path).exists() => Some(read_text(Path::new(path))?),
            Some(path) if !path.contains('{') => {
                bail!("--chat-template is {path:?}, which is neither a file nor a template")
            }
            template => template.clone(),
        })
    }

    /// Puts the formats that are set in place of the detected ones. The formats of gpt-oss and of Muse frame the whole
    /// reply, so either parser flag turns one on or off for both tool calls and thoughts.
    fn apply_to(&self, dialect: &mut Dialect) -> Result<()> {
        dialect.content_format = self.content_format;
        dialect.allows_control_tokens = self.allows_control_tokens;
        let detected = dialect.tool_format;
        let calls = self.tool_format.map(|given| if given.shares_parser_with(detected) { detected } else { given });
        let owner = |thoughts| ToolFormat::ALL.into_iter().find(|format| format.own_reasoning() == Some(thoughts));
        let frames =
            [calls.map(|format| format.own_reasoning().and(Some(format))), self.reasoning_format.flatten().map(owner)];
        let (default_calls, default_thoughts) = match frames {
            [Some(calls), Some(thoughts)] if calls != thoughts => {
                let is_harmony = calls.or(thoughts) == Some(ToolFormat::Harmony);
                let [calls, thoughts] = if is_harmony { ["openai", "openai_gptoss"] } else { ["muse_glimmer"; 2] };
                bail!(
                    "--tool-call-parser {calls} and --reasoning-parser {thoughts} are one format, which cannot be \
                     mixed with another; give both, or only one flag"
                )
            }
            [Some(Some(frame)), _] | [_, Some(Some(frame))] => (frame, frame.own_reasoning()),
            [Some(None), _] | [_, Some(None)] if detected.own_reasoning().is_some() => (ToolFormat::Hermes, None),
            _ => (detected, dialect.reasoning_format),
        };
        dialect.tool_format = calls.unwrap_or(default_calls);
        dialect.reasoning_format = self.reasoning_format.unwrap_or(default_thoughts);
        Ok(())
    }
}
