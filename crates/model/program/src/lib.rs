//! A model as a program: a flat list of coarse operations over numbered buffers. Internal to flowrig: nothing here is a
//! stable API.
//!
//! [`Program::lower`] is the only place where the forward pass is written. Devices run its operations, the checkpoint
//! is searched for its parameters, ranks carry out its exchanges, the calibration pass reads its buffers, and the
//! planner adds up its costs. This crate knows nothing of weights, devices or family names.

mod block_tables;
mod calibration;
mod cost;
mod crop_input;
mod disk_table;
mod drafter;
mod ids;
mod lower;
mod operation;
mod parameter;
mod program;
mod routing;
#[cfg(test)]
mod tests;
mod tower;

pub use block_tables::BlockTables;
pub use calibration::{Piece, Prelude, Tap, Taps};
pub use cost::{AttentionCost, AttentionKind, Cost, LinearCost};
pub use crop_input::CropInput;
pub use disk_table::{DiskTable, RowIds};
pub use drafter::Drafter;
pub use flowrig_spec::OutputGate;
pub use ids::*;
pub use operation::attention::{Attend, Index, KeysAndValues, ProjectHeads, Selection};
pub use operation::encoder::{Map, Mapping, Pool, Reduction, SelfAttend};
pub use operation::scan::{Rule, Scan};
pub use operation::streams::{Compare, Inject, Mix, StreamOperation, Weighting};
pub use operation::{
    Columns, Convolve, Embed, Exchange, Experts, Form, Gate, Gating, Ids, Normalise, Operation, Project, Store,
    SumSquares,
};
pub use parameter::{Cut, Linear, Mixture, Name, Norm, Vector};
pub use program::{Buffer, PagedCache, Program, Section, StateCache};
pub use tower::{Pass, PassKind, TowerPlan};
