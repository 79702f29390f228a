//! What an operator decides about pictures.

use serde_json::{Map, Value};

use crate::{Sources, limits};

#[derive(Clone, Debug)]
pub struct MediaSettings {
    pub sources: Sources,
    /// The most pictures in a prompt. At zero, the image encoder is not loaded.
    pub max_pictures: usize,
    /// These fields replace those of the model's processor.
    pub processor_options: Map<String, Value>,
}

impl Default for MediaSettings {
    fn default() -> Self {
        Self { sources: Sources::default(), max_pictures: limits::DEFAULT_COUNT, processor_options: Map::new() }
    }
}

impl MediaSettings {
    pub fn takes_pictures(&self) -> bool {
        self.max_pictures > 0
    }
}
