//! The fields that say how a prompt becomes tokens.

use crate::fields::Fields;
use crate::model::Encoding;
use crate::{ApiError, ServedModel};

pub(super) fn read_encoding(model: &ServedModel, fields: &Fields, adds_by_default: bool) -> Result<Encoding, ApiError> {
    let limit = model.limits.max_model_len;
    let keep_last = if fields.raw("truncate_prompt_tokens") == Some("-1") {
        let output =
            fields.count("max_completion_tokens", 0..=usize::MAX)?.or(fields.count("max_tokens", 0..=usize::MAX)?);
        Some(model.limits.max_sequence_len().saturating_sub(output.unwrap_or(1)).max(1))
    } else {
        fields.count("truncate_prompt_tokens", 1..=limit)?
    };
    Ok(Encoding {
        add_special_tokens: fields.flag("add_special_tokens", adds_by_default)?,
        keep_last,
        only_counts: false,
    })
}
