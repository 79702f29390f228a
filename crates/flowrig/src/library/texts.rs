//! Embeds, scores and classifies texts. The requests are the JSON bodies of the HTTP API, so both are checked alike.

use flowrig_server::{ApiError, Caller, PoolingRoute, Vectors, read_pooling_job};
use serde_json::{Value, json};

use super::{Error, Model};

/// Up to 2,048 texts to embed, score or classify together.
#[derive(Clone, Debug)]
#[must_use]
pub struct Texts {
    texts: Value,
    options: Value,
}

/// What a classifier says of one text.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Classification {
    /// The likeliest label.
    pub label: String,
    /// The probability of each label, in the order of the model's `id2label`.
    pub probabilities: Vec<f32>,
}

impl Texts {
    /// Texts with the model's default prompt, of which none may be longer than its limit.
    pub fn new(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { texts: texts.into_iter().map(|text| Value::from(text.as_ref())).collect(), options: json!({}) }
    }

    fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.options[field] = value.into();
        self
    }

    /// Cuts the end off a text that is too long for the model, which is otherwise an error.
    pub fn truncate(self) -> Self {
        self.with("truncate_prompt_tokens", -1)
    }

    /// Puts one of the model's prompts, such as `query`, before each text.
    pub fn prompt_name(self, name: impl Into<String>) -> Self {
        self.with("prompt_name", name.into())
    }

    /// Keeps only the first numbers of each embedding. The model must have been trained for that.
    pub fn dimensions(self, count: usize) -> Self {
        self.with("dimensions", count)
    }

    fn body(&self, field: &str) -> Value {
        let mut body = self.options.clone();
        body[field] = self.texts.clone();
        body
    }
}

impl Model {
    /// Blocks until it has the embedding of each text. Calls from several threads run as one batch.
    pub fn embed(&self, texts: &Texts) -> Result<Vec<Vec<f32>>, Error> {
        wait(self.pool(PoolingRoute::Embeddings, &texts.body("input"))?.collect())
    }

    /// Blocks until it has each document's relevance to the query, in the documents' order. That is a cross-encoder's
    /// score, or the cosine of an embedder's vectors.
    pub fn score(&self, query: &str, documents: &Texts) -> Result<Vec<f32>, Error> {
        let mut body = documents.body("documents");
        body["query"] = query.into();
        body["return_documents"] = false.into();
        wait(self.pool(PoolingRoute::Rerank, &body)?.scores())
    }

    /// Blocks until it has the label of each text.
    pub fn classify(&self, texts: &Texts) -> Result<Vec<Classification>, Error> {
        let vectors = wait(self.pool(PoolingRoute::Classify, &texts.body("input"))?.collect())?;
        let classification = |probabilities: Vec<f32>| {
            let label = self.0.model.pooler.as_ref().and_then(|pooler| pooler.label(&probabilities));
            Classification { label: label.unwrap_or_default().into(), probabilities }
        };
        Ok(vectors.into_iter().map(classification).collect())
    }

    fn pool(&self, route: PoolingRoute, body: &Value) -> Result<Vectors, Error> {
        let job = read_pooling_job(route, &self.0.model, body.to_string().as_bytes());
        job.and_then(|job| Vectors::start(&self.0, job, Caller::now())).map_err(Error::generating)
    }
}

fn wait<T>(work: impl Future<Output = Result<T, ApiError>>) -> Result<T, Error> {
    // On a thread of a Tokio runtime, a task that has used up its budget would wait here for ever.
    pollster::block_on(tokio::task::coop::unconstrained(work)).map_err(Error::generating)
}
