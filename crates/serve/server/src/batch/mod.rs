//! Batch files. Each line of the input is a request, and the output gets its result on a line in the same order.

mod check;
mod error;
mod input;
mod job;
mod journal;
mod line;
mod output;
mod progress;
mod remote;
mod result;
mod run;
mod window;
mod worker;

pub use check::{Checked, check};
pub use error::Error;
pub use input::{Input, Lines, Shard};
pub use line::{Endpoint, Entry, Line};
pub use remote::Remote;
pub use run::{Batch, Summary};
pub use worker::Worker;
