//! Finds the parameters of a vision tower, which lie in one checkpoint with those of its language model.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use flowrig_checkpoint::{Error, Tensor, Tensors};
use flowrig_program::{Linear, Name, Program, TowerPlan};
use flowrig_spec::{Method, Module, PositionTable, Role, Root, STORED_TOWER, TowerSpec};

use crate::linear::{LinearWeights, Storage};
use crate::lookup::Lookup;
use crate::parameters::small_tensor;
use crate::stacked::Matrix;
use crate::weights::{Found, Weights};

/// A tower's program with its parameters, which are still in their files.
pub struct TowerWeights<'a> {
    pub spec: &'a TowerSpec,
    pub weights: Weights<'a>,
    pub plan: TowerPlan,
    /// The host looks positions up, so their table is no part of the program.
    positions: Option<Tensor<'a>>,
    /// The whole checkpoint, and the names of those of its tensors that the tower reads, in rising order.
    pub tensors: &'a Tensors,
    pub tensor_names: Vec<String>,
}

/// Says what a checkpoint calls a tower's parameters.
#[derive(Clone, Copy)]
pub(crate) struct Naming<'a> {
    pub tower: &'a TowerSpec,
    pub root: &'a Root,
}

impl Naming<'_> {
    /// Returns the full name of a tensor, or those of the modules that a linear layer stacks.
    pub fn of(self, name: Name) -> Vec<String> {
        let folder = if self.tower.stack.quantization.method == Method::Own { STORED_TOWER } else { "" };
        let prefix = self.tower.prefix(self.root, name.layer, name.role);
        self.tower.names(name.role).iter().map(|own| format!("{folder}{prefix}{}", small_tensor(name, own))).collect()
    }

    pub fn first_of(self, name: Name) -> String {
        self.of(name).swap_remove(0)
    }

    /// Returns the name and the shape of the table of positions.
    pub fn positions(self) -> Option<(String, Vec<usize>)> {
        let width = self.tower.stack.hidden_size;
        let shape = match self.tower.positions? {
            PositionTable::Square(side) | PositionTable::Interpolated(side) => vec![side * side, width],
            PositionTable::Axes { len, is_interleaved: false } => vec![2, len, width],
            PositionTable::Axes { len, is_interleaved: true } => vec![len, 2, width],
        };
        Some((self.first_of(Name::new(None, Role::PatchPositions)), shape))
    }
}

impl<'a> TowerWeights<'a> {
    /// Lowers the tower, and finds its parameters among `tensors`.
    pub fn find(spec: &'a TowerSpec, tensors: &'a Tensors) -> Result<Self, Error> {
        let (program, plan) = Program::lower_tower(spec);
        let mut lookup = Lookup { spec: &spec.stack, tensors, used: HashSet::new() };
        let roots = spec.stack.names.roots;
        let embedding = |root| Naming { tower: spec, root }.first_of(Name::new(None, Role::PatchEmbedding));
        let root = roots.iter().find(|root| lookup.has_module(&embedding(root))).unwrap_or(&roots[0]);
        let naming = Naming { tower: spec, root };

        let mut linears = HashMap::new();
        for linear in &program.linears {
            // Rounding a patch's pixels and their embedding would cost more accuracy than all the other layers.
            let keeps_floats = linear.name.role == Role::PatchEmbedding;
            let weights = LinearWeights { keeps_floats, ..lookup.tower_layer(naming, linear)? };
            linears.insert(linear.name, vec![Arc::new(weights)]);
        }
        let mut small = HashMap::new();
        for (name, shape) in program.small_tensors() {
            small.insert(name, lookup.tensor(naming.first_of(name), &shape)?);
        }
        let positions = naming.positions().map(|(name, shape)| lookup.tensor(name, &shape)).transpose()?;
        let found = Found {
            drafter: None,
            spec: spec.stack.clone(),
            linears,
            tensors: small,
            head_order: head_order(spec),
            disk_tables: HashMap::new(),
            unused: Vec::new(),
        };
        let mut tensor_names = Vec::from_iter(lookup.used);
        tensor_names.sort_unstable();
        Ok(Self {
            spec,
            weights: Weights::bind(&spec.stack, Arc::new(found), program),
            plan,
            positions,
            tensors,
            tensor_names,
        })
    }

    /// Reads the position embeddings that crops of at most so many tokens can need. Of a table with axes, it returns
    /// those of a column and of a line in turn.
    pub fn position_table(&self, max_tokens: usize) -> io::Result<Vec<f32>> {
        let Some((tensor, kind)) = self.positions.zip(self.spec.positions) else { return Ok(Vec::new()) };
        let PositionTable::Axes { len, is_interleaved } = kind else { return tensor.to_vec() };
        let mut values = vec![0.0; 2 * len.min(max_tokens * self.spec.merger.side) * tensor.columns];
        for (index, values) in values.chunks_exact_mut(tensor.columns).enumerate() {
            let row = if is_interleaved { index } else { index % 2 * len + index / 2 };
            tensor.read_rows(row..row + 1, values)?;
        }
        Ok(values)
    }
}

/// Devices turn channels that are half a head apart. Where a checkpoint pairs them within each half, this returns the
/// stored channel for each of a head's own. Queries and keys get the same order, so their products stay the same.
fn head_order(tower: &TowerSpec) -> Option<Vec<usize>> {
    let quarter = tower.head_size() / 4;
    let order = [0, 2, 1, 3].into_iter().flat_map(|part| part * quarter..(part + 1) * quarter);
    tower.rope.is_some_and(|rope| rope.splits_heads).then(|| order.collect())
}

impl<'a> Lookup<'a> {
    fn tower_layer(&mut self, naming: Naming, linear: &Linear) -> Result<LinearWeights<'a>, Error> {
        let tower = naming.tower;
        let modules = naming.of(linear.name);
        let rotated_outputs = match (linear.name.role, tower.kernel_shape()) {
            (Role::PatchEmbedding, Some(shape)) => return self.kernel(&modules[0], &shape, linear),
            (Role::MergerOutput, _) if tower.merger.is_transposed => {
                let tensor = self.tensor(modules[0].clone(), &[linear.whole_inputs, linear.whole_outputs()])?;
                return Ok(LinearWeights::new(linear, Storage::Transposed { tensor, alternates: false }, Vec::new()));
            }
            (Role::Qkv, _) => linear.modules[0] + linear.modules[1],
            (Role::Clipped(Module::Queries | Module::Keys), _) => linear.modules[0],
            _ => 0,
        };
        let weights = self.modules("", &Vec::from_iter(modules.iter().map(String::as_str)), linear)?;
        let Some(order) = head_order(tower).filter(|_| rotated_outputs > 0) else { return Ok(weights) };
        let rotated =
            (0..rotated_outputs).step_by(order.len()).flat_map(|first| order.iter().map(move |own| first + own));
        Ok(Arc::new(weights).keep_outputs(rotated.chain(rotated_outputs..linear.whole_outputs())))
    }

    /// Finds a convolution whose stride is its size. It is a linear layer, with each output's kernel as a weight row.
    fn kernel(&mut self, module: &str, shape: &[usize], linear: &Linear) -> Result<LinearWeights<'a>, Error> {
        let mut tensor = self.tensor(format!("{module}.weight"), shape)?;
        tensor.rows = shape[0];
        tensor.columns = linear.whole_inputs;
        let bias = linear.has_bias.then(|| self.tensor(format!("{module}.bias"), &shape[..1])).transpose()?;
        Ok(LinearWeights::new(linear, Storage::Stacked(vec![Matrix::Tensor(tensor)]), Vec::from_iter(bias)))
    }
}
