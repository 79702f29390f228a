//! Reads a model's tokenizer, chat template and generation config.

use flowrig_checkpoint::{Error, Folder, files};
use flowrig_server::GenerationDefaults;
use flowrig_text::{ChatTemplate, Tokenizer, special_tokens, template_in_config};
use serde_json::{Map, Value, json};

pub struct TextFiles {
    pub tokenizer: Tokenizer,
    pub template: Result<ChatTemplate, String>,
    pub defaults: GenerationDefaults,
}

impl TextFiles {
    pub fn read(folder: &Folder, config: &Value) -> Result<Self, Error> {
        let tokenizer = Tokenizer::from_json(&folder.text(files::TOKENIZER)?).map_err(|error| {
            Error::damaged(&folder.path(files::TOKENIZER), format!("it is not a tokenizer ({error})"))
        })?;
        let optional = |name| if folder.has(name) { folder.json(name) } else { Ok(json!({})) };
        let tokenizer_config = optional(files::TOKENIZER_CONFIG)?;
        let mut tokens = special_tokens(&optional(files::SPECIAL_TOKENS)?);
        tokens.extend(special_tokens(&tokenizer_config));

        let read_defaults = |name, config: &Value| {
            GenerationDefaults::from_config(config).map_err(|error| {
                Error::new(
                    folder.path(name).display(),
                    error.to_string().trim_end_matches('.'),
                    "correct or remove that field",
                )
            })
        };
        let mut defaults = read_defaults(files::GENERATION_CONFIG, &optional(files::GENERATION_CONFIG)?)?;
        if defaults.end_tokens.is_empty() {
            defaults.end_tokens =
                read_defaults(files::CONFIG, &json!({"eos_token_id": config["eos_token_id"]}))?.end_tokens;
        }
        // Fine-tuned models often change the end token only here.
        defaults.end_tokens.extend(tokens.get("eos_token").and_then(|token| tokenizer.id(token.as_str()?)));

        Ok(Self { template: read_template(folder, &tokenizer_config, &tokens)?, tokenizer, defaults })
    }
}

/// A template that is missing or cannot be compiled takes away only chat.
fn read_template(
    folder: &Folder,
    config: &Value,
    tokens: &Map<String, Value>,
) -> Result<Result<ChatTemplate, String>, Error> {
    let (file, source) = match folder.has(files::CHAT_TEMPLATE) {
        true => (files::CHAT_TEMPLATE, Some(folder.text(files::CHAT_TEMPLATE)?)),
        false => (files::TOKENIZER_CONFIG, template_in_config(config).map(String::from)),
    };
    Ok(match source.filter(|source| !source.trim().is_empty()) {
        Some(source) => {
            ChatTemplate::new(&source, tokens).map_err(|error| format!("the chat template in {file} has a {error}"))
        }
        None => Err(format!("it has no chat template in {} or {}", files::CHAT_TEMPLATE, files::TOKENIZER_CONFIG)),
    })
}
