//! Embeds, scores and classifies texts with a pooling model, which gives one vector for a prompt and no tokens.

mod description;

pub use description::{Dimensions, Pooler, PoolingTask, ScoreActivation};
