//! Turns the errors of the scheduler and the engine into what a client is told.

use flowrig_engine::Failure;
use flowrig_protocol::ApiError;
use flowrig_scheduler::Refusal;

pub(crate) fn from_refusal(refusal: Refusal) -> ApiError {
    let is_about_prompt = matches!(refusal, Refusal::EmptyPrompt | Refusal::UnknownToken { .. });
    let mut error = ApiError::bad_request(refusal);
    error.field = is_about_prompt.then_some("prompt");
    error
}

pub(crate) fn from_failure(failure: Failure) -> ApiError {
    match failure {
        Failure::Stopped(stopped) => ApiError::unavailable(stopped),
        Failure::Guide(why) => ApiError::bad_request(format!("The output's grammar could not be followed: {why}.")),
    }
}

pub(crate) fn not_finite() -> ApiError {
    ApiError::internal("The model's output is not finite. Its weights may be damaged.")
}

pub(crate) fn bad_marks() -> ApiError {
    ApiError::bad_request("The reply to be continued does not fit this request.")
}

/// Returns a function that makes the error for a problem with one item of a list.
pub(crate) fn invalid_at(field: &'static str, index: usize) -> impl Fn(String) -> ApiError {
    move |problem| ApiError::bad_field(field, format_args!("is not valid at [{index}]: {problem}"))
}
