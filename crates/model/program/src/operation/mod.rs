//! The operations that programs are made of. They are coarse and fused, so that a device needs no optimising compiler.
//!
//! An operation works on the rows of a batch, and leaves all other rows of its output as they are. Its input and its
//! output are different buffers unless it says otherwise. Each result for a row must be the same bits whatever other
//! rows there are.

pub(crate) mod attention;
pub(crate) mod encoder;
pub(crate) mod scan;
pub(crate) mod streams;

use crate::ids::{BufferId, LinearId, MixtureId, NormId, StateCacheId, VectorId};
use crate::operation::attention::{Attend, Index, ProjectHeads};
use crate::operation::encoder::{Map, Pool, SelfAttend};
use crate::operation::scan::Scan;
use crate::operation::streams::StreamOperation;

#[derive(Clone, Debug, PartialEq)]
pub enum Operation {
    Embed(Embed),
    Project(Project),
    Normalise(Normalise),
    SumSquares(SumSquares),
    Attend(Attend),
    SelfAttend(SelfAttend),
    Index(Index),
    ProjectHeads(ProjectHeads),
    Convolve(Convolve),
    Scan(Scan),
    Gate(Gate),
    Map(Map),
    Pool(Pool),
    Experts(Experts),
    Streams(StreamOperation),
    /// Copies the batch's selected rows of `input`, which belongs to the section that ran before, to the batch's rows
    /// of `output`.
    Select {
        input: BufferId,
        output: BufferId,
    },
    /// The ranks carry this out, so it is never passed to a device.
    Exchange(Exchange),
}

impl Operation {
    /// Returns what a device runs for this: the operation itself, or whatever an exchange runs for itself.
    pub fn on_device(&self) -> &[Self] {
        match self {
            Self::Exchange(Exchange::SpreadExperts { operations, .. }) => &operations[..],
            Self::Exchange(_) => &[],
            _ => std::slice::from_ref(self),
        }
    }
}

/// Says whether a result replaces the rows of its output or is added to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Store {
    Overwrite,
    Add,
}

/// The columns of a buffer from `first` on, so that one projection can serve several operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Columns {
    pub buffer: BufferId,
    pub first: usize,
}

/// Stores each token's weight row of `table`, times `scale`, in `output`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Embed {
    pub table: LinearId,
    pub ids: Ids,
    /// The token of the table's first weight row. A token that another rank holds gives zeros.
    pub first_token: u32,
    pub scale: f32,
    pub output: BufferId,
    pub store: Store,
}

/// What of a token chooses its weight row in an embedding table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ids {
    Tokens,
    Positions,
    /// RoBERTa counts positions on from the id of its padding token, and gives any such token that id as its position.
    /// A span has to be a whole text.
    PositionsAfter(u32),
    /// This is zero in the first text of a pair, and one in the second.
    Types,
}

/// Normalises `input` if there is a norm, and applies a linear layer with its bias and its activation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Project {
    pub input: BufferId,
    pub norm: Option<NormId>,
    pub linear: LinearId,
    pub output: BufferId,
    pub store: Store,
}

/// Normalises `len` columns of `input`, and stores them in as many of `output`, whose other columns stay as they are.
/// The two are in different buffers, or else they are the same columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalise {
    pub input: Columns,
    pub len: usize,
    /// Each run of this many columns has a root mean square of its own. It divides `len`, and the norm's length.
    pub group_len: usize,
    /// Column `c` takes gain `c % norm.len`, so groups may share their gains.
    pub norm: NormId,
    /// Whether the mean of the columns is subtracted first, as in a LayerNorm. They are then one group, have no
    /// `mean_square` or `factor`, and overwrite the output.
    pub is_centred: bool,
    /// A centred norm may have a bias for each column, which is added after the gains.
    pub bias: Option<VectorId>,
    /// If ranks share out the columns of a single group, this column of a third buffer has their mean square.
    pub mean_square: Option<Columns>,
    pub output: Columns,
    pub store: Store,
    /// The one value of this vector multiplies the columns of the output, after the result has been stored there.
    pub factor: Option<VectorId>,
}

impl Normalise {
    /// Normalises the first `len` columns as one group.
    pub fn of_rows(input: BufferId, norm: NormId, len: usize, output: BufferId, store: Store) -> Self {
        let [input, output] = [input, output].map(|buffer| Columns { buffer, first: 0 });
        Self {
            input,
            len,
            group_len: len,
            norm,
            is_centred: false,
            bias: None,
            mean_square: None,
            output,
            store,
            factor: None,
        }
    }
}

