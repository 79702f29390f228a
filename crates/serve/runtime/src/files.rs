//! Finds a model, and reads all of it but the weights.

use std::sync::OnceLock;

use anyhow::{Result, ensure};
use flowrig_checkpoint::{Folder, Tensors};
use flowrig_scheduler::Limits;
use flowrig_server::ServedModel;
use flowrig_spec::ModelSpec;
use flowrig_weights::Weights;
use tracing::warn;

use crate::head::HeadFiles;
use crate::settings::ModelSettings;
use crate::tower::TowerConfig;
use crate::{dummy, gguf, other_tokenizer, pair_template, text};

/// A model's config, tokenizer, chat template and sampling defaults, and the folder that has its weights.
pub struct ModelFiles {
    pub folder: Folder,
    pub spec: ModelSpec,
    /// This is the model's text side, which is enough to check requests. Its limits assume that the KV cache holds a
    /// whole context.
    pub model: ServedModel,
    /// This is `None` if the model's pictures are refused.
    pub tower: Option<TowerConfig>,
    pub(crate) head: Option<HeadFiles>,
    digest: OnceLock<String>,
}

impl ModelFiles {
    pub fn read(settings: &ModelSettings) -> Result<Self> {
        let (mut folder, spec, pooling) = dummy::locate(settings)?;
        gguf::derive_text_files(&mut folder)?;
        other_tokenizer::check_fit(&mut folder, spec.vocab_size)?;
        let trained_len = pooling.as_ref().and_then(|own| own.max_len).filter(|&len| len < spec.max_positions);
        let max_model_len = settings.max_model_len.or(trained_len).unwrap_or(spec.max_positions);
        ensure!(
            max_model_len <= spec.max_positions,
            "--max-model-len is {max_model_len}, but `max_position_embeddings` and RoPE allow {}; use at most that",
            spec.max_positions
        );
        let limits = Limits {
            max_model_len,
            cache_tokens: max_model_len,
            vocab_size: spec.vocab_size,
            pools: pooling.is_some(),
            ..Limits::default()
        };
        let model = text::read(&folder, settings, pooling.map(|own| own.pooler), limits)?;
        let model = pair_template::find(&folder, &settings.chat, model)?;
        let spec = spec.up_to(max_model_len);
        let head = HeadFiles::read(settings, &folder, &spec, max_model_len)?;
        let mut files = Self { folder, spec, model, tower: None, head, digest: OnceLock::new() };
        match TowerConfig::read(&files, settings) {
            Ok(tower) => files.tower = Some(tower),
            Err(reason) => {
                // A model without a processor is no news.
                files.model.pictures.iter().for_each(|_| warn!("pictures are refused, since {reason}"));
                files.model.pictures = Err(reason);
            }
        }
        Ok(files)
    }

    /// Adds any learned drafter to this model's `weights`, which were found in `tensors`.
    pub(crate) fn with_head<'a>(&'a self, weights: Weights<'a>, tensors: &'a Tensors) -> Result<Weights<'a>> {
        self.head.iter().try_fold(weights, |weights, head| head.attach(weights, tensors))
    }

    /// Refuses a model that pools, in the name of a command or a flag that `needs` logits.
    pub fn require_logits(&self, needs: &str) -> Result<()> {
        ensure!(
            self.spec.pooler.is_none(),
            "{needs} is for models that generate text, but this one gives embeddings or scores"
        );
        Ok(())
    }

    /// Says whether LongRoPE takes its short factors, which is the only way in which `--max-model-len` changes results.
    pub fn has_short_rope(&self) -> bool {
        self.spec.short_len().is_some_and(|len| self.model.limits.max_model_len <= len)
    }

    /// Returns the hash of the checkpoint. The first call reads any weights that `tensors` have not read yet.
    pub(crate) fn digest(&self, tensors: &Tensors) -> Result<&str> {
        if let Some(digest) = self.digest.get() {
            return Ok(digest);
        }
        let digest = self.folder.digest(tensors)?;
        Ok(self.digest.get_or_init(|| digest))
    }
}
