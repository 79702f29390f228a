//! A program together with its parameters, which are still in their files.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use flowrig_checkpoint::Tensor;
use flowrig_program::{Cut, DiskTable, Linear, LinearId, Name, NormId, Piece, Program, Taps, VectorId};
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_spec::{ModelSpec, Role, Shard};

use crate::disk_table::TableFiles;
use crate::drafter::FoundDrafter;
use crate::linear::LinearWeights;
use crate::{converted, latent, mamba};

/// A slight error in a router's scores can send a token to another expert, and one in an indexer's can make it attend
/// to another position. No later layer averages out those of a pooler, and every token gets those of its type. All
/// these layers are tiny, so they are always served in `f32`.
fn is_tiny(role: Role) -> bool {
    matches!(role, Role::Router | Role::IndexerInput | Role::PositionEmbeddings | Role::TypeEmbeddings | Role::Head(_))
}

/// The weights of one linear layer, or of that layer in each of some experts.
pub(crate) type Layers<'a> = Vec<Arc<LinearWeights<'a>>>;

/// All that was found in a checkpoint, before any cut.
#[derive(Clone)]
pub(crate) struct Found<'a> {
    /// The spec with `tied_embeddings` as the checkpoint has it, which is not always what its config says.
    pub spec: ModelSpec,
    pub linears: HashMap<Name, Layers<'a>>,
    pub tensors: HashMap<Name, Tensor<'a>>,
    /// The stored channel for each of a head's own in the queries and the keys, if a tower has them in another order.
    pub head_order: Option<Vec<usize>>,
    pub disk_tables: HashMap<Name, TableFiles>,
    pub unused: Vec<&'a str>,
    pub drafter: Option<FoundDrafter>,
}

/// A program with its parameters. [`Weights::find`] gives those of a whole model.
#[derive(Clone)]
pub struct Weights<'a> {
    /// The spec of the whole model.
    pub spec: &'a ModelSpec,
    /// This is `None` unless the weights were cut for a rank.
    pub shard: Option<&'a Shard>,
    pub program: Arc<Program>,
    /// These are the weights of the program's linear layers, in the same order.
    pub(crate) linears: Vec<Layers<'a>>,
    pub(crate) found: Arc<Found<'a>>,
}

impl<'a> Weights<'a> {
    /// Gives `program` its share of what was found. Nothing is read here.
    pub(crate) fn bind(spec: &'a ModelSpec, found: Arc<Found<'a>>, program: Program) -> Self {
        let whole = |linear: &Linear| {
            let all = &found.linears[&linear.name];
            linear
                .experts
                .as_ref()
                .map_or_else(|| all.clone(), |held| held.iter().map(|&one| all[one].clone()).collect())
        };
        let mut linears = Vec::from_iter(program.linears.iter().map(whole));
        let is_fed =
            |id| program.linears.iter().any(|first| matches!(first.cut, Cut::Feeds { next, .. } if next == id));
        for (id, linear) in program.linears.iter().enumerate() {
            for expert in 0..linears[id].len() {
                let whole = Arc::clone(&linears[id][expert]);
                linears[id][expert] = Arc::new(match &linear.cut {
                    Cut::Whole => continue,
                    Cut::Outputs(kept) => whole.keep_outputs(kept.iter().cloned().flatten()),
                    Cut::Feeds { next, kept } => whole.keep_outputs(linears[*next][expert].stored_inputs(kept.clone())),
                    Cut::Inputs { kept, keeps_bias } if is_fed(id) => {
                        whole.keep_stored_inputs(kept.clone(), *keeps_bias)
                    }
                    Cut::Inputs { kept, keeps_bias } => whole.keep_inputs(kept.clone(), *keeps_bias),
                });
            }
        }
        Self { spec, shard: None, program: program.into(), linears, found }
    }

    /// Returns the program and the weights of the rank that holds `shard`.
    pub fn cut(self, shard: &'a Shard) -> Self {
        let program = Program::lower(&self.found.spec, shard);
        Self { shard: Some(shard), ..Self::bind(self.spec, self.found, program) }
    }

    /// Returns the program and the weights of one piece of the model, for the calibration pass.
    pub fn piece(&self, piece: Piece) -> (Self, Taps) {
        let (program, taps) = Program::lower_piece(&self.found.spec, piece);
        (Self::bind(self.spec, Arc::clone(&self.found), program), taps)
    }

