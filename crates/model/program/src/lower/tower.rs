//! Lowers a vision tower. Its layers are lowered as any others, between an embedding of patches and the mergers.

use flowrig_spec::{Merger, MergerNorm, Merging, Role, TowerSpec};

use crate::ids::BufferId;
use crate::lower::builder::{Builder, Purpose};
use crate::lower::residual::Source;
use crate::operation::encoder::{Map, Mapping, Pool, Reduction};
use crate::operation::streams::{Inject, StreamOperation};
use crate::operation::{Columns, Operation, Project, Store};
use crate::parameter::Linear;
use crate::program::{Program, Section};
use crate::tower::{Pass, PassKind, TowerPlan};

impl Program {
    /// Returns the program of a whole tower, which is never shared out between ranks.
    pub fn lower_tower(tower: &TowerSpec) -> (Self, TowerPlan) {
        let shard = tower.stack.whole();
        let mut builder = Builder::new(&tower.stack, &shard);
        builder.program.windows.clear();
        let residual = builder.residual();
        let mut plan = TowerPlan {
            patches: builder.embed_patches(tower),
            positions: tower.positions.map(|_| residual),
            rotations: tower.rope.map(|_| builder.own_buffer(tower.head_size())),
            passes: vec![Pass { kind: PassKind::Patches, operations: 0..builder.program.forward.len() }],
        };
        for (index, share) in &shard.shares {
            let first = builder.program.forward.len();
            let lower = |builder: &mut Builder| {
                let closing = builder.open(*index, share).expect("a tower has attention and dense networks");
                builder.close(closing, false);
            };
            if tower.is_clipped {
                builder.clipped(lower)
            } else {
                lower(&mut builder)
            }
            let layer = tower.stack.sublayers[*index].layer;
            let is_windowed = tower.windows.as_ref().is_some_and(|windows| !windows.full_layers.contains(&layer));
            plan.follow(&mut builder.program.forward, first, is_windowed);
            if let Some(place) = tower.deepstack.iter().position(|own| *own == layer).filter(|_| builder.ends_layer) {
                plan.passes.push(builder.merger(tower, Some(place)));
            }
        }
        builder.layer = None;
        if tower.has_final_norm {
            let first = builder.program.forward.len();
            builder.normalise(Role::FinalNorm, residual, residual);
            plan.follow(&mut builder.program.forward, first, false);
        }
        plan.passes.push(builder.merger(tower, None));
        (builder.finish(), plan)
    }
}

impl TowerPlan {
    /// Adds the operations from the `first` on to the passes, and gives any attention among them its rotations.
    fn follow(&mut self, forward: &mut [Operation], first: usize, is_windowed: bool) {
        for (index, operation) in forward.iter_mut().enumerate().skip(first) {
            let operations = index..index + 1;
            match (operation, self.passes.last_mut()) {
                (Operation::SelfAttend(attend), _) => {
                    attend.rotations = self.rotations;
                    self.passes.push(Pass { kind: PassKind::Attention { is_windowed }, operations });
                }
                (_, Some(last @ Pass { kind: PassKind::Patches, .. })) => last.operations.end = operations.end,
                _ => self.passes.push(Pass { kind: PassKind::Patches, operations }),
            }
        }
    }
}

impl Builder<'_> {
    /// Adds the patches' embeddings to those of their positions, and returns the buffer of their values.
    fn embed_patches(&mut self, TowerSpec { patches, positions, .. }: &TowerSpec) -> BufferId {
        let input = self.own_buffer(patches.value_count());
        let whole = self.plain(Role::PatchEmbedding, patches.value_count(), &[self.spec.hidden_size], patches.has_bias);
        let linear = self.linear(whole);
        let output = self.residual();
        let store = if positions.is_some() { Store::Add } else { Store::Overwrite };
        if !patches.has_norms {
            self.emit(Operation::Project(Project { input, norm: None, linear, output, store }));
            return input;
        }
        self.normalise(Role::PatchInputNorm, input, input);
        let buffer = self.project(Source { buffer: input, norm: None }, linear, Purpose::Unnormalised);
        self.normalise(Role::PatchOutputNorm, buffer, buffer);
        let add = Inject { input: Columns { buffer, first: 0 }, scores: None, output, store };
        self.emit(Operation::Streams(StreamOperation::Inject(add)));
        input
    }

    /// Lowers the main merger, or the one that has this place in deepstack.
    fn merger(&mut self, tower: &TowerSpec, deepstack: Option<usize>) -> Pass {
        let Merger { activation, has_bias, output_size, .. } = tower.merger;
        let residual = self.residual();
        let first = self.program.head.len();
        self.section = Section::Head;
        self.layer = deepstack;
        let mut source = self.merge(tower, residual);
        if deepstack.is_some() {
            self.normalise(Role::MergerNorm, source.buffer, source.buffer);
        }
        let width = self.program.buffers[source.buffer].columns;
        if let Some(activation) = activation {
            let inner = self.linear(Linear { activation, ..self.plain(Role::MergerInner, width, &[width], has_bias) });
            source = Source { buffer: self.project(source, inner, Purpose::Inner), norm: None };
        }
        let last = self.linear(self.plain(Role::MergerOutput, width, &[output_size], has_bias));
        let output = self.project(source, last, Purpose::BodyOutput);
        self.program.outputs = vec![output];
        self.section = Section::Forward;
        let part = deepstack.map_or(0, |place| place + 1);
        Pass { kind: PassKind::Merger { part, output }, operations: first..self.program.head.len() }
    }

    /// Makes one row from the patches of each token.
    fn merge(&mut self, tower: &TowerSpec, input: BufferId) -> Source {
        let Merger { merging, norm, .. } = tower.merger;
        let (reduction, len) = match merging {
            Merging::Join => (Reduction::Join, self.spec.hidden_size * tower.patches_per_token()),
            _ => (Reduction::Mean, self.spec.hidden_size),
        };
        let buffer = self.buffer(Purpose::MixerOutput, len);
        self.emit(Operation::Pool(Pool { input, reduction, output: buffer }));
        if merging == (Merging::ScaledMean { is_standardised: true }) {
            let [means, scales] =
                [Role::MergerMeans, Role::MergerScales].map(|role| self.vector(role, &[len], Some(0..len)));
            let function = Mapping::Standardise { factor: (len as f32).sqrt(), means, scales };
            let columns = Columns { buffer, first: 0 };
            self.emit(Operation::Map(Map { input: columns, len, function, output: columns }));
        }
        let norm = norm.map(|kind| {
            let id = self.norm(Role::MergerNorm, len);
            let norm = &mut self.program.norms[id];
            match kind {
                MergerNorm::OffsetRms => norm.offset = 1.0,
                MergerNorm::RmsWithoutGains { epsilon } => (norm.has_gains, norm.epsilon) = (false, epsilon),
            }
            // The norm cancels the mean's factor, provided that its epsilon is scaled to match.
            if merging == (Merging::ScaledMean { is_standardised: false }) {
                norm.epsilon /= len as f32;
            }
            id
        });
        Source { buffer, norm }
    }
}
