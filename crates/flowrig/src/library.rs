//! What the library exports. All of it is promised for every later release.

use std::ffi::OsString;
use std::fmt;
use std::sync::Arc;

use flowrig_server::{Caller, Ending, Output, Route, Service, ServiceOptions};
use serde_json::{Value, json};

use crate::cli::ModelOptions;
use crate::load::load;

/// Says what is wrong, and what to do about it.
#[derive(Debug)]
pub struct Error(String);

impl Error {
    fn of(cause: impl fmt::Display) -> Self {
        Self(format!("{cause:#}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// Loads a model with other settings than the defaults.
#[derive(Clone, Debug)]
#[must_use]
pub struct Loader(Vec<OsString>);

impl Loader {
    /// Sets one of the flags that `flowrig serve` has for its model, such as `flag("quantization", "int8")`.
    pub fn flag(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.0.push(format!("--{}={value}", name.trim_start_matches('-')).into());
        self
    }

    /// Blocks until the model is downloaded and ready.
    pub fn load(self) -> Result<Model, Error> {
        let options = ModelOptions::from_flags(self.0).map_err(Error)?;
        // The hub's client blocks on a runtime, which it may not do on a thread of the caller's own runtime.
        let loading = std::thread::spawn(move || load(&options, ServiceOptions::default()));
        loading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map(Model).map_err(Error::of)
    }
}

/// A running model. Clones share it, and it stops when the last of them and of their generations is dropped.
#[derive(Clone)]
pub struct Model(Arc<Service>);

impl Model {
    /// Loads a Hugging Face hub id, or a folder, with the defaults of `flowrig serve`.
    pub fn load(model: impl Into<OsString>) -> Result<Self, Error> {
        Self::loader(model).load()
    }

    /// The same, with flags.
    pub fn loader(model: impl Into<OsString>) -> Loader {
        Loader(vec![OsString::from_iter(["--model=".into(), model.into()])])
    }

    /// Starts a generation, which runs in the background.
    pub fn generate(&self, request: &Request) -> Result<Generation, Error> {
        if let Some(problem) = &request.problem {
            return Err(Error::of(problem));
        }
        let job = request.route.job(&self.0.model, request.body.to_string().as_bytes());
        job.and_then(|job| self.0.start(job, Caller::now())).map(|output| Generation(Some(output))).map_err(Error::of)
    }
}

/// What to generate. Settings that are left out come from the model's `generation_config.json`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    route: Route,
    body: Value,
    problem: Option<&'static str>,
}

impl Request {
    /// A reply to messages, each a role (`system`, `user` or `assistant`) and a text.
    pub fn chat(messages: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        let messages = messages.into_iter().map(|(role, text)| json!({"role": role.into(), "content": text.into()}));
        Self { route: Route::Chat, body: json!({"messages": Value::from_iter(messages)}), problem: None }
    }

    /// A continuation of a text, of 16 tokens unless [`max_tokens`](Self::max_tokens) says otherwise.
    pub fn completion(prompt: impl Into<String>) -> Self {
        Self { route: Route::Completions, body: json!({"prompt": prompt.into()}), problem: None }
    }

    fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.body[field] = value.into();
        if self.body[field].is_null() {
            self.problem = Some("A setting is NaN or infinite.");
        }
        self
    }

    /// The most tokens to generate.
    pub fn max_tokens(self, count: usize) -> Self {
        self.with("max_tokens", count)
    }

    /// Zero always takes the likeliest token.
    pub fn temperature(self, temperature: f64) -> Self {
        self.with("temperature", temperature)
    }

    /// Draws only from the likeliest tokens that together have this probability.
    pub fn top_p(self, probability: f64) -> Self {
        self.with("top_p", probability)
    }

    /// Makes the output repeatable.
    pub fn seed(self, seed: u64) -> Self {
        self.with("seed", seed)
    }

    /// Ends the text before the first of these.
    pub fn stop(self, strings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.with("stop", Value::from_iter(strings.into_iter().map(Into::into)))
    }

    /// Holds the text to a JSON schema, given as JSON.
    pub fn json_schema(self, schema: impl Into<String>) -> Self {
        self.with("structured_outputs", json!({"json": schema.into()}))
    }
}

/// What one token has added. Its text is empty while a character, or a possible stop string, is incomplete.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Chunk {
    /// More of the answer.
    pub text: String,
    /// More of the thought that a reasoning model writes before its answer.
    pub reasoning: String,
    /// Set in the last chunk.
    pub finish: Option<Finish>,
}

/// Why a generation has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model has finished, or has written a stop string.
    Stop,
    /// It has reached `max_tokens` or the end of the context.
    Length,
}

/// An iterator of chunks that blocks for each. Dropping it cancels the work.
#[must_use]
pub struct Generation(Option<Output>);

impl Generation {
    /// The next chunk, without blocking. It works in any async runtime.
    pub async fn next_chunk(&mut self) -> Option<Result<Chunk, Error>> {
        let Some(delta) = self.0.as_mut()?.next().await.map_err(Error::of).transpose() else {
            self.0 = None;
            return None;
        };
        self.0.take_if(|_| delta.is_err());
        Some(delta.map(|delta| Chunk {
            text: delta.parts.text(),
            reasoning: delta.parts.reasoning(),
            finish: delta.ending.map(|ending| if ending == Ending::Length { Finish::Length } else { Finish::Stop }),
        }))
    }
}

impl Iterator for Generation {
    type Item = Result<Chunk, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        // On a thread of a Tokio runtime, a task that has used up its budget would wait here for ever.
        pollster::block_on(tokio::task::coop::unconstrained(self.next_chunk()))
    }
}
