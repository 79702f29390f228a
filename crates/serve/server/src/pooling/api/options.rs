//! Reads the fields that the pooling routes share. Where vLLM, Cohere and Jina name one differently, each name works.

use flowrig_protocol::fields::{PARSED_VALUE_BYTES, count_values};
use flowrig_protocol::{ApiError, Fields};
use serde_json::{Map, Value};

use crate::ServedModel;
use crate::api::settings::read_string;
use crate::model::Side;
use crate::pooling::Pooler;
use crate::pooling::job::{Length, pooler};

pub(super) const REMEDY: &str = "shorten it, or set `truncate_prompt_tokens` to -1";

pub(super) const QUERY_PROMPTS: &[&str] = &["query", "search_query"];
/// sentence-transformers' `encode_document` looks for the first three.
pub(super) const DOCUMENT_PROMPTS: &[&str] = &["document", "passage", "corpus", "search_document"];
/// These are the purposes that hosted APIs take as `input_type` or `task`, each with the prompts that serve it. Their
/// clients always send one, so a model without such a prompt just uses its default.
const PURPOSES: &[(&[&str], &[&str])] = &[
    (&["query", "search_query", "retrieval.query"], QUERY_PROMPTS),
    (&["document", "passage", "search_document", "retrieval.passage"], DOCUMENT_PROMPTS),
    (&["classification"], &["Classification"]),
    (&["clustering", "separation"], &["Clustering"]),
    (&["text-matching"], &["STS"]),
];

/// Returns the first of `names` that the request has, or else the first of all.
pub(super) fn given(fields: &Fields, names: &[&'static str]) -> &'static str {
    names.iter().find(|name| fields.raw(name).is_some()).unwrap_or(&names[0])
}

pub(super) fn activation(fields: &Fields) -> Result<Option<bool>, ApiError> {
    fields.get(given(fields, &["use_activation", "normalize", "normalized"]))
}

pub(super) fn dimensions(pooler: &Pooler, fields: &Fields) -> Result<Option<usize>, ApiError> {
    let name = given(fields, &["dimensions", "output_dimension"]);
    let Some(count) = fields.count(name, 1..=usize::MAX)? else { return Ok(None) };
    pooler.check_dimensions(count).map_err(|reason| ApiError::bad_field(name, format!("is {count}, but {reason}")))?;
    Ok(Some(count))
}

pub(super) fn length(model: &ServedModel, fields: &Fields, remedy: &'static str) -> Result<Length, ApiError> {
    let most = model.limits.max_sequence_len();
    let asked = match fields.raw("truncate_prompt_tokens") {
        Some("-1") => Some(most),
        _ => fields.count("truncate_prompt_tokens", 1..=most)?,
    };
    let asked = asked.or(fields.count("max_tokens", 1..=usize::MAX)?.map(|count| count.min(most)));
    let usual = if pooler(model).truncates_left { Side::Left } else { Side::Right };
    let side = fields.get("truncation_side")?.unwrap_or(usual);
    let name = given(fields, &["truncate", "truncation"]);
    let cut = match fields.value(name)? {
        Value::Null => asked.map(|_| side),
        Value::Bool(cuts) => cuts.then_some(side),
        word if word == "NONE" => None,
        word if word == "END" => Some(Side::Right),
        word if word == "START" => Some(Side::Left),
        _ => return Err(ApiError::bad_field(name, "must be NONE, START, END, true or false")),
    };
    Ok(Length { limit: asked.unwrap_or(most), cut, remedy })
}

/// Returns the first of the model's prompts that has one of `names` and is not empty.
fn first_prompt<'a>(pooler: &'a Pooler, names: &[&str]) -> Option<&'a String> {
    let mut prompts = names.iter().filter_map(|&name| pooler.prompts.get(name)).peekable();
    let first = prompts.peek().copied();
    prompts.find(|prompt| !prompt.is_empty()).or(first)
}

/// Returns the field by which the request chooses a prompt, if it does.
pub(super) fn prompt_field(fields: &Fields) -> Option<&'static str> {
    Some(given(fields, &["prompt_name", "input_type", "task"])).filter(|name| fields.raw(name).is_some())
}

/// Returns the prompt that the request names, or else the first of `usual` that the model has, or else its default.
pub(super) fn instruction(pooler: &Pooler, fields: &Fields, usual: &[&str]) -> Result<String, ApiError> {
    let or_default = |names: &[&str]| {
        let default = pooler.default_prompt.as_ref().and_then(|name| pooler.prompts.get(name));
        first_prompt(pooler, names).or(default).cloned().unwrap_or_default()
    };
    let Some(field) = prompt_field(fields) else { return Ok(or_default(usual)) };
    let name = read_string(fields, field)?.unwrap_or_default();
    let purpose = PURPOSES.iter().find(|(words, _)| field != "prompt_name" && words.contains(&name.as_str()));
    match (pooler.prompts.get(&name), purpose) {
        (Some(prompt), _) => Ok(prompt.clone()),
        (None, Some((_, prompts))) => Ok(or_default(prompts)),
        // An empty name turns the default prompt off.
        (None, None) if name.is_empty() => Ok(String::new()),
        (None, None) => {
            let known = Vec::from_iter(pooler.prompts.keys());
            Err(ApiError::bad_field(field, format!("is {name:?}, but the model's prompts are {known:?}")))
        }
    }
}

/// Returns the request's variables for the template, and about how much memory each copy of them takes.
pub(super) fn variables(fields: &Fields) -> Result<(Map<String, Value>, usize), ApiError> {
    let raw = fields.raw("chat_template_kwargs").unwrap_or_default();
    Ok((fields.tree("chat_template_kwargs")?.unwrap_or_default(), raw.len() + PARSED_VALUE_BYTES * count_values(raw)))
}
