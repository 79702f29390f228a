//! A model as a program: a flat list of coarse operations over numbered buffers. Internal to flowrig: nothing here is a
//! stable API.
//!
//! [`Program::lower`] is the only place where the forward pass is written. Devices run its operations, the checkpoint
//! is searched for its parameters, ranks carry out its exchanges, the calibration pass reads its buffers, and the
//! planner adds up its costs. This crate knows nothing of weights, devices or family names.

mod attention;
mod block_indexer;
mod block_tables;
mod builder;
mod calibration;
mod cost;
mod disk_table;
mod ids;
mod latent;
mod layer_inputs;
mod lower;
mod mixers;
mod networks;
mod ngrams;
mod operation;
mod output_norms;
mod parameter;
mod program;
mod recurrences;
mod residual;
mod routing;
mod scan;
mod stream_operation;
#[cfg(test)]
mod tests;
mod wide_norms;

pub use attention::{Attend, Index, KeysAndValues, ProjectHeads, Selection};
pub use block_tables::BlockTables;
pub use calibration::{Piece, Prelude, Tap, Taps};
pub use cost::{AttentionCost, AttentionKind, Cost, LinearCost};
pub use disk_table::{DiskTable, RowIds};
pub use flowrig_spec::OutputGate;
pub use ids::*;
pub use operation::{
    Columns, Convolve, Embed, Exchange, Experts, Form, Gate, Gating, Normalise, Operation, Project, Store, SumSquares,
};
pub use parameter::{Cut, Linear, Mixture, Name, Norm, Vector};
pub use program::{Buffer, PagedCache, Program, Section, StateCache};
pub use scan::{Rule, Scan};
pub use stream_operation::{Compare, Inject, Mix, StreamOperation, Weighting};
