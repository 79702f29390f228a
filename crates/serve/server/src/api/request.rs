//! Hands a request's body to the API of its route.

use flowrig_protocol::{ApiError, Fields, Route};

use super::writer::ParsedRequest;
use super::{chat, completions, messages, responses, settings};
use crate::{Job, ServedModel};

pub(super) fn read(route: Route, model: &ServedModel, fields: &Fields) -> Result<ParsedRequest, ApiError> {
    settings::check_model(model, fields)?;
    if let Some(pooler) = &model.pooler {
        return Err(ApiError::bad_request(pooler.refusal(route.path())));
    }
    match route {
        Route::Completions => completions::read(model, fields),
        Route::Chat => chat::read(model, fields),
        Route::Responses => responses::read(model, fields),
        Route::Messages => messages::read(model, fields),
    }
}

/// Parses, renders and tokenizes a body, which takes time in proportion to its size.
pub fn read_job(route: Route, model: &ServedModel, body: &[u8]) -> Result<Job, ApiError> {
    Ok(read(route, model, &Fields::parse(body)?)?.0)
}
