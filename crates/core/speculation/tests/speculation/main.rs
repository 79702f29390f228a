//! Runs the speculator with a real scheduler and fake models.

mod draft_model;
mod learned;
