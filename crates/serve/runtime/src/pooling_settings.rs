//! The settings that say whether a model generates or pools, and that change how it pools.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use flowrig_checkpoint::read_text;
use flowrig_server::{Pooler, PoolingTask};
use flowrig_text::TiktokenVocabulary;

/// Where a field is `Auto` or `None`, the model's files decide.
#[derive(Clone, Debug, Default)]
pub struct PoolingSettings {
    pub runner: Runner,
    pub convert: Convert,
    pub pooling_type: Option<PoolingType>,
    /// Whether embeddings are normalised, and logits activated, for a request that does not say.
    pub use_activation: Option<bool>,
    /// Embeddings are cut to this width for a request that gives none.
    pub dimensions: Option<usize>,
    pub logit_mean: Option<f32>,
    pub logit_sigma: Option<f32>,
    /// With this `.tiktoken` file, the token ids in requests are taken for OpenAI's.
    pub tiktoken_vocabulary: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Runner {
    #[default]
    Auto,
    Generate,
    Pooling,
}

/// What a model is made into, if its architecture is that of another task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Convert {
    #[default]
    Auto,
    None,
    Embed,
    Classify,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolingType {
    Cls,
    Mean,
    Last,
}

impl PoolingSettings {
    /// Changes the description that a model's files gave, which is `None` for a model that generates. Fails if the
    /// model is not of the kind that the settings ask for.
    pub(crate) fn apply_to(&self, pooler: Option<Pooler>) -> Result<Option<Pooler>> {
        let Some(mut pooler) = pooler else {
            ensure!(
                self.runner != Runner::Pooling && matches!(self.convert, Convert::Auto | Convert::None),
                "--runner or --convert asks for embeddings or scores, but this model can only generate text"
            );
            let changes_scores = self.logit_mean.or(self.logit_sigma).is_some() || self.use_activation.is_some();
            ensure!(
                !changes_scores && self.pooling_type.is_none() && self.dimensions.is_none(),
                "--pooler-config is given, but this model generates text; add --runner pooling"
            );
            ensure!(self.tiktoken_vocabulary.is_none(), "--tiktoken-vocabulary is only for a model that pools");
            return Ok(None);
        };
        match (self.runner, self.convert, pooler.embeds()) {
            (Runner::Generate, ..) => bail!("--runner is generate, but this model only pools; leave the flag out"),
            (_, Convert::Embed, false) => bail!("embeddings are asked for, but this model is a classifier"),
            (_, Convert::Classify, true) => bail!("a classifier is asked for, but this model has no head for labels"),
            _ => {}
        }
        ensure!(
            !pooler.embeds() || self.logit_mean.or(self.logit_sigma).is_none(),
            "--pooler-config has `logit_mean` or `logit_sigma`, but this model gives embeddings, and no logits"
        );
        if let Some(count) = self.dimensions {
            let checked = pooler.check_dimensions(count);
            checked.map_err(|reason| anyhow!("--pooler-config has {count} `dimensions`, but {reason}"))?;
        }
        if let Some(path) = &self.tiktoken_vocabulary {
            let parsed = TiktokenVocabulary::parse(&read_text(path)?);
            pooler.tiktoken =
                Some(parsed.map_err(|reason| anyhow!("--tiktoken-vocabulary is {path:?}, but {reason}"))?);
        }
        if let PoolingTask::Embed { normalises, .. } = &mut pooler.task {
            *normalises = self.use_activation.unwrap_or(*normalises);
        }
        pooler.default_dimensions = self.dimensions.or(pooler.default_dimensions);
        pooler.uses_activation = self.use_activation.unwrap_or(pooler.uses_activation);
        pooler.logit_mean = self.logit_mean.unwrap_or(pooler.logit_mean);
        pooler.logit_sigma = self.logit_sigma.unwrap_or(pooler.logit_sigma);
        Ok(Some(pooler))
    }
}
