//! Reads prompts, and the fields that say how they become tokens.

use flowrig_protocol::fields::{MAX_CHOICES, count_values};
use flowrig_protocol::{ApiError, Fields};

use crate::ServedModel;
use crate::model::{Encoding, Prompt};

pub(super) fn read_encoding(model: &ServedModel, fields: &Fields, adds_by_default: bool) -> Result<Encoding, ApiError> {
    let limit = model.limits.max_model_len;
    let truncate_to = if fields.raw("truncate_prompt_tokens") == Some("-1") {
        let output =
            fields.count("max_completion_tokens", 0..=usize::MAX)?.or(fields.count("max_tokens", 0..=usize::MAX)?);
        Some(model.room_for_prompt(output))
    } else {
        fields.count("truncate_prompt_tokens", 1..=limit)?
    };
    Ok(Encoding {
        add_special_tokens: fields.flag("add_special_tokens", adds_by_default)?,
        bos: None,
        truncate_to,
        truncation_side: fields.get("truncation_side")?,
        only_counts: false,
    })
}

/// Reads `prompt`, which is a text, a list of token ids, or a list of either.
pub(super) fn read_prompts(model: &ServedModel, fields: &Fields) -> Result<Vec<Prompt>, ApiError> {
    let raw = fields.raw("prompt").ok_or_else(|| ApiError::bad_field("prompt", "is required"))?;
    let too_many = || ApiError::bad_field("prompt", format!("takes at most {MAX_CHOICES} prompts"));
    let first_item = raw.strip_prefix('[').and_then(|items| items.trim_start().chars().next());
    let (texts, token_lists): (Vec<String>, Vec<Vec<u32>>) = match first_item {
        Some('"') if count_values(raw) > MAX_CHOICES => return Err(too_many()),
        Some('[') if raw.matches('[').count() > MAX_CHOICES + 1 => return Err(too_many()),
        None | Some('"') => (fields.list("prompt")?, Vec::new()),
        Some('[') => (Vec::new(), fields.required("prompt")?),
        Some(_) => (Vec::new(), vec![fields.required("prompt")?]),
    };
    let encoding = read_encoding(model, fields, true)?;
    let mut budget = model.tokenizer_budget();
    let from_tokens = |tokens: Vec<u32>| Ok(Prompt { tokens: encoding.truncated(&[], &tokens, &[]), text: None });
    texts
        .into_iter()
        .map(|text| model.text_prompt(text.into(), encoding, &mut budget))
        .chain(token_lists.into_iter().map(from_tokens))
        .collect()
}
