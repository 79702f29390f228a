//! Where a checkpoint keeps its tower's tensors. In a tower's [`Root`], `decoder` is where the tower lies, and `output`
//! is where its merger does.

use super::{PatchLayout, TowerSpec};
use crate::{Role, Root};

/// `flowrig quantize` keeps a tower's tensors as they are, and puts this before their names.
pub const STORED_TOWER: &str = "tower.";
/// The list of deepstack's mergers.
const DEEPSTACK: &str = "deepstack_merger_list";
/// A module that can be clipped has its weights under this, and its bounds beside it.
const UNCLIPPED: &str = ".linear";

/// A module of a clipped layer. Each has bounds of its own, so none can be stacked with another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Module {
    Queries,
    Keys,
    Values,
    AttentionOutput,
    Gate,
    Up,
    Down,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bound {
    InputMin,
    InputMax,
    OutputMin,
    OutputMax,
}

const MODULES: [(Role, &[Module]); 4] = [
    (Role::Qkv, &[Module::Queries, Module::Keys, Module::Values]),
    (Role::AttentionOutput, &[Module::AttentionOutput]),
    (Role::GateUp, &[Module::Gate, Module::Up]),
    (Role::Down, &[Module::Down]),
];

impl Module {
    /// Returns the modules that a layer with this role stacks where it is not clipped.
    pub fn of(role: Role) -> &'static [Self] {
        MODULES.iter().find(|(own, _)| *own == role).map_or(&[], |(_, modules)| modules)
    }
}

impl TowerSpec {
    /// Returns what the names of a parameter start with. A merger's `layer` is its place in deepstack.
    pub fn prefix(&self, root: &Root, layer: Option<usize>, role: Role) -> String {
        use Role::*;
        match (layer, matches!(role, MergerNorm | MergerInner | MergerOutput)) {
            (None, false) => root.decoder.into(),
            (None, true) => root.output.into(),
            (Some(layer), false) => format!("{}{}.{layer}.", root.decoder, self.stack.names.layers[0]),
            (Some(place), true) => format!("{}{DEEPSTACK}.{place}.", root.decoder),
        }
    }

    /// Returns the rest of a tensor's name, or of the names of the modules that a linear layer stacks.
    pub fn names(&self, role: Role) -> Vec<String> {
        let names = self.stack.names;
        let name_of = |module: Module| {
            let mut all = MODULES.iter().flat_map(|(role, modules)| modules.iter().zip(names.of(*role)));
            *all.find(|(own, _)| **own == module).expect("a clipped tower names each module").1
        };
        match role {
            Role::Clipped(module) => vec![name_of(module).into()],
            Role::Bound(module, bound) => {
                let tensor = ["input_min", "input_max", "output_min", "output_max"][bound as usize];
                vec![format!("{}.{tensor}", name_of(module).trim_end_matches(UNCLIPPED))]
            }
            _ => names.of(role).iter().map(|&name| name.into()).collect(),
        }
    }

    /// Returns the shape of the patches' embedding in the checkpoint, if that is a convolution's kernel.
    pub fn kernel_shape(&self) -> Option<Vec<usize>> {
        let is_convolution = self.patches.layout != PatchLayout::Pixels;
        is_convolution.then(|| [vec![self.stack.hidden_size], self.patches.shape()].concat())
    }
}
