//! The binary, as its users meet it.

mod api;
mod bad_models;
mod bad_requests;
mod batch;
mod bench;
mod chat;
mod decoder;
mod families;
mod flags;
mod fleet;
mod gguf;
mod gpu;
mod hub;
mod library;
mod operations;
mod perplexity;
mod planner;
mod quantize;
mod quantized;
mod ranks;
mod sampling;
mod speculation;
mod structured;
mod support;
mod tools;
