//! The two commands of the planner, `flowrig simulate` and `flowrig plan`, and the inputs that they share.

mod inputs;
pub mod plan;
pub mod simulate;

pub(super) use inputs::{read_catalog_text, read_shape, standard_workload};
