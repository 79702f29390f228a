//! What the server knows of a pooling model: how texts become its prompts, and what becomes of its vectors.

use std::collections::BTreeMap;

use flowrig_protocol::PoolingRoute;
use flowrig_text::TiktokenVocabulary;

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
    /// Whether a long text loses its start, for a request that asks for truncation and names no side.
    pub truncates_left: bool,
    /// Whether the second text of a pair has a token type of its own, if the tokenizer gives it one.
    pub has_token_types: bool,
    /// Whether the model's chat template makes the prompt of a pair, in place of the tokenizer's special tokens.
    pub has_pair_template: bool,
    /// With this, the token ids in a request are OpenAI's, and stand for a text.
    pub tiktoken: Option<TiktokenVocabulary>,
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
            truncates_left: false,
            has_token_types: false,
            has_pair_template: false,
            tiktoken: None,
            uses_activation: true,
            default_dimensions: None,
            logit_mean: 0.0,
            logit_sigma: 1.0,
        }
    }

    pub fn embeds(&self) -> bool {
        matches!(self.task, PoolingTask::Embed { .. })
    }

    pub(super) fn routes(&self) -> &'static [PoolingRoute] {
        use PoolingRoute::*;
        match self.task {
            PoolingTask::Embed { .. } => &[Embeddings, CohereEmbed, Score, Rerank],
            PoolingTask::Classify { .. } if self.width == 1 => &[Score, Rerank, Classify],
            PoolingTask::Classify { .. } => &[Classify],
        }
    }

    /// Says what the model does and at which routes, as the rest of a sentence about it.
    pub fn summary(&self) -> String {
        let work = match self.task {
            PoolingTask::Embed { .. } => "embeds texts".into(),
            PoolingTask::Classify { .. } if self.width == 1 => "scores pairs of texts".into(),
            PoolingTask::Classify { .. } => format!("classifies texts by {} labels", self.width),
        };
        let routes = Vec::from_iter(self.routes().iter().map(|route| route.path())).join(", ");
        format!("{work}, at {routes}")
    }

    pub fn refusal(&self, wanted: &str) -> String {
        format!("This model cannot serve {wanted}. It {}.", self.summary())
    }

    /// Returns the label with the highest value, or the first of several.
    pub fn label(&self, values: &[f32]) -> Option<&str> {
        let PoolingTask::Classify { labels, .. } = &self.task else { return None };
        let highest = labels.iter().zip(values).min_by(|(_, one), (_, other)| other.total_cmp(one));
        highest.map(|(label, _)| label.as_str())
    }

    /// Fails with the reason if embeddings cannot be cut to this width.
    pub fn check_dimensions(&self, count: usize) -> Result<(), String> {
        let width = self.width;
        match &self.task {
            PoolingTask::Classify { .. } => Err("the model is a classifier, and has no embeddings to cut".into()),
            _ if count == width || Some(count) == self.default_dimensions => Ok(()),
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
