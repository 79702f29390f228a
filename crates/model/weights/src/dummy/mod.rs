//! Describes the checkpoint that a config implies, with pseudo-random contents, for `--load-format dummy`.
//!
//! Embeddings and the sums of a linear layer have a root mean square of one. All sublayers together add about as much
//! again to the residual stream, so it stays finite and keeps each token's own part. That spreads the routers'
//! choices.

mod drafter;
mod encoding;
mod module_formats;
mod tower;

use std::path::Path;

pub use drafter::drafter_tensors;
pub use encoding::{Encoding, read_encoding, read_float_format};
use encoding::{Module, centred};
use flowrig_checkpoint::{Dtype, DummyTensor, Error, Fill, Folder, Tensors, files};
use flowrig_program::{Linear, Name, Program};
use flowrig_quant::{FloatFormat, int4, mxfp4, stored};
use flowrig_spec::{DrafterSpec, ExpertNames, ModelSpec, Role};
pub use tower::tower_tensors;

use crate::describe::SpecError;
use crate::find::router_modules;
use crate::latent::Joined;
use crate::parameters::{head_module, small_tensor};

/// No file backs a config's sizes here, so this bounds them. It is far above those of any model.
const MAX_WEIGHTS: f64 = 1e14;
const BIAS_SIZE: f32 = 0.05;
/// The root mean square of the four-bit floats of MXFP4 and NVFP4.
const FP4_SIZE: f32 = 2.9;

/// Gives `folder` the dummy weights of its config, from which `spec` has been read.
pub fn use_dummy_weights(folder: &mut Folder, spec: &ModelSpec) -> Result<(), SpecError> {
    let path = folder.path(files::CONFIG);
    let config = folder.config()?;
    let in_config = |error| SpecError::Config { path: path.clone(), error };
    let float = read_float_format(&config).map_err(in_config)?;
    let encoding = read_encoding(&config, spec).map_err(in_config)?;
    folder.use_dummy_tensors(tensors(&path, spec, float, &encoding)?);
    Ok(())
}

/// Returns every tensor that the program of `spec` asks for. Errors name `model`.
pub fn tensors(model: &Path, spec: &ModelSpec, float: FloatFormat, encoding: &Encoding) -> Result<Tensors, Error> {
    let program = Program::lower(spec, &spec.whole());
    check_size(model, &program)?;
    let mut checkpoint = Checkpoint { spec, drafter: None, float, encoding, tensors: Vec::new() };
    checkpoint.parameters(&program);
    for table in &program.disk_tables {
        let name = format!("{}{}.weight", checkpoint.prefix(table.name), spec.names.of(table.name.role)[0]);
        checkpoint.add(name, &[table.rows, table.columns], centred(float, table.scale.recip()));
    }
    if let Encoding::Stored { .. } = encoding {
        let levels = int4::LEVELS.map(i8::cast_unsigned).into();
        checkpoint.add(stored::LEVELS.into(), &[int4::LEVELS.len()], Fill::RepeatedBytes(Dtype::U8, levels));
    }
    Tensors::dummy(model, checkpoint.tensors)
}

fn check_size(model: &Path, program: &Program) -> Result<(), Error> {
    if program.cost().linears.iter().map(|linear| linear.weights * linear.held as f64).sum::<f64>() > MAX_WEIGHTS {
        return Err(Error::new(model.display(), "its sizes are beyond those of any model", "correct them"));
    }
    Ok(())
}

struct Checkpoint<'a> {
    spec: &'a ModelSpec,
    /// The drafter whose layers `spec` describes, if any.
    drafter: Option<&'a DrafterSpec>,
    float: FloatFormat,
    encoding: &'a Encoding,
    tensors: Vec<DummyTensor>,
}

