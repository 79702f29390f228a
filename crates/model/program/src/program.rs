//! The program itself, with the buffers and caches that it declares.

use flowrig_spec::{Layout, Rope};

use crate::crop_input::CropInput;
use crate::disk_table::DiskTable;
use crate::drafter::Drafter;
use crate::ids::BufferId;
use crate::operation::{Ids, Operation};
use crate::parameter::{Linear, Mixture, Name, Norm, Vector};

/// What one rank computes in a step, and everything that it needs for that.
#[derive(Clone, Debug)]
pub struct Program {
    /// These operations run on every row of a step.
    pub forward: Vec<Operation>,
    /// These run afterwards, on the rows whose logits are wanted, a bounded number of rows at a time. Only the first
    /// stage of a pipeline has any.
    pub head: Vec<Operation>,
    /// The buffer in which `head` leaves the logits of the whole vocabulary. Only rank 0 has one.
    pub logits: Option<BufferId>,
    /// A model without logits leaves its results in these buffers of the head, from which the host reads them.
    pub outputs: Vec<BufferId>,
    pub drafter: Option<Drafter>,
    pub buffers: Vec<Buffer>,
    /// The host fills these buffers before `forward` runs: each row gets the cosines and then the sines of its
    /// position.
    pub rotations: Vec<(Rope, BufferId)>,
    pub disk_tables: Vec<DiskTable>,
    /// These are in the order of the forward section.
    pub crop_inputs: Vec<CropInput>,
    pub linears: Vec<Linear>,
    pub norms: Vec<Norm>,
    pub vectors: Vec<Vector>,
    pub mixtures: Vec<Mixture>,
    pub paged_caches: Vec<PagedCache>,
    pub state_caches: Vec<StateCache>,
    /// The sliding window, if any, of each block table that a sequence has. All ranks have the same list.
    pub windows: Vec<Option<usize>>,
    /// The size of the whole model's vocabulary, also in a shard.
    pub vocab_size: usize,
    pub layout: Layout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Section {
    Forward,
    Head,
}

/// A matrix of activations in `f32`. A device gives it rows for the most tokens that its section runs at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub section: Section,
    pub columns: usize,
    /// This is one, except between the two layers of experts, where a token has a row for each expert that it chose.
    pub rows_per_token: usize,
}

impl Buffer {
    /// Returns its number of rows, given the most tokens that the forward section and the head each run at once.
    pub fn rows(&self, step_tokens: usize, head_tokens: usize) -> usize {
        self.rows_per_token * if self.section == Section::Head { head_tokens } else { step_tokens }
    }
}

/// The keys and values of an attention sublayer, or the keys of an indexer, which grow with the sequence and are kept
/// in blocks.
///
/// A block holds its positions for all the caches that name the same block table. Any block can serve any table, so
/// blocks have the size of the largest table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PagedCache {
    /// An index into `Program::windows`, and into the block tables of a span.
    pub table: usize,
    pub kv_heads: usize,
    pub key_head_size: usize,
    pub value_head_size: usize,
}

impl PagedCache {
    pub fn values_per_token(&self) -> usize {
        self.kv_heads * (self.key_head_size + self.value_head_size)
    }
}

/// The state of one recurrent sublayer: `len` values in `f32`, which start as zeros and are overwritten by every token.
/// A state slot holds those of all the program's state caches, one after the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateCache {
    /// Where these values start within a slot.
    pub offset: usize,
    pub len: usize,
}

impl Program {
    /// Returns a program that has no operations, buffers, parameters or caches yet.
    pub fn empty(windows: Vec<Option<usize>>, vocab_size: usize, layout: Layout) -> Self {
        Self {
            forward: Vec::new(),
            head: Vec::new(),
            logits: None,
            outputs: Vec::new(),
            drafter: None,
            buffers: Vec::new(),
            rotations: Vec::new(),
            disk_tables: Vec::new(),
            crop_inputs: Vec::new(),
            linears: Vec::new(),
            norms: Vec::new(),
            vectors: Vec::new(),
            mixtures: Vec::new(),
            paged_caches: Vec::new(),
            state_caches: Vec::new(),
            windows,
            vocab_size,
            layout,
        }
    }

    /// Returns the operations of each section, with the kind of the buffers that it writes. The drafter's come last.
    pub fn sections(&self) -> impl Iterator<Item = (&[Operation], Section)> {
        let drafter = self.drafter.iter().flat_map(|Drafter { first, next, head, .. }| {
            [(&first[..], Section::Forward), (&head[..], Section::Head), (&next[..], Section::Forward)]
        });
        [(&self.forward[..], Section::Forward), (&self.head[..], Section::Head)].into_iter().chain(drafter)
    }

    /// Returns the operations of all sections.
    pub fn operations(&self) -> impl Iterator<Item = &Operation> {
        self.sections().flat_map(|(operations, _)| operations)
    }

    /// Returns every operation that a device may be asked to run, including those that an exchange runs for itself.
    pub fn device_operations(&self) -> impl Iterator<Item = &Operation> {
        self.operations().flat_map(Operation::on_device)
    }

    /// Says whether the head has attention, which then reads caches that the forward section has written.
    pub fn attends_in_head(&self) -> bool {
        self.head.iter().any(|operation| matches!(operation, Operation::Attend(_)))
    }

    /// Returns [`Ids::Tokens`], and any other ids that the program's embedding tables take.
    pub fn id_kinds(&self) -> Vec<Ids> {
        let others = self.forward.iter().filter_map(|operation| match operation {
            Operation::Embed(embed) if embed.ids != Ids::Tokens => Some(embed.ids),
            _ => None,
        });
        [Ids::Tokens].into_iter().chain(others).collect()
    }

    /// Says whether the tokens of a crop attend to each other in both directions in any layer.
    pub fn sees_whole_crops(&self) -> bool {
        self.device_operations().any(|operation| matches!(operation, Operation::Attend(own) if own.sees_whole_crops))
    }

    /// Returns the name and the shape in the checkpoint of each parameter that is not a linear layer.
    pub fn small_tensors(&self) -> impl Iterator<Item = (Name, Vec<usize>)> {
        let norms = self.norms.iter().filter(|norm| norm.has_gains).map(|norm| (norm.name, vec![norm.whole_len]));
        norms.chain(self.vectors.iter().map(|vector| (vector.name, vector.shape.clone())))
    }

    /// Returns the number of weights in all linear layers and tables.
    pub fn weight_count(&self) -> usize {
        self.linears.iter().map(|linear| linear.weights_each() * linear.experts.as_ref().map_or(1, Vec::len)).sum()
    }

    /// Returns the number of keys and values that are cached for one token, over all layers.
    pub fn kv_values_per_token(&self) -> usize {
        self.paged_caches.iter().map(PagedCache::values_per_token).sum()
    }

    /// Returns the number of values in a state slot, which is zero if no sublayer is recurrent.
    pub fn state_len(&self) -> usize {
        self.state_caches.last().map_or(0, |last| last.offset + last.len)
    }
}
