//! The parameters that a program declares: what each is called, its shape in the checkpoint, and what a rank keeps of
//! it.

use std::ops::Range;

use flowrig_quant::Activation;
use flowrig_spec::{Role, Routing};

use crate::ids::{LinearId, VectorId};

/// Identifies a parameter within a model, whatever the checkpoint calls it and whichever rank holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name {
    /// This is `None` for what lies outside the layers, such as the embedding table and the final norm.
    pub layer: Option<usize>,
    pub role: Role,
    /// Whether it is the bias of the LayerNorm with this role, and not its gains.
    pub is_bias: bool,
    /// Whether it belongs to a drafter, which numbers its layers from zero.
    pub is_drafter: bool,
}

impl Name {
    pub const fn new(layer: Option<usize>, role: Role) -> Self {
        Self { layer, role, is_bias: false, is_drafter: false }
    }

    /// Whether it is one of the two matrices with a weight row for each token.
    pub fn is_table(self) -> bool {
        matches!(self.role, Role::Embeddings | Role::Output)
    }
}

/// A linear layer or an embedding table, or the same layer of several experts.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    pub name: Name,
    /// The number of inputs in the checkpoint.
    pub whole_inputs: usize,
    /// The number of weight rows of each module that the checkpoint's layer stacks, such as queries, keys and values.
    pub modules: Vec<usize>,
    pub activation: Activation,
    pub has_bias: bool,
    /// In a mixture, these are the experts that this rank holds, in rising order.
    pub experts: Option<Vec<usize>>,
    pub cut: Cut,
}

/// What a rank keeps of a linear layer. As in Megatron-LM, a sublayer's first linear layer is cut by its outputs and
/// its second by its inputs, so that the sublayer ends in one sum over the ranks.
#[derive(Clone, Debug, PartialEq)]
pub enum Cut {
    Whole,
    Outputs(Vec<Range<usize>>),
    /// The rank keeps a range of the inputs. Only the first of the ranks whose products are summed keeps the bias.
    Inputs {
        kept: Range<usize>,
        keeps_bias: bool,
    },
    /// The rank keeps the outputs that go to the `kept` inputs of the next layer, and to nothing else. If that layer
    /// stores its inputs in an order of its own, the two are cut in that order, so that it keeps its quantized codes.
    Feeds {
        next: LinearId,
        kept: Range<usize>,
    },
}

impl Linear {
    pub fn whole_outputs(&self) -> usize {
        self.modules.iter().sum::<usize>() / self.activation.rows_per_output()
    }

    /// Returns those of its role's module `names` that this layer has. Attention may lack those of values and keys.
    pub fn used_modules<'a>(&self, names: &'a [&'a str]) -> &'a [&'a str] {
        &names[..names.len().min(self.modules.len())]
    }

    /// Returns the weight rows of each module in a checkpoint that has only `count`, since it joins neighbours. The
    /// last takes what is left over.
    pub fn rows_of_modules(&self, count: usize) -> Vec<usize> {
        let each = self.modules.len() / count;
        let (first, last) = self.modules.split_at(each * (count - 1));
        first.chunks(each).chain([last]).map(|joined| joined.iter().sum()).collect()
    }

    /// Returns the number of inputs on this rank.
    pub fn inputs(&self) -> usize {
        if let Cut::Inputs { kept, .. } = &self.cut { kept.len() } else { self.whole_inputs }
    }

    /// Returns the number of outputs on this rank.
    pub fn outputs(&self) -> usize {
        match &self.cut {
            Cut::Whole | Cut::Inputs { .. } => self.whole_outputs(),
            Cut::Outputs(kept) => kept.iter().map(Range::len).sum(),
            Cut::Feeds { kept, .. } => kept.len(),
        }
    }

    /// Returns the number of weights on this rank, for one expert if there are several.
    pub fn weights_each(&self) -> usize {
        self.inputs() * self.outputs() * self.activation.rows_per_output()
    }
}

/// A root-mean-square norm over `len` channels. Its gains are `(stored + offset) * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub name: Name,
    pub len: usize,
    /// The checkpoint has `whole_len` gains, of which this rank keeps `len` from `first` on.
    pub whole_len: usize,
    pub first: usize,
    /// Whether the checkpoint stores gains for it. If not, all its gains are `scale`.
    pub has_gains: bool,
    pub offset: f32,
    pub scale: f32,
    pub epsilon: f32,
}

/// Any other small tensor, which is served in `f32`.
#[derive(Clone, Debug, PartialEq)]
pub struct Vector {
    pub name: Name,
    pub shape: Vec<usize>,
    /// The values that this rank keeps, counted through the whole tensor.
    pub kept: Vec<Range<usize>>,
}

/// The experts of one sublayer.
#[derive(Clone, Debug, PartialEq)]
pub struct Mixture {
    pub layer: usize,
    pub routing: Routing,
    /// Each of these has a value for each expert of the model, if the routing has it.
    pub choice_bias: Option<VectorId>,
    pub expert_scales: Option<VectorId>,
    pub gate_up: LinearId,
    pub down: LinearId,
    /// Whether this rank reports how many rows its experts get. Ranks that hold parts of the same expert all see the
    /// same rows, so only the first of them does.
    pub is_counted: bool,
}