impl Checkpoint<'_> {
    fn add(&mut self, name: String, shape: &[usize], fill: Fill) {
        self.tensors.push(DummyTensor { name, shape: shape.into(), fill });
    }

    fn parameters(&mut self, program: &Program) {
        program.small_tensors().for_each(|(name, shape)| self.small(name, &shape));
        for linear in &program.linears {
            match &linear.experts {
                Some(experts) => self.experts(linear, experts.len()),
                None => self.dense(linear),
            }
        }
    }

    fn prefix(&self, name: Name) -> String {
        if let Some(drafter) = self.drafter {
            return drafter.prefix(name.layer, name.role);
        }
        let names = self.spec.names;
        let decoder = names.roots[0].decoder;
        name.layer.map_or(decoder.into(), |layer| format!("{decoder}{}.{layer}.", names.layers[0]))
    }

    /// Returns the root mean square of a layer's weights.
    fn size(&self, linear: &Linear) -> f32 {
        let terms = match linear.name.role {
            Role::Embeddings | Role::PositionEmbeddings | Role::TypeEmbeddings | Role::Output => 1,
            Role::AttentionOutput
            | Role::ConvolutionOutput
            | Role::DeltaOutput
            | Role::MambaOutput
            | Role::Down
            | Role::SharedDown => linear.whole_inputs * self.spec.sublayers.len(),
            _ => linear.whole_inputs,
        };
        (terms as f32).sqrt().recip()
    }

    fn small(&mut self, name: Name, shape: &[usize]) {
        let offset = self.spec.norm_offset;
        let (centre, size) = match name.role {
            _ if name.is_bias => (0.0, BIAS_SIZE),
            // The output layer may be the embedding table, so this norm scales the logits. Gains of both signs keep a
            // token from always predicting itself.
            Role::FinalNorm | Role::DraftFinalNorm => (
                if self.spec.offsets_final_norm { -offset } else { 0.0 },
                (self.spec.hidden_size as f32).sqrt().recip(),
            ),
            // Where scores are not scaled, the gains of the queries keep attention from being one-hot.
            Role::QueryNorm if self.spec.attentions().all(|(_, own)| own.score_scale == 1.0) => {
                let gain = (shape[0] as f32).sqrt().recip();
                (gain - offset, 0.15 * gain)
            }
            Role::LayerScale => (0.9, 0.03),
            Role::Sinks | Role::DistanceBiases | Role::Filters | Role::NgramFilters => (0.0, 0.6),
            Role::FilterBias | Role::ChoiceBias | Role::IndexerNormBias => (0.0, BIAS_SIZE),
            // These are the ranges that training starts from: rates from 1 to 16, and steps from 0.001 to 0.1. A head
            // then remembers between one and a thousand tokens.
            Role::ALog => (1.4, 0.8),
            Role::DtBias => (-4.6, 1.3),
            Role::DeltaHeadNorm | Role::ExpertScales => (1.0, 0.15),
            _ => (1.0 - offset, 0.15),
        };
        let fill = Fill::Floats { format: self.float, centre, radius: size * 3f32.sqrt() };
        let tensor = match name.role {
            Role::Head(index) => format!("{}.weight", self.head_module(index)),
            role => self.prefix(name) + self.spec.names.of(role)[0],
        };
        self.add(small_tensor(name, &tensor), shape, fill);
    }

    fn head_module(&self, index: usize) -> String {
        head_module(self.spec, index).unwrap_or(self.spec.names.roots[0].output).into()
    }

    fn dense(&mut self, linear: &Linear) {
        let names = self.spec.names;
        match linear.name.role {
            Role::Output => self.modules("", &[names.roots[0].output], linear),
            Role::Head(index) => self.modules("", &[&self.head_module(index)], linear),
            role @ (Role::KeyUp | Role::ValueUp) => match Joined::of(self.spec, linear.name) {
                None => self.modules(&self.prefix(linear.name), names.of(role), linear),
                // One module has the matrices of both roles, so it is added only once.
                Some(_) if role == Role::ValueUp => {}
                Some(joined) => {
                    let both =
                        Linear { whole_inputs: joined.latent_size, modules: vec![joined.rows()], ..linear.clone() };
                    self.modules(&self.prefix(linear.name), names.of(role), &both);
                }
            },
            Role::Router => {
                self.modules(&self.prefix(linear.name), &router_modules(names, names.routers[0], linear), linear)
            }
            role => self.modules(&self.prefix(linear.name), names.of(role), linear),
        }
    }

    /// Adds a layer whose weight rows lie in the modules with these `names`.
    fn modules(&mut self, prefix: &str, names: &[&str], linear: &Linear) {
        let Name { layer, role, .. } = linear.name;
        let names = linear.used_modules(names);
        for (index, (name, rows)) in names.iter().zip(linear.rows_of_modules(names.len())).enumerate() {
            let module =
                Module { name: format!("{prefix}{name}"), rows, inputs: linear.whole_inputs, size: self.size(linear) };
            let floats = || vec![module.tensor("weight", &[rows, module.inputs], centred(self.float, module.size))];
            self.tensors.extend(match *self.encoding {
                Encoding::Packed { ref bits, is_symmetric, has_act_order }
                    if layer.is_some() && role != Role::Router =>
                {
                    module.packed(self.spec, bits[index % bits.len()], is_symmetric, has_act_order)
                }
                Encoding::ByModule(ref rules)
                    if !matches!(role, Role::Router | Role::IndexerInput | Role::Embeddings) =>
                {
                    rules.tensors(&module, layer.is_some()).unwrap_or_else(floats)
                }
                Encoding::Stored { ref bits } if !role.stays_in_floats() => module.stored(
                    bits,
                    matches!(role, Role::Qkv | Role::DeltaInput | Role::MambaInput | Role::GateUp | Role::SharedGateUp),
                ),
                _ => floats(),
            });
            self.tensors
                .extend(linear.has_bias.then(|| module.tensor("bias", &[rows], centred(self.float, BIAS_SIZE))));
        }
    }

    fn experts(&mut self, linear: &Linear, count: usize) {
        let prefix = self.prefix(linear.name);
        let which = usize::from(linear.name.role == Role::Down);
        let rows = linear.modules.iter().sum();
        let inputs = linear.whole_inputs;
        let weights = centred(self.float, self.size(linear));
        match self.spec.names.experts[0] {
            ExpertNames::Separate { experts, gate_up, down } => (0..count).for_each(|expert| {
                self.modules(&format!("{prefix}{experts}.{expert}."), [gate_up, &[down][..]][which], linear);
            }),
            ExpertNames::Stacked { gate_up, down } => {
                self.add(prefix + [gate_up, down][which], &[count, rows, inputs], weights);
            }
            ExpertNames::Interleaved { gate_up, down } => {
                let name = prefix + [gate_up, down][which];
                self.add(format!("{name}_bias"), &[count, rows], centred(self.float, BIAS_SIZE));
                if !matches!(self.encoding, Encoding::Mxfp4) {
                    return self.add(name, &[count, inputs, rows], weights);
                }
                let blocks = inputs / mxfp4::BLOCK_LEN;
                let middle = (127.0 + (self.size(linear) / FP4_SIZE).log2()) as u8;
                let exponents = [0, 1, 0, -1, 0, 0, 1].map(|step| middle.wrapping_add_signed(step)).into();
                let codes = Fill::RandomBytes(Dtype::U8);
                self.add(format!("{name}_blocks"), &[count, rows, blocks, mxfp4::CODE_BYTES], codes);
                self.add(format!("{name}_scales"), &[count, rows, blocks], Fill::RepeatedBytes(Dtype::U8, exponents));
            }
            ExpertNames::StackedModules { .. } => unreachable!("only GGUF files have these, and they have no config"),
        }
    }
}