    /// Returns the weights of a linear layer of the program, or those of the first of its experts.
    pub fn linear(&self, id: LinearId) -> &LinearWeights<'a> {
        &self.linears[id][0]
    }

    /// Returns the weights of a linear layer for each expert that is held, or just once if it belongs to no mixture.
    pub fn experts(&self, id: LinearId) -> impl ExactSizeIterator<Item = &LinearWeights<'a>> + Clone {
        self.linears[id].iter().map(Arc::as_ref)
    }

    /// Returns the format that a linear layer is served in, if the settings ask for `wanted`.
    pub fn served_format(&self, id: LinearId, wanted: Option<WeightFormat>) -> WeightFormat {
        match is_tiny(self.program.linears[id].name.role) {
            true => WeightFormat::Float(FloatFormat::F32),
            false => self.linear(id).format(wanted),
        }
    }

    /// Reads the values of a norm or of another small tensor as the checkpoint has them, but in the model's order.
    pub fn stored_values(&self, name: Name) -> io::Result<Vec<f32>> {
        let drafter = self.found.drafter.as_ref().filter(|_| name.is_drafter);
        if let (Role::DraftTokens, Some(drafter)) = (name.role, drafter) {
            return Ok(drafter.token_ids.clone());
        }
        let spec = drafter.map_or(self.spec, |drafter| &drafter.stack);
        let mut values = self.found.tensors[&name].to_vec()?;
        if let (Role::QueryNorm | Role::KeyNorm, Some(order)) = (name.role, &self.found.head_order) {
            values = order.iter().map(|&channel| values[channel]).collect();
        }
        converted::restore(spec, name, &mut values)?;
        mamba::sort(spec, name, &mut values);
        Ok(latent::sort_values(spec, name, values))
    }

    pub fn gains(&self, id: NormId) -> io::Result<Vec<f32>> {
        let norm = &self.program.norms[id];
        if !norm.has_gains {
            return Ok(vec![norm.scale; norm.len]);
        }
        let kept = self.stored_values(norm.name)?.into_iter().skip(norm.first).take(norm.len);
        Ok(kept.map(|gain| (gain + norm.offset) * norm.scale).collect())
    }

    pub fn vector(&self, id: VectorId) -> io::Result<Vec<f32>> {
        let vector = &self.program.vectors[id];
        let values = self.stored_values(vector.name)?;
        Ok(vector.kept.iter().flat_map(|kept| &values[kept.clone()]).copied().collect())
    }

    /// Reads all of the program's vectors.
    pub fn vectors(&self) -> io::Result<Vec<Vec<f32>>> {
        (0..self.program.vectors.len()).map(|id| self.vector(id)).collect()
    }

    pub fn table_files(&self, table: &DiskTable) -> &TableFiles {
        &self.found.disk_tables[&table.name]
    }

    /// Returns the tensors of the checkpoint that the config has no use for.
    pub fn unused(&self) -> &[&str] {
        &self.found.unused
    }

    /// Returns the float format of the first linear layer, or bf16 if that layer is quantized.
    pub fn format(&self) -> FloatFormat {
        self.linears().next().and_then(LinearWeights::float_format).unwrap_or(FloatFormat::Bf16)
    }

    pub fn is_quantized(&self) -> bool {
        self.linears().any(|linear| linear.float_format().is_none())
    }

    /// Returns all linear layers but the tiny ones in `f32`. Feed-forward networks follow the other sublayers, and
    /// the embeddings and the output layer come last. A model's fingerprint lists its formats in this order.
    pub fn linears(&self) -> impl Iterator<Item = &LinearWeights<'a>> {
        let name = |id: LinearId| self.program.linears[id].name;
        let mut ids = Vec::from_iter((0..self.linears.len()).filter(|&id| !is_tiny(name(id).role)));
        ids.sort_by_key(|&id| (name(id).layer.is_none(), matches!(name(id).role, Role::GateUp | Role::Down)));
        ids.into_iter().flat_map(|id| self.experts(id))
    }

    /// Returns the size of the weights as they are served, in the `wanted` format or else in the checkpoint's own.
    pub fn bytes(&self, wanted: Option<WeightFormat>) -> usize {
        self.linears().map(|linear| linear.bytes(wanted)).sum()
    }

    /// Returns the number of weights in those of [`Self::linears`] that a device has begun to read.
    pub fn weights_opened(&self) -> usize {
        self.linears().filter(|linear| linear.is_opened()).map(LinearWeights::weight_count).sum()
    }

    /// Returns the distinct formats that the weights are served in, if the settings ask for `wanted`.
    pub fn formats(&self, wanted: Option<WeightFormat>) -> Vec<WeightFormat> {
        self.distinct_formats(|linear| linear.format(wanted))
    }

    pub fn distinct_formats(&self, format_of: impl Fn(&LinearWeights) -> WeightFormat) -> Vec<WeightFormat> {
        let mut formats = Vec::new();
        for format in self.linears().map(format_of) {
            if !formats.contains(&format) {
                formats.push(format);
            }
        }
        formats
    }
}
