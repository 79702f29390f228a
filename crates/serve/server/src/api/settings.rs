//! Reads the fields that all routes have in common: sampling, stops, the seed and the priority.

use std::collections::BTreeMap;
use std::sync::Arc;

use flowrig_protocol::{ApiError, Fields};
use flowrig_scheduler::{BannedRuns, Mask};
use flowrig_text::Stops;
use serde_json::Number;

use crate::defaults::read_sampling;
use crate::thinking::Budget;
use crate::{Job, ServedModel};

const MAX_STOPS: usize = 64;
const MAX_BAD_WORDS: usize = 1024;
/// The bad words may have this many bytes in all, since each is tokenized twice.
const MAX_BAD_WORD_BYTES: usize = 64 << 10;
const MAX_STRING_BYTES: usize = 1024;
/// `tools` may have this many bytes, or about a million tokens. They are copied for the template, the parser and the
/// grammar.
const MAX_TOOLS_BYTES: usize = 4 << 20;
const MAX_BIAS: f32 = 100.0;

/// These fields are refused because they would change the result, unless they have one of the values beside them.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("audio", &[]),
    ("best_of", &["1"]),
    ("chat_template", &[]),
    ("ec_transfer_params", &["{}"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("functions", &["[]"]),
    ("guided_whitespace_pattern", &[]),
    ("kv_transfer_params", &["{}"]),
    ("logits_processors", &["[]"]),
    ("lora_request", &[]),
    ("modalities", &[r#"["text"]"#]),
    ("moderation", &[]),
    ("prompt_embeds", &[]),
    ("return_weight_versions", &["false"]),
    ("structural_tag", &[]),
    ("suffix", &[r#""""#]),
    ("use_beam_search", &["false"]),
    ("verbosity", &[r#""medium""#]),
    ("vllm_xargs", &["{}"]),
    ("watermarking", &["false"]),
    ("web_search_options", &[]),
];

/// Makes the checks that come before any route reads its body: the model's name, and the fields that none supports.
pub(crate) fn check_model(model: &ServedModel, fields: &Fields) -> Result<(), ApiError> {
    if let Some(name) = fields.get::<String>("model")?.filter(|name| !name.is_empty()) {
        model.check_name(&name)?;
    }
    if fields.raw("tools").is_some_and(|tools| tools.len() > MAX_TOOLS_BYTES) {
        return Err(ApiError::bad_field("tools", format!("takes at most {} MiB", MAX_TOOLS_BYTES >> 20)));
    }
    fields.refuse(UNSUPPORTED, "is not supported")
}

/// Reads the common fields into `job`. `stop_field` is the API's name for its stop strings.
pub(super) fn read(
    model: &ServedModel,
    fields: &Fields,
    stop_field: &'static str,
    job: &mut Job,
) -> Result<(), ApiError> {
    job.sampling = read_sampling(fields, &job.sampling)?;
    job.sampling.logit_bias = read_bias(model, fields)?;
    job.sampling.allowed = read_allowed(model, fields)?;
    if let Some(seed) = fields.get::<Number>("seed")? {
        let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
        job.seed = Some(bits.ok_or_else(|| ApiError::bad_field("seed", "must be a 64-bit integer"))?);
    }
    let strings = read_strings(fields, stop_field, MAX_STOPS)?;
    job.stops = Arc::new(Stops { strings, keep: fields.flag("include_stop_str_in_output", false)? });
    job.stop_tokens = fields.list("stop_token_ids")?;
    if job.stop_tokens.len() > MAX_STOPS || model.limits.check_tokens(&job.stop_tokens).is_err() {
        let problem = format!("takes at most {MAX_STOPS} ids below {}", model.limits.vocab_size);
        return Err(ApiError::bad_field("stop_token_ids", problem));
    }
    job.min_tokens = fields.count("min_tokens", 0..=usize::MAX)?.unwrap_or(0);
    job.banned_runs = read_bad_words(model, fields)?.into();
    job.ignore_end_tokens = fields.flag("ignore_eos", false)?;
    job.skip_special_tokens = fields.flag("skip_special_tokens", true)?;
    job.priority = read_priority(fields)?;
    job.cache_salt = read_string(fields, "cache_salt")?.unwrap_or_default();
    let field = "thinking_token_budget";
    if fields.raw(field) != Some("-1")
        && let Some(tokens) = fields.count(field, 0..=usize::MAX)?
    {
        job.thinking_budget = Some(Budget { field, tokens, syntax: Arc::clone(&job.syntax) });
    }
    Ok(())
}

pub(crate) fn read_priority(fields: &Fields) -> Result<i64, ApiError> {
    let priority = fields.checked("priority", "a whole number", |priority: &f64| priority.fract() == 0.0)?;
    Ok(priority.unwrap_or(0.0) as i64)
}

pub(crate) fn read_string(fields: &Fields, name: &'static str) -> Result<Option<String>, ApiError> {
    match fields.get::<String>(name)? {
        Some(string) if string.len() > MAX_STRING_BYTES => {
            Err(ApiError::bad_field(name, format!("must have at most {MAX_STRING_BYTES} bytes")))
        }
        string => Ok(string),
    }
}

fn read_strings(fields: &Fields, name: &'static str, most: usize) -> Result<Vec<String>, ApiError> {
    let strings: Vec<String> = fields.list(name)?;
    if strings.len() > most || strings.iter().any(|string| !(1..=MAX_STRING_BYTES).contains(&string.len())) {
        let problem = format!("takes at most {most} strings of 1 to {MAX_STRING_BYTES} bytes");
        return Err(ApiError::bad_field(name, problem));
    }
    Ok(strings)
}

fn read_bias(model: &ServedModel, fields: &Fields) -> Result<Arc<[(u32, f32)]>, ApiError> {
    let biases: BTreeMap<String, f32> = fields.tree("logit_bias")?.unwrap_or_default();
    let read = |(key, bias): (String, f32)| match key.parse() {
        Ok(id) if model.limits.check_tokens(&[id]).is_ok() && bias.abs() <= MAX_BIAS => Ok((id, bias)),
        _ => {
            let rule =
                format!("must map ids below {} to numbers from -{MAX_BIAS} to {MAX_BIAS}", model.limits.vocab_size);
            Err(ApiError::bad_field("logit_bias", format_args!("{rule}, not {key:?} to {bias}")))
        }
    };
    // Keys such as "1" and "01" name one token, and a GPU's sampler needs the ids in order.
    Ok(biases.into_iter().map(read).collect::<Result<BTreeMap<_, _>, _>>()?.into_iter().collect())
}

fn read_allowed(model: &ServedModel, fields: &Fields) -> Result<Option<Mask>, ApiError> {
    let Some(ids) = fields.get::<Vec<u32>>("allowed_token_ids")? else { return Ok(None) };
    let id_limit = model.limits.vocab_size.min(model.tokenizer.id_count());
    if ids.is_empty() || ids.iter().any(|&id| id as usize >= id_limit) {
        return Err(ApiError::bad_field("allowed_token_ids", format!("must be a list of ids below {id_limit}")));
    }
    Ok(Some(Mask::allowing(&ids)))
}

/// Bans each word both with and without a space before it, since those are different tokens. The tokens that the model
/// suppresses stay banned.
fn read_bad_words(model: &ServedModel, fields: &Fields) -> Result<BannedRuns, ApiError> {
    let words = read_strings(fields, "bad_words", MAX_BAD_WORDS)?;
    if words.iter().map(String::len).sum::<usize>() > MAX_BAD_WORD_BYTES {
        return Err(ApiError::bad_field("bad_words", format!("takes at most {MAX_BAD_WORD_BYTES} bytes in all")));
    }
    let spellings = words.iter().flat_map(|word| [word.trim_start().into(), format!(" {}", word.trim_start())]);
    let runs = spellings.filter(|text| text != " ").map(|text| model.tokenizer.encode(&text, false));
    let runs = runs.chain(model.suppressed_runs().map(Ok));
    runs.collect::<Result<_, _>>().map_err(|error| ApiError::bad_field("bad_words", format!("has no tokens: {error}")))
}
