//! From a picture's URL to what a model takes. Internal to flowrig: nothing here is a stable API.
//!
//! The stages are apart, so that a request is refused before the costly ones:
//!
//! 1. [`fetch_all`] turns URLs into bytes, from the [`Sources`] that the operator allows.
//! 2. [`Processor::open`] reads a picture's header, which is enough to know its tokens.
//! 3. [`Picture::text`] takes the place of the chat template's marker, and [`expand`] repeats the placeholders in it.
//! 4. [`Pictures::crops`] decodes and resizes the picture, unless it has done so lately.

mod cache;
mod decode;
pub mod limits;
mod picture;
mod processor;
mod resize;
mod settings;
mod sources;

pub use picture::{Picture, Pictures, expand};
pub use processor::{Processor, ProcessorFiles};
pub use settings::MediaSettings;
pub use sources::{Sources, data_url, fetch, fetch_all, read_data_url};

/// Why a picture is refused. The text is a clause that is fit for whoever sent it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct MediaError(String);

type Result<T, E = MediaError> = std::result::Result<T, E>;

/// Returns a [`MediaError`] with this message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::MediaError(format!($($message)+)));
        }
    };
}
use require;

/// Refuses an input such as `video` or `audio`.
pub fn refuse_modality(modality: &str) -> MediaError {
    MediaError(format!("{modality} input is not supported; send text or images"))
}

/// Cuts a text that a request has supplied to a length that suits a message.
fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(80)]
}