/// Writes `scale` times the sum of the squares of `len` columns of `input` to one column of `output`, whose other
/// columns stay as they are. This is a rank's term of a [`Normalise::mean_square`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SumSquares {
    pub input: Columns,
    pub len: usize,
    pub scale: f32,
    pub output: Columns,
}

/// Computes a short convolution, in which each channel has a filter: a bias plus a weighted sum over `width` of the
/// last positions. It reads and writes the state slots that each span names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Convolve {
    pub form: Form,
    pub input: BufferId,
    /// These are `width` weights for each channel, with that of the oldest position first.
    pub filters: VectorId,
    pub bias: Option<VectorId>,
    /// The number of positions in a filter, which is at least two.
    pub width: usize,
    /// The state is the filters' inputs at the last [`Convolve::reach`] positions: all channels of the oldest, then of
    /// the next.
    pub state: StateCacheId,
    pub output: BufferId,
}

/// What surrounds the filters of a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// A channel becomes `output_gate * filter(input_gate * value)`. A row of the input holds the input gates, the
    /// output gates and the values, each as wide as the output.
    Gated,
    /// A channel becomes `silu(filter(value))`. A row of the input starts with the values.
    Activated,
    /// The same is added to the output, and a filter's positions lie this far apart.
    Dilated(usize),
}

impl Form {
    pub fn dilation(self) -> usize {
        if let Self::Dilated(dilation) = self { dilation } else { 1 }
    }

    pub fn store(self) -> Store {
        if let Self::Dilated(_) = self { Store::Add } else { Store::Overwrite }
    }
}

impl Convolve {
    /// Returns how many positions a filter reaches back.
    pub fn reach(&self) -> usize {
        (self.width - 1) * self.form.dilation()
    }
}

/// Combines column `c` of `values`, in place, with column `c / columns_per_gate` of `gates`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gate {
    /// These are in another buffer than `values`.
    pub gates: Columns,
    /// This is one after attention. In a shared expert, all columns have the same gate.
    pub columns_per_gate: usize,
    pub values: BufferId,
    pub function: Gating,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gating {
    /// A value becomes `value * sigmoid(gate)`.
    Sigmoid,
    /// A value becomes `gelu(value) * gate`, in GELU's approximation by `tanh`. Each value has a gate of its own.
    Gelu,
}

/// Routes each row by its `scores`, and sums the weighted outputs of those of its experts that this rank holds.
///
/// The output is as wide as the input. It may be the same buffer if the sum is added to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    pub input: BufferId,
    pub norm: Option<NormId>,
    /// A row starts with a score for each expert of the model. Further columns may follow. None is changed.
    pub scores: BufferId,
    pub mixture: MixtureId,
    /// The device may keep the activations between the experts' two layers here, in any order.
    pub inner: BufferId,
    pub output: BufferId,
    pub store: Store,
}

/// A point at which ranks pass rows to each other. All the ranks of a stage reach the same exchanges in the same order.
#[derive(Clone, Debug, PartialEq)]
pub enum Exchange {
    /// Starts to sum `term` over the ranks of the stage, after which that buffer holds nothing of use.
    StartSum {
        term: BufferId,
        /// Whether each rank needs the sum only for its own share of the rows (a reduce-scatter), and not for all.
        scatters: bool,
    },
    /// Waits for the oldest sum that was started, adds its terms in the order of their ranks, and stores the result.
    FinishSum { output: BufferId, store: Store },
    /// Adds the outputs of experts that are spread over the stage's ranks to their input.
    SpreadExperts {
        /// The router's [`Project`], and the [`Experts`] that give this rank's term of the sum. Ranks may run them on
        /// all rows and sum the terms, or route a share of the rows each and send those to their experts.
        operations: Box<[Operation; 2]>,
        /// The part of the stage that holds each expert.
        owners: Vec<usize>,
    },
    /// Passes all rows of the step to the next stage, or from the last stage back to the first. The buffer holds
    /// nothing of use afterwards.
    Send(BufferId),
    /// Receives the rows that the stage before has sent.
    Receive(BufferId),
    /// Joins the logits of each rank's tokens into `all`, which only rank 0 has.
    GatherLogits { own: BufferId, all: Option<BufferId> },
}
