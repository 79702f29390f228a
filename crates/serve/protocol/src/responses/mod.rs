//! The stored responses of OpenAI's Responses API, which later requests can refer to by id.

pub(crate) mod history;
pub(crate) mod store;
