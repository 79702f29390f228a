//! The routes that answer from the tokenizer alone.

use serde_json::{Value, json};

use super::encoding::read_encoding;
use super::settings::check_model;
use super::{chat, messages};
use crate::fields::Fields;
use crate::model::Encoding;
use crate::{ApiError, Chat, ServedModel};

/// A token's text can be a hundred times as long as its id.
const MAX_DECODED_TOKENS: usize = 1 << 21;

fn chat_tokens(model: &ServedModel, mut chat: Chat) -> Result<Vec<u32>, ApiError> {
    chat.encoding.only_counts = true;
    Ok(chat.into_job(model)?.prompts.into_iter().flat_map(|prompt| prompt.tokens).collect())
}

pub(crate) fn tokenize(model: &ServedModel, fields: &Fields) -> Result<Value, ApiError> {
    check_model(model, fields)?;
    let tokens = if fields.raw("messages").is_some() {
        chat_tokens(model, chat::read_chat(model, fields)?)?
    } else {
        let encoding = Encoding { only_counts: true, ..read_encoding(model, fields, true)? };
        model.text_prompt(fields.required("prompt")?, encoding)?.tokens
    };
    let names = || Value::from_iter(tokens.iter().map(|&id| model.tokenizer.name(id)));
    let (names, limit) = (fields.flag("return_token_strs", false)?.then(names), model.limits.max_model_len);
    Ok(json!({"count": tokens.len(), "max_model_len": limit, "tokens": tokens, "token_strs": names}))
}

pub(crate) fn count_tokens(model: &ServedModel, fields: &Fields) -> Result<Value, ApiError> {
    check_model(model, fields)?;
    Ok(json!({"input_tokens": chat_tokens(model, messages::read_chat(model, fields)?)?.len()}))
}

pub(crate) fn detokenize(model: &ServedModel, fields: &Fields) -> Result<Value, ApiError> {
    check_model(model, fields)?;
    let tokens: Vec<u32> = fields.required("tokens")?;
    if tokens.len() > MAX_DECODED_TOKENS || model.limits.check_tokens(&tokens).is_err() {
        let problem = format!("takes at most {MAX_DECODED_TOKENS} ids below {}", model.limits.vocab_size);
        return Err(ApiError::bad_field("tokens", problem));
    }
    Ok(json!({"prompt": model.tokenizer.decode(&tokens)}))
}

pub(crate) fn info(model: &ServedModel) -> Value {
    let mut info =
        json!({"bos_token": null, "eos_token": null, "pad_token": null, "chat_template": model.template_source});
    model.special_tokens.iter().for_each(|(name, token)| info[name] = token.clone());
    info
}
