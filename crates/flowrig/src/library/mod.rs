//! The public library, a thin layer over the runtime. All that it exports is promised for every later release.

mod error;
mod generation;
mod request;
mod texts;

use std::ffi::OsString;
use std::fmt;
use std::sync::Arc;

use anyhow::anyhow;
pub use error::{Error, ErrorKind};
use flowrig_runtime::ModelSettings;
use flowrig_server::{Caller, Output, Service, ServiceOptions, read_job};
pub use generation::{Chunk, Finish, Generation};
pub use request::{Message, Request};
pub use texts::{Classification, Texts};

use crate::cli::ModelOptions;

/// Loads a model with other settings than the defaults.
#[derive(Clone, Debug)]
#[must_use]
pub struct Loader {
    model: OsString,
    flags: Vec<OsString>,
}

impl Loader {
    /// Sets one of the flags that `flowrig serve` has for its model, such as `flag("quantization", "int8")`.
    pub fn flag(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.flags.push(format!("--{}={value}", name.trim_start_matches('-')).into());
        self
    }

    /// Sets a flag that takes no value, such as `no-enable-prefix-caching`.
    pub fn switch(mut self, name: &str) -> Self {
        self.flags.push(format!("--{}", name.trim_start_matches('-')).into());
        self
    }

    /// Blocks until the model is downloaded and ready.
    pub fn load(self) -> Result<Model, Error> {
        let settings = self.into_settings().map_err(Error::loading)?;
        // The hub's client blocks on a runtime, which it may not do on a thread of the caller's own runtime.
        let loading = std::thread::spawn(move || flowrig_runtime::load(&settings, None, ServiceOptions::default()));
        loading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map(Model).map_err(Error::loading)
    }

    /// Flags are given as text and are defined as those of `flowrig serve`, so its parser gives them their types.
    fn into_settings(self) -> anyhow::Result<ModelSettings> {
        let model = self.model.into_string().map_err(|name| anyhow!("the model's name {name:?} is not UTF-8"))?;
        let flags = ModelOptions::from_flags(self.flags)?;
        flags.check()?;
        Ok(ModelSettings { model: flags.name().map_or(model, String::from), ..flags.settings() })
    }
}

/// A running model. Clones share it, and it stops when the last of them and of their generations is dropped.
#[derive(Clone)]
pub struct Model(Arc<Service>);

impl Model {
    /// Loads a Hugging Face hub id, or a folder, with the defaults and environment variables of `flowrig serve`.
    pub fn load(model: impl Into<OsString>) -> Result<Self, Error> {
        Self::loader(model).load()
    }

    /// Returns a loader for the same models, which takes flags.
    pub fn loader(model: impl Into<OsString>) -> Loader {
        Loader { model: model.into(), flags: Vec::new() }
    }

    /// Starts a generation, which runs in the background. This blocks while the prompt is tokenized, any pictures are
    /// read and any schema is compiled.
    pub fn generate(&self, request: &Request) -> Result<Generation, Error> {
        let job = read_job(request.route, &self.0.model, request.body.to_string().as_bytes());
        job.and_then(|job| Output::start(&self.0, job, Caller::now()))
            .map(|output| Generation(Some(output)))
            .map_err(Error::generating)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_tuple("Model").field(&self.0.model.name()).finish()
    }
}
