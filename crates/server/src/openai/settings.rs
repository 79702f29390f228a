//! The fields that chat and completion requests have in common.

use std::sync::Arc;

use axum::http::StatusCode;
use flowrig_text::Stops;
use serde_json::{Number, Value};

use super::Api;
use crate::defaults::read_sampling;
use crate::fields::Fields;
use crate::{ApiError, Job, ServedModel};

pub(super) const MAX_LOGPROBS: usize = 20;
/// Over all prompts of one request.
pub(super) const MAX_CHOICES: usize = 1024;
const MAX_STOPS: usize = 64;
const MAX_STRING_BYTES: usize = 1024;

/// Fields that would change the result and are not implemented, each with the values that would not.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("allowed_token_ids", &[]),
    ("audio", &[]),
    ("bad_words", &["[]"]),
    ("best_of", &["1"]),
    ("chat_template", &[]),
    ("continue_final_message", &["false"]),
    ("documents", &["[]"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("functions", &["[]"]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
    ("guided_json", &[]),
    ("guided_regex", &[]),
    ("logit_bias", &["{}"]),
    ("min_tokens", &["0"]),
    ("modalities", &[r#"["text"]"#]),
    ("prompt_embeds", &[]),
    ("prompt_logprobs", &[]),
    ("response_format", &[r#"{"type":"text"}"#]),
    ("structured_outputs", &[]),
    ("suffix", &[r#""""#]),
    ("tool_choice", &[r#""none""#, r#""auto""#]),
    ("tools", &["[]"]),
    ("truncate_prompt_tokens", &[]),
    ("use_beam_search", &["false"]),
];

pub(super) fn read_job<A: Api>(model: &ServedModel, fields: &Fields) -> Result<Job, ApiError> {
    if let Some(name) = fields.get::<String>("model")?.filter(|name| !name.is_empty() && *name != model.name) {
        let message = format!("The model `{name}` does not exist. This server has `{}`.", model.name);
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    }
    for &(name, neutral) in UNSUPPORTED {
        if fields.tree::<Value>(name)?.is_some_and(|value| !neutral.contains(&value.to_string().as_str())) {
            return Err(ApiError::bad_field(name, "is not supported"));
        }
    }

    let mut job = A::job(model, fields)?;
    job.choices_per_prompt = fields.count("n", 1..=MAX_CHOICES / job.prompts.len())?.unwrap_or(1);
    job.sampling = read_sampling(fields, &job.sampling)?;
    if let Some(seed) = fields.get::<Number>("seed")? {
        let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
        job.sampling.seed = bits.ok_or_else(|| ApiError::bad_field("seed", "must be a 64-bit integer"))?;
    }
    job.stops = Arc::new(read_stops(fields)?);
    job.stop_tokens = read_stop_tokens(model, fields)?;
    job.ignore_end_tokens = fields.flag("ignore_eos", false)?;
    job.skip_special_tokens = fields.flag("skip_special_tokens", true)?;
    job.cache_salt = fields.get("cache_salt")?.unwrap_or_default();
    if job.cache_salt.len() > MAX_STRING_BYTES {
        return Err(ApiError::bad_field("cache_salt", format!("must have at most {MAX_STRING_BYTES} bytes")));
    }
    Ok(job)
}

fn read_stops(fields: &Fields) -> Result<Stops, ApiError> {
    let strings: Vec<String> = fields.list("stop")?;
    if strings.len() > MAX_STOPS || strings.iter().any(|stop| !(1..=MAX_STRING_BYTES).contains(&stop.len())) {
        return Err(ApiError::bad_field(
            "stop",
            format!("takes at most {MAX_STOPS} strings of 1 to {MAX_STRING_BYTES} bytes"),
        ));
    }
    Ok(Stops { strings, keep: fields.flag("include_stop_str_in_output", false)? })
}

fn read_stop_tokens(model: &ServedModel, fields: &Fields) -> Result<Vec<u32>, ApiError> {
    let (tokens, limits): (Vec<u32>, _) = (fields.list("stop_token_ids")?, model.engine.limits());
    if tokens.len() > MAX_STOPS || limits.check_tokens(&tokens).is_err() {
        return Err(ApiError::bad_field(
            "stop_token_ids",
            format!("takes at most {MAX_STOPS} ids below {}", limits.vocab_size),
        ));
    }
    Ok(tokens)
}
