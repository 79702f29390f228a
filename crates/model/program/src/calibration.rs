//! Programs for the calibration pass of `flowrig quantize`, which loads one sublayer at a time and reads the inputs of
//! its linear layers.
//!
//! They come from the same lowering as the whole model, so they cannot drift from what is served.

use flowrig_spec::{Body, ModelSpec};

use crate::builder::{Builder, Purpose};
use crate::ids::{BufferId, LinearId, NormId};
use crate::operation::Operation;
use crate::program::Program;
use crate::residual::Source;

/// A piece of a model that can run by itself.
#[derive(Clone, Copy, Debug)]
pub enum Piece {
    Embeddings,
    Sublayer(usize),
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
        let residual = builder.hidden(Purpose::Residual);
        let mut taps = Taps { residual, inputs: Vec::new(), scores: None };
        let result = match piece {
            Piece::Embeddings => {
                builder.embed();
                None
            }
            Piece::FinalNorm => Some(Source { buffer: residual, norm: Some(builder.final_norm()) }),
            Piece::Sublayer(index) => {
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
    /// Taps the input of each operation of `program` that has a linear layer.
    fn follow(&mut self, program: &Program) {
        for (after, operation) in program.forward.iter().enumerate() {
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
