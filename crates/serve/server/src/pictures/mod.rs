//! Brings a chat's pictures into its job, in stages of growing cost, each of which may refuse the request.
//!
//! A job is first read with one token for each picture. Then `fetch` gets the files, `place` reads their sizes and
//! writes the real prompt, and only after the job has been checked and admitted are the pictures decoded.

mod fetch;
mod place;

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::http::StatusCode;
use flowrig_media::{Picture, Pictures, Processor, read_data_url};
use flowrig_protocol::ApiError;
use flowrig_scheduler::{PlacedCrop, Request};
use flowrig_text::PromptText;
use serde_json::{Map, Value};

use crate::error::from_refusal;
use crate::model::Encoding;
use crate::{Job, ServedModel};

/// The pictures of a request, in the order of its messages.
pub(crate) struct GivenPictures {
    /// Errors name this field of the request.
    field: &'static str,
    pictures: Arc<Pictures>,
    processor: Processor,
    sources: Vec<Source>,
}

enum Source {
    Url(String),
    File(Vec<u8>),
}

/// A job's pictures, with all that is needed to write its prompt again once their sizes are known.
pub(crate) struct UnplacedPictures {
    pub given: GivenPictures,
    pub text: PromptText,
    pub encoding: Encoding,
    /// These are the arguments with which the dialect finds the prompt's thought, and the start of its last turn.
    pub quoted: String,
    pub replies: usize,
}

/// The pictures that have their places in a prompt, and are still to be decoded.
pub(crate) struct PlacedPictures {
    field: &'static str,
    pictures: Arc<Pictures>,
    placed: Vec<PlacedPicture>,
    /// The crops will take this much memory.
    pub bytes: usize,
}

struct PlacedPicture {
    picture: Picture,
    /// Each of its crops begins at one of these positions.
    starts: Vec<usize>,
}

fn bad_picture(field: &'static str, problem: impl Display) -> ApiError {
    ApiError::bad_field(field, format_args!("has a picture that cannot be used: {problem}"))
}

impl GivenPictures {
    /// Checks that the model takes this many pictures, and reads those that are in their URLs. `settings` are the
    /// request's `mm_processor_kwargs`.
    pub fn new(
        model: &ServedModel,
        field: &'static str,
        urls: Vec<String>,
        settings: Option<&Map<String, Value>>,
    ) -> Result<Self, ApiError> {
        let pictures = model.pictures.clone().map_err(|reason| {
            ApiError::bad_field(field, format!("has a picture, and this model takes no images: {reason}"))
        })?;
        let too_many = |problem| ApiError::bad_field(field, format!("has too many pictures: {problem}"));
        pictures.check_count(urls.len()).map_err(too_many)?;
        let invalid = |problem| ApiError::bad_field("mm_processor_kwargs", format!("is not valid: {problem}"));
        let processor = pictures.processor(settings).map_err(invalid)?;
        let read = |url: String| match url.starts_with("data:") {
            true => read_data_url(&url).map(Source::File).map_err(|problem| bad_picture(field, problem)),
            false => Ok(Source::Url(url)),
        };
        let sources = urls.into_iter().map(read).collect::<Result<_, _>>()?;
        Ok(Self { field, pictures, processor, sources })
    }
}

impl PlacedPictures {
    /// Refuses a crop that the engine would not take, so that no picture is decoded in vain.
    fn check(&self, model: &ServedModel) -> Result<(), ApiError> {
        let mut grids = self.placed.iter().flat_map(|one| one.picture.grids());
        grids.try_for_each(|grid| model.limits.check_grid(grid)).map_err(from_refusal)
    }

    /// Decodes the pictures, and gives their crops to each of the job's `requests`.
    pub fn decode(
        self,
        model: &ServedModel,
        job: &mut Job,
        requests: &mut [Request],
        is_cancelled: &AtomicBool,
    ) -> Result<(), ApiError> {
        self.check(model)?;
        let mut crops = Vec::new();
        for PlacedPicture { picture, starts } in self.placed {
            if is_cancelled.load(Ordering::Relaxed) {
                return Err(ApiError::unavailable("The request was cancelled."));
            }
            let decoded = self.pictures.crops(&picture, job.cache_salt.as_bytes());
            let decoded = decoded.map_err(|problem| bad_picture(self.field, problem))?;
            crops.extend(starts.into_iter().zip(decoded).map(|(start, crop)| PlacedCrop { start, crop }));
        }
        let digest = digest(&crops, job.prompt_tokens());
        if job.origin.pictures_digest.is_some_and(|earlier| earlier != digest) {
            let message = "The reply was begun with other pictures: what a URL gives has changed, or this worker has \
                           other settings for pictures.";
            return Err(ApiError::new(StatusCode::CONFLICT, message));
        }
        job.origin.pictures_digest = Some(digest);
        for request in requests {
            request.crops.clone_from(&crops);
            model.limits.check(request).map_err(from_refusal)?;
        }
        Ok(())
    }
}

/// Hashes all that the pictures add to a prompt with this many tokens.
fn digest(crops: &[PlacedCrop], tokens: usize) -> u64 {
    crate::card::digest(&(tokens, Vec::from_iter(crops.iter().map(|placed| (placed.start, placed.crop.hash)))))
}
