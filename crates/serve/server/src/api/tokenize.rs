//! The routes that need only the tokenizer and the chat template, such as `/tokenize`.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use flowrig_protocol::{ApiError, Fields};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::encoding::read_encoding;
use super::settings::check_model;
use super::{chat, messages};
use crate::model::Encoding;
use crate::{Chat, Job, ServedModel, Service};

const MAX_DECODED_TOKENS: usize = 1 << 21;
/// `/detokenize` returns at most this much text. A token's text can be a hundred times as long as its id.
const MAX_DECODED_BYTES: usize = 16 << 20;

pub(crate) type Answer = Result<Tokenizing, ApiError>;
type WriteTokens = Box<dyn FnOnce(&ServedModel, &[u32]) -> Box<RawValue> + Send>;

pub(crate) enum Tokenizing {
    /// These routes answer with JSON text, since a tree of a million ids would take a hundred megabytes.
    Done(Box<RawValue>),
    /// The job's tokens depend on the sizes of its pictures.
    Waiting(Box<Job>, WriteTokens),
}

fn written(body: &impl Serialize) -> Box<RawValue> {
    to_raw_value(body).expect("all keys are strings")
}

impl Tokenizing {
    pub async fn finish(self, service: &Arc<Service>, client: u32) -> Result<Box<RawValue>, ApiError> {
        let (job, write) = match self {
            Self::Done(json) => return Ok(json),
            Self::Waiting(job, write) => (*job, write),
        };
        let shared = Arc::clone(service);
        let work = move |mut job: Job, _: &AtomicBool| {
            job.place_pictures(&shared.model)?;
            Ok(write(&shared.model, &job.prompts[0].tokens))
        };
        service.when_fetched(client, job, work).await
    }
}

#[derive(Serialize)]
struct Tokenized<'a> {
    count: usize,
    max_model_len: usize,
    tokens: &'a [u32],
    token_strs: Option<Vec<Option<String>>>,
}

fn tokenize_chat(model: &ServedModel, mut chat: Chat, write: WriteTokens) -> Answer {
    chat.encoding.only_counts = true;
    let job = chat.into_job(model)?;
    Ok(match job.pictures {
        Some(_) => Tokenizing::Waiting(Box::new(job), write),
        None => Tokenizing::Done(write(model, &job.prompts[0].tokens)),
    })
}

pub(crate) fn tokenize(model: &ServedModel, fields: &Fields) -> Answer {
    check_model(model, fields)?;
    let has_names = fields.flag("return_token_strs", false)?;
    let write = move |model: &ServedModel, tokens: &[u32]| {
        let token_strs = has_names.then(|| tokens.iter().map(|&id| model.tokenizer.name(id)).collect());
        written(&Tokenized { count: tokens.len(), max_model_len: model.limits.max_model_len, tokens, token_strs })
    };
    if fields.raw("messages").is_some() {
        return tokenize_chat(model, chat::read_chat(model, fields)?, Box::new(write));
    }
    let encoding = Encoding { only_counts: true, ..read_encoding(model, fields, true)? };
    let prompt =
        model.text_prompt(fields.required::<String>("prompt")?.into(), encoding, &mut model.tokenizer_budget())?;
    Ok(Tokenizing::Done(write(model, &prompt.tokens)))
}

pub(crate) fn count_tokens(model: &ServedModel, fields: &Fields) -> Answer {
    check_model(model, fields)?;
    let write = |_: &ServedModel, tokens: &[u32]| written(&json!({"input_tokens": tokens.len()}));
    tokenize_chat(model, messages::read_chat(model, fields)?, Box::new(write))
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
    Ok(Tokenizing::Done(written(&json!({"prompt": model.tokenizer.decode(&tokens)}))))
}

/// Returns the answer to `/tokenizer_info`.
pub(crate) fn info(model: &ServedModel) -> Value {
    let mut info =
        json!({"bos_token": null, "eos_token": null, "pad_token": null, "chat_template": model.template_source});
    model.special_tokens.iter().for_each(|(name, token)| info[name] = token.clone());
    info
}
