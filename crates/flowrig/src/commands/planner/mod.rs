//! `flowrig simulate` and `flowrig plan`

mod inputs;
pub mod plan;
pub mod simulate;

pub(super) use inputs::{read_catalog_text, read_shape, standard_workload};
