//! The binary, as its users meet it.

mod api;
mod bad_models;
mod bad_requests;
mod chat;
mod decoder;
mod hub;
mod support;
