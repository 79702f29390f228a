//! What the server knows of a pooling model: how texts become its prompts, and what becomes of its vectors.

use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq)]
pub struct Pooler {
    pub task: PoolingTask,
    /// The engine gives this many numbers for a prompt: the width of an embedding, or one logit for each label.
    pub width: usize,
    /// A request may name one of these instructions, which then stands before each of its texts.
    pub prompts: BTreeMap<String, String>,
    /// This is the name of the prompt for requests that name none.
    pub default_prompt: Option<String>,
    /// Whether a mean takes the tokens of that instruction too. sentence-transformers calls this `include_prompt`.
    pub pools_prompt: bool,
    /// Whether texts are put in lower case before the tokenizer gets them.
    pub lowercases: bool,
    /// Whether the second text of a pair has a token type of its own, if the tokenizer gives it one.
    pub has_token_types: bool,
    /// Whether embeddings are normalised, and logits activated, for a request that does not say.
    pub uses_activation: bool,
    /// Embeddings are cut to this width for a request that gives none.
    pub default_dimensions: Option<usize>,
    /// A logit becomes `(logit - logit_mean) / logit_sigma` before its activation.
    pub logit_mean: f32,
    pub logit_sigma: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PoolingTask {
    Embed {
        /// Whether the model's embeddings have a length of one.
        normalises: bool,
        dimensions: Dimensions,
    },
    /// A classifier with one label is also a cross-encoder, which scores pairs of texts.
    Classify { labels: Vec<String>, activation: ScoreActivation },
}

/// The widths that a model's embeddings may be cut to. Only a Matryoshka model is trained for that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimensions {
    Fixed,
    Any,
    Listed(Vec<usize>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScoreActivation {
    Identity,
    Sigmoid,
    Softmax,
}

impl Pooler {
    pub fn new(task: PoolingTask, width: usize) -> Self {
        Self {
            task,
            width,
            prompts: BTreeMap::new(),
            default_prompt: None,
            pools_prompt: true,
            lowercases: false,
            has_token_types: false,
            uses_activation: true,
            default_dimensions: None,
            logit_mean: 0.0,
            logit_sigma: 1.0,
        }
    }

    pub fn embeds(&self) -> bool {
        matches!(self.task, PoolingTask::Embed { .. })
    }

    /// Fails with the reason if embeddings cannot be cut to this width.
    pub fn check_dimensions(&self, count: usize) -> Result<(), String> {
        let width = self.width;
        match &self.task {
            PoolingTask::Classify { .. } => Err("the model is a classifier, and has no embeddings to cut".into()),
            _ if count == width => Ok(()),
            _ if count == 0 || count > width => Err(format!("the model's embeddings have 1 to {width} dimensions")),
            PoolingTask::Embed { dimensions: Dimensions::Fixed, .. } => Err(format!(
                "the model has {width} dimensions, and its config does not say that it was trained to keep fewer \
                 (Matryoshka). If it was, start the server with --hf-overrides '{{\"is_matryoshka\": true}}'"
            )),
            PoolingTask::Embed { dimensions: Dimensions::Listed(counts), .. } if !counts.contains(&count) => {
                Err(format!("the model's `matryoshka_dimensions` are {counts:?}"))
            }
            PoolingTask::Embed { .. } => Ok(()),
        }
    }
}
