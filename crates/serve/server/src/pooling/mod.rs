//! Embeds, scores and classifies texts with a pooling model, which gives one vector for a prompt and no tokens.
//!
//! Each route reads its body into a [`PoolingJob`]. Starting the job tokenizes its inputs and gives [`Vectors`], which
//! the route writes back in its own format.

mod api;
mod description;
mod finishing;
mod job;
mod pairs;
mod texts;
mod vectors;

pub(crate) use api::answer;
pub use api::read_pooling_job;
pub use description::{Dimensions, Pooler, PoolingTask, ScoreActivation};
pub use job::PoolingJob;
pub use vectors::Vectors;
