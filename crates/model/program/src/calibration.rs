//! Programs for the calibration pass of `flowrig quantize`, which loads one sublayer at a time and reads the inputs of
//! its linear layers.
//!
//! They come from the same lowering as the whole model, so they cannot drift from what is served.

use flowrig_spec::{Body, ModelSpec, Sublayer};

use crate::ids::{BufferId, LinearId, NormId};
use crate::lower::builder::Builder;
use crate::lower::residual::Source;
use crate::operation::Operation;
use crate::program::Program;

/// A piece of a model that can run by itself.
#[derive(Clone, Copy, Debug)]
pub enum Piece {
    Embeddings,
    /// Only the sublayer's own parameters and operations, which may lack something that an earlier sublayer leaves.
    Sublayer(usize),
    /// The sublayer after its [`Prelude`], if it needs one.
    WithPrelude(usize),
    /// The first layer of one expert of a sublayer, on rows that were routed there.
    Expert {
        sublayer: usize,
        expert: usize,
    },
    FinalNorm,
}

/// What the calibration pass writes and reads of a piece's program.
#[derive(Clone, Debug)]
pub struct Taps {
    /// The residual stream, which the program reads and updates.
    pub residual: BufferId,
    /// The inputs of the piece's linear layers, in the order in which they run. For an expert there is only the input
    /// of its second layer, and for the final norm only that of the output layer.
    pub inputs: Vec<Tap>,
    /// The router's scores, if the piece has a mixture of experts.
    pub scores: Option<Tap>,
    pub prelude: Option<Prelude>,
}

/// The first operations of a piece, if they repeat what the model has computed before and the piece needs: a shared
/// cache, or its layer's input.
#[derive(Clone, Copy, Debug)]
pub struct Prelude {
    pub operations: usize,
    /// They take the residual stream as it was before this sublayer.
    pub sublayer: usize,
}

impl Prelude {
    /// Returns the sublayer whose input the prelude of a sublayer takes, or `None` if that needs no prelude.
    pub fn source(spec: &ModelSpec, sublayer: usize) -> Option<usize> {
        match &spec.sublayers[sublayer] {
            Sublayer { body: Body::LayerInput(_), .. } => Some(0),
            other => spec.attention_index(other.earlier_layer()?),
        }
    }
}

/// Some values that exist at one point of a piece's program.
#[derive(Clone, Debug)]
pub struct Tap {
    /// The buffer holds them once this many operations have run. A later operation may overwrite it.
    pub after: usize,
    pub buffer: BufferId,
    /// Operations apply their input's norm without keeping the result, so the pass has to apply it too.
    pub norm: Option<NormId>,
    /// The linear layers that take these values.
    pub readers: Vec<LinearId>,
}

impl Program {
    /// Returns a program whose forward section computes only `piece`, with a single block table. Its linear layers are
    /// whole, but their cuts say how ranks would share them out.
    pub fn lower_piece(spec: &ModelSpec, piece: Piece) -> (Self, Taps) {
        let shard = spec.whole();
        let mut builder = Builder::new(spec, &shard);
        builder.program.windows = vec![None];
        builder.tables.values_mut().for_each(|table| *table = 0);
        let residual = builder.residual();
        let mut taps = Taps { residual, inputs: Vec::new(), scores: None, prelude: None };
        if let Piece::WithPrelude(index) = piece
            && let Some(sublayer) = Prelude::source(spec, index)
        {
            match spec.sublayers[index] {
                Sublayer { layer, body: Body::LayerInput(_), .. } => builder.layer_inputs(layer..layer + 1),
                _ => _ = builder.open(sublayer, &shard.shares[sublayer].1),
            }
            taps.prelude = Some(Prelude { operations: builder.program.forward.len(), sublayer });
        }
        let result = match piece {
            Piece::Embeddings => {
                builder.embed();
                None
            }
            Piece::FinalNorm => Some(builder.final_source()),
            Piece::Sublayer(index) | Piece::WithPrelude(index) => {
                if let Some(closing) = builder.open(index, &shard.shares[index].1) {
                    builder.close(closing, false);
                }
                taps.follow(&builder.program);
                None
            }
            Piece::Expert { sublayer, expert } => {
                let Body::Experts(mixture) = &spec.sublayers[sublayer].body else { panic!("it has no experts") };
                builder.layer = Some(spec.sublayers[sublayer].layer);
                Some(Source { buffer: builder.single_expert(mixture, expert), norm: None })
            }
        };
        let after = builder.program.forward.len();
        taps.inputs.extend(result.map(|Source { buffer, norm }| Tap { after, buffer, norm, readers: Vec::new() }));
        (builder.program, taps)
    }
}

impl Taps {
    /// Taps the input of each operation of `program` that has a linear layer, after any prelude.
    fn follow(&mut self, program: &Program) {
        let first = self.prelude.map_or(0, |prelude| prelude.operations);
        for (after, operation) in program.forward.iter().enumerate().skip(first) {
            let (buffer, norm, linear) = match operation {
                Operation::Project(project) => (project.input, project.norm, project.linear),
                Operation::Experts(experts) => {
                    self.scores = Some(Tap { after, buffer: experts.scores, norm: None, readers: Vec::new() });
                    (experts.input, experts.norm, program.mixtures[experts.mixture].gate_up)
                }
                _ => continue,
            };
            // A buffer may hold other values by now, but a norm is only ever applied to the same ones.
            match self.inputs.iter_mut().find(|tap| norm.is_some() && tap.norm == norm) {
                Some(tap) => tap.readers.push(linear),
                None => self.inputs.push(Tap { after, buffer, norm, readers: vec![linear] }),
            }
        }
    }
}
