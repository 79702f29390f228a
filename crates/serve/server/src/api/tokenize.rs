//! The routes that need only the tokenizer and the chat template, such as `/tokenize`.

use flowrig_protocol::{ApiError, Fields};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::encoding::read_encoding;
use super::settings::check_model;
use super::{chat, messages};
use crate::model::Encoding;
use crate::{Chat, ServedModel};

const MAX_DECODED_TOKENS: usize = 1 << 21;
/// `/detokenize` returns at most this much text. A token's text can be a hundred times as long as its id.
const MAX_DECODED_BYTES: usize = 16 << 20;

/// These routes answer with JSON text, since a tree of a million ids would take a hundred megabytes.
pub(crate) type Answer = Result<Box<RawValue>, ApiError>;

fn answer(body: &impl Serialize) -> Answer {
    Ok(to_raw_value(body).expect("all keys are strings"))
}

#[derive(Serialize)]
struct Tokenized<'a> {
    count: usize,
    max_model_len: usize,
    tokens: &'a [u32],
    token_strs: Option<Vec<Option<String>>>,
}

fn chat_tokens(model: &ServedModel, mut chat: Chat) -> Result<Vec<u32>, ApiError> {
    chat.encoding.only_counts = true;
    Ok(chat.into_job(model)?.prompts.into_iter().flat_map(|prompt| prompt.tokens).collect())
}

pub(crate) fn tokenize(model: &ServedModel, fields: &Fields) -> Answer {
    check_model(model, fields)?;
    let tokens = if fields.raw("messages").is_some() {
        chat_tokens(model, chat::read_chat(model, fields)?)?
    } else {
        let encoding = Encoding { only_counts: true, ..read_encoding(model, fields, true)? };
        model.text_prompt(fields.required::<String>("prompt")?.into(), encoding, &mut model.tokenizer_budget())?.tokens
    };
    let names = || tokens.iter().map(|&id| model.tokenizer.name(id)).collect();
    let token_strs = fields.flag("return_token_strs", false)?.then(names);
    answer(&Tokenized { count: tokens.len(), max_model_len: model.limits.max_model_len, tokens: &tokens, token_strs })
}

pub(crate) fn count_tokens(model: &ServedModel, fields: &Fields) -> Answer {
    check_model(model, fields)?;
    answer(&json!({"input_tokens": chat_tokens(model, messages::read_chat(model, fields)?)?.len()}))
}

pub(crate) fn detokenize(model: &ServedModel, fields: &Fields) -> Answer {
    check_model(model, fields)?;
    let tokens: Vec<u32> = fields.required("tokens")?;
    if tokens.len() > MAX_DECODED_TOKENS || model.limits.check_tokens(&tokens).is_err() {
        let problem = format!("takes at most {MAX_DECODED_TOKENS} ids below {}", model.limits.vocab_size);
        return Err(ApiError::bad_field("tokens", problem));
    }
    if tokens.iter().map(|&id| model.tokenizer.bytes(id).len()).sum::<usize>() > MAX_DECODED_BYTES {
        let problem = format!("stands for more than {} MiB of text", MAX_DECODED_BYTES >> 20);
        return Err(ApiError::bad_field("tokens", problem));
    }
    answer(&json!({"prompt": model.tokenizer.decode(&tokens)}))
}

/// Returns the answer to `/tokenizer_info`.
pub(crate) fn info(model: &ServedModel) -> Value {
    let mut info =
        json!({"bos_token": null, "eos_token": null, "pad_token": null, "chat_template": model.template_source});
    model.special_tokens.iter().for_each(|(name, token)| info[name] = token.clone());
    info
}
