//! From typed settings to a running model. Internal to flowrig: nothing here is a stable API.
//!
//! Loading goes in stages, so that a caller can stop early, and so that each error comes before the costly work:
//!
//! 1. [`choose_hardware`] refuses bad [`ModelSettings`] and a missing driver, before anything is downloaded.
//! 2. [`ModelFiles::read`] reads all but the weights, which is enough to check requests.
//! 3. [`ModelLoader::settle`] makes the automatic choice of a device, and tries an accelerator against the CPU.
//! 4. [`start_service`] divides the memory, loads the weights and starts the engine. If that fails on an automatic
//!    choice, it goes on to the next.
//!
//! This crate parses no command line, and only [`backends`] names the kinds of device. Its messages do name flags,
//! since those are how users know the settings.

mod automatic;
pub mod backends;
mod budget;
pub mod check;
mod draft;
pub mod dry_run;
mod dummy;
mod engine;
mod expert_counts;
mod files;
mod generation;
mod gguf;
mod head;
mod launch;
mod loader;
mod model;
mod other_tokenizer;
mod pair_template;
pub mod pictures;
mod pooling;
mod pooling_settings;
mod pooling_trial;
pub mod preflight;
mod progress;
mod service;
pub mod settings;
mod terms;
mod text;
mod tower;
mod tower_trial;
mod trial;

pub use files::ModelFiles;
pub use launch::{Launch, LaunchOptions};
pub use loader::ModelLoader;
pub use model::ModelToLoad;
pub use progress::Progress;
pub use service::{choose_hardware, load, open, start_service};
pub use settings::ModelSettings;
