//! Finds the template with which a reranker takes a query and a document.

use anyhow::{Result, anyhow};
use flowrig_checkpoint::{Folder, files};
use flowrig_server::ServedModel;
use flowrig_text::{Dialect, QWEN3_RERANKER_TEMPLATE, is_pair_template};
use serde_json::json;

use crate::generation::optional_json;
use crate::settings::ChatSettings;

/// Notes whether a classifier's chat template is for pairs. Qwen3's rerankers get theirs if they come without it.
pub(crate) fn find(folder: &Folder, settings: &ChatSettings, mut model: ServedModel) -> Result<ServedModel> {
    let Some(pooler) = model.pooler.as_mut().filter(|pooler| !pooler.embeds()) else { return Ok(model) };
    let config = folder.json(files::CONFIG)?;
    let answers_yes_or_no =
        config["is_original_qwen3_reranker"] == true || config["classifier_from_token"] == json!(["no", "yes"]);
    // sentence-transformers notes here that a model takes its texts as messages.
    let takes_messages = optional_json(folder, files::TRANSFORMER_CONFIG)?["modality_config"]["message"].is_object();
    if settings.template.is_some() || takes_messages || model.template_source.as_deref().is_some_and(is_pair_template) {
        // Without its template, the model would give scores that look fine and are wrong.
        model.dialect.as_ref().map_err(|reason| anyhow!("{reason}; give one with --chat-template"))?;
        pooler.has_pair_template = true;
    } else if answers_yes_or_no && config["model_type"] == "qwen3" {
        let mut dialect = Dialect::new(QWEN3_RERANKER_TEMPLATE, None, &model.special_tokens, &model.tokenizer)?;
        dialect.allows_control_tokens = settings.allows_control_tokens;
        model.dialect = Ok(dialect);
        model.template_source = Some(QWEN3_RERANKER_TEMPLATE.into());
        pooler.has_pair_template = true;
    }
    Ok(model)
}
