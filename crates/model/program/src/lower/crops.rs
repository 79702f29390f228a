//! Declares where the rows of crops enter the residual stream.

use crate::crop_input::CropInput;
use crate::ids::BufferId;
use crate::lower::builder::{Builder, Purpose};
use crate::operation::streams::{Inject, StreamOperation};
use crate::operation::{Columns, Operation, Store};
use crate::program::Section;

impl Builder<'_> {
    fn crop_input(&mut self, part: usize, buffer: BufferId, addition: Option<Operation>) {
        let after = self.program.forward.len();
        let scale = self.spec.residual_scale.recip();
        self.program.crop_inputs.push(CropInput { after, part, scale, buffer, addition });
    }

    /// Lets crops overwrite the finished `embeddings`, so they are neither scaled nor normalised as those are.
    pub fn replace_embeddings(&mut self, embeddings: BufferId) {
        self.crop_input(0, embeddings, None);
    }

    /// Adds the crops' DeepStack rows, if the sublayer that has just been lowered ends a layer that takes some. Only an
    /// excerpt of a model has such a layer in its head.
    pub fn add_deepstack(&mut self) {
        let takes_rows = |layer: &usize| self.ends_layer && *layer < self.spec.crops.deepstack_layers;
        let Some(layer) = self.layer.filter(takes_rows).filter(|_| self.section == Section::Forward) else { return };
        let buffer = self.hidden(Purpose::Unnormalised);
        let input = Columns { buffer, first: 0 };
        let inject = Inject { input, scores: None, output: self.residual(), store: Store::Add };
        self.crop_input(1 + layer, buffer, Some(Operation::Streams(StreamOperation::Inject(inject))));
    }
}
