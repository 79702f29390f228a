//! The wire formats of the pooling routes. Each has a `read` that turns a body into inputs, and a writer of the reply.

mod classify;
mod cohere;
mod embeddings;
mod inputs;
mod options;
mod scores;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use flowrig_protocol::{ApiError, Caller, Fields, PoolingRoute, off_thread, unix_time};
use serde_json::{Value, json};

use super::finishing::Finishing;
use super::job::{Inputs, MAX_TEXT_BYTES};
use super::{PoolingJob, Vectors};
use crate::api::settings::{check_model, read_priority, read_string};
use crate::background::LARGE_BODY_BYTES;
use crate::{ServedModel, Service};

/// A smaller reply is put together sooner than another thread would wake.
const LARGE_REPLY_BYTES: usize = 1 << 20;

/// These fields are refused because they would change the result, unless they have one of the values beside them.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("activation", &[]),
    ("images", &["[]"]),
    ("late_chunking", &["false"]),
    ("max_chunks_per_doc", &["1"]),
    ("output_dtype", &[r#""float""#]),
    ("padding", &[r#""do_not_pad""#]),
    ("rank_fields", &[r#"["text"]"#]),
    ("raw_scores", &["false"]),
    ("return_embeddings", &["false"]),
    ("return_multivector", &["false"]),
    ("softmax", &[]),
];

enum Writer {
    Embeddings(embeddings::Format),
    Cohere(cohere::Writer),
    Scores,
    Ranking(scores::Ranking),
    Classes,
}

fn read(route: PoolingRoute, model: &ServedModel, body: &[u8]) -> Result<(PoolingJob, Writer), ApiError> {
    let fields = &Fields::parse(body)?;
    check_model(model, fields)?;
    let Some(pooler) = &model.pooler else {
        let remedy = "Serve a model that embeds or reranks, or start this one with --runner pooling.";
        return Err(ApiError::bad_request(format!("This model generates text, and has no {}. {remedy}", route.path())));
    };
    if !pooler.routes().contains(&route) {
        return Err(ApiError::bad_request(pooler.refusal(route.path())));
    }
    fields.refuse(UNSUPPORTED, "is not supported")?;
    let (inputs, writer): (Inputs, Writer) = match route {
        PoolingRoute::Embeddings => {
            let writer = Writer::Embeddings(embeddings::Format::read(fields)?);
            (Inputs::Texts(inputs::read(model, fields)?), writer)
        }
        PoolingRoute::CohereEmbed => cohere::read(model, fields)?,
        PoolingRoute::Score => (scores::read_score(model, fields)?, Writer::Scores),
        PoolingRoute::Rerank => scores::read_rerank(model, fields)?,
        PoolingRoute::Classify => (Inputs::Texts(inputs::read(model, fields)?), Writer::Classes),
    };
    let job = PoolingJob {
        inputs,
        finishing: Finishing::new(pooler, options::activation(fields)?, options::dimensions(pooler, fields)?),
        cache_salt: read_string(fields, "cache_salt")?.unwrap_or_default(),
        priority: read_priority(fields)?,
    };
    if job.text_bytes() > MAX_TEXT_BYTES {
        return Err(too_much_text());
    }
    Ok((job, writer))
}

fn too_much_text() -> ApiError {
    ApiError::bad_request(format!("The request's prompts have over {} MiB of text; split it.", MAX_TEXT_BYTES >> 20))
}

/// Parses a body, which takes time in proportion to its size. Its texts are not tokenized yet.
pub fn read_pooling_job(route: PoolingRoute, model: &ServedModel, body: &[u8]) -> Result<PoolingJob, ApiError> {
    Ok(read(route, model, body)?.0)
}

/// Runs the request in a body, and returns the reply's JSON. Dropping the future cancels the work.
pub(crate) async fn answer(
    route: PoolingRoute,
    service: Arc<Service>,
    body: impl AsRef<[u8]> + Send + 'static,
    caller: Caller,
) -> Result<String, ApiError> {
    let shared = Arc::clone(&service);
    let body_bytes = body.as_ref().len();
    let read = move || {
        let (job, writer) = read(route, &shared.model, body.as_ref())?;
        let is_large = job.text_bytes() >= LARGE_BODY_BYTES;
        let start = move |is_cancelled: &AtomicBool| Vectors::start_unless(&shared, job, caller, is_cancelled);
        if is_large {
            // The body is kept, so that it goes on counting as memory in use while its job waits for a thread.
            return Ok((ControlFlow::Continue((start, body)), writer));
        }
        Ok((ControlFlow::Break(start(&AtomicBool::new(false))?), writer))
    };
    let (started, writer) = service.background.read(caller.client, body_bytes, read).await?;
    let mut vectors = match started {
        ControlFlow::Break(vectors) => vectors,
        ControlFlow::Continue((start, _body)) => service.background.run(caller.client, start).await?,
    };
    match writer {
        Writer::Embeddings(format) => embeddings::write(format, &mut vectors).await,
        Writer::Cohere(writer) => writer.write(&mut vectors).await,
        Writer::Scores => scores::write(&mut vectors).await,
        Writer::Ranking(ranking) => ranking.write(&mut vectors).await,
        Writer::Classes => classify::write(&mut vectors).await,
    }
}

/// A reply's JSON in pieces. Vectors are written straight to text, since a tree of their numbers would be far slower.
struct Pieces(Vec<String>);

impl Pieces {
    /// Begins an object with the fields of `head`, and leaves it open.
    fn after(head: &Value) -> Self {
        let mut text = head.to_string();
        text.pop();
        Self(vec![text])
    }

    fn push(&mut self, text: impl Into<String>) {
        self.0.push(text.into());
    }

    fn push_list(&mut self, items: impl IntoIterator<Item = String>) {
        self.push("[");
        for (index, item) in items.into_iter().enumerate() {
            self.0.extend((index > 0).then(|| ",".into()));
            self.push(item);
        }
        self.push("]");
    }

    async fn close(mut self) -> Result<String, ApiError> {
        self.push("}");
        let is_large = self.0.iter().map(String::len).sum::<usize>() >= LARGE_REPLY_BYTES;
        if is_large { off_thread(move || Ok(self.0.concat())).await } else { Ok(self.0.concat()) }
    }
}

/// Writes the list that vLLM's routes answer with. Each of `items` is JSON, and `kind` begins the reply's id.
async fn write_list(kind: &str, vectors: &Vectors, items: Vec<String>) -> Result<String, ApiError> {
    let tokens = vectors.prompt_tokens();
    let mut reply = Pieces::after(&json!({
        "id": format!("{kind}-{}", vectors.id),
        "object": "list",
        "created": unix_time(),
        "model": vectors.service.model.name(),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
    }));
    reply.push(r#","data":"#);
    reply.push_list(items);
    reply.close().await
}

/// Writes an `f32`, or a list of them, with the fewest digits that read back as the same bits.
fn numbers(values: &(impl serde::Serialize + ?Sized)) -> String {
    serde_json::to_string(values).expect("numbers can always be written")
}
