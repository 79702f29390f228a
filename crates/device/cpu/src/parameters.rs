//! A program's parameters, packed into the layouts that the kernels read.

use std::collections::HashMap;
use std::io;
use std::ops::Range;

use flowrig_device::ExpertCounter;
use flowrig_device::parameters::{HostParameters, LinearReader};
use flowrig_kernels::{
    Choice, Expert, HeadLinears, Kernels, Linear, LinearSource, Matrix, Norm, ReadRows, Router, SigmoidChoice,
};
use flowrig_program::{Experts, LinearId, Mixture, Operation, Program, Project, ProjectHeads, Store};
use flowrig_quant::{Activation, FloatFormat, WeightFormat};
use flowrig_spec::Role;
use flowrig_weights::{LinearWeights, Rows, Weights};

use crate::executable::kernel_store;
use crate::fp8::Fp8Inputs;
use crate::mixture::CpuMixture;

/// An expert whose first layer has at most this many weights is packed by one thread, beside others. A larger one has
/// work for all threads, and some checkpoints' experts are read whole, which would take too much memory on each.
const SMALL_EXPERT_WEIGHTS: usize = 8 << 20;

/// Each list is in the order of the program's list of the same name.
pub struct Parameters {
    /// The layers of a mixture are `None` here, since `mixtures` has them, and so are those in the two maps.
    linears: Vec<Option<Linear>>,
    head_linears: HashMap<usize, HeadLinears>,
    routers: HashMap<usize, Router>,
    pub(crate) mixtures: Vec<(Mixture, Vec<Expert>)>,
    pub(crate) counters: Vec<ExpertCounter>,
    pub(crate) norms: Vec<Norm>,
    pub(crate) vectors: Vec<Vec<f32>>,
    /// Only an [`Fp8Cpu`](crate::Fp8Cpu) has this.
    pub(crate) fp8: Option<Fp8Inputs>,
}

impl Parameters {
    pub(crate) fn load(
        kernels: &mut Kernels,
        weights: &Weights,
        format_of: impl Fn(LinearId) -> WeightFormat + Sync,
    ) -> io::Result<Self> {
        let program = &weights.program;
        let mut head_linears = HashMap::new();
        for operation in program.device_operations() {
            if let &Operation::ProjectHeads(ProjectHeads { linear, heads, .. }) = operation {
                let format = format_of(linear);
                head_linears.insert(linear, pack_heads(kernels, weights.linear(linear), heads, format)?);
            }
        }
        let mixtures = program.mixtures.iter().cloned().zip(pack_experts(kernels, weights, &format_of)?).collect();
        let routers = pack_routers(kernels, weights, &format_of)?;
        let mut pack = |id, linear| pack(kernels, linear, format_of(id));
        let is_dense = |id| program.mixtures.iter().all(|mixture| id != mixture.gate_up && id != mixture.down);
        let is_packed = |id| head_linears.contains_key(&id) || routers.contains_key(&id);
        let linear = |id| (is_dense(id) && !is_packed(id)).then(|| pack(id, weights.linear(id))).transpose();
        let linears = (0..program.linears.len()).map(linear).collect::<io::Result<_>>()?;
        let gains = (0..program.norms.len()).map(|id| weights.gains(id)).collect::<io::Result<_>>()?;
        let vectors = weights.vectors()?;
        Ok(Self { linears, head_linears, routers, mixtures, ..Self::without_linears(program, gains, vectors) })
    }

    pub(crate) fn handmade(kernels: &mut Kernels, program: &Program, host: HostParameters) -> io::Result<Self> {
        let pack = |LinearReader { inputs, outputs, activation, format, open, .. }| {
            let (rows, bias) = open(0)?;
            pack_rows(kernels, (inputs, outputs, activation), rows, bias.as_deref(), format).map(Some)
        };
        let linears = host.linears.map(pack).collect::<io::Result<_>>()?;
        Ok(Self { linears, ..Self::without_linears(program, host.gains, host.vectors) })
    }

    fn without_linears(program: &Program, gains: Vec<Vec<f32>>, vectors: Vec<Vec<f32>>) -> Self {
        let norms = gains.into_iter().zip(&program.norms).map(|(gains, norm)| Norm::new(gains, norm.epsilon)).collect();
        let counters = ExpertCounter::for_mixtures(program);
        Self {
            linears: Vec::new(),
            head_linears: HashMap::new(),
            routers: HashMap::new(),
            mixtures: Vec::new(),
            counters,
            norms,
            vectors,
            fp8: None,
        }
    }

    pub fn mixture(&self, operation: &Experts) -> CpuMixture<'_> {
        let (Mixture { routing, choice_bias, expert_scales, .. }, experts) = &self.mixtures[operation.mixture];
        let [bias, expert_scales] = [choice_bias, expert_scales].map(|id| id.map(|id| &self.vectors[id][..]));
        let sigmoid = routing.sigmoid.map(|own| SigmoidChoice {
            bias,
            groups: own.groups,
            chosen_groups: own.chosen_groups,
            epsilon: own.epsilon,
        });
        let choice = Choice {
            experts: routing.experts,
            count: routing.chosen,
            normalises: routing.normalises,
            scale: routing.scale,
            expert_scales,
            sigmoid,
        };
        CpuMixture {
            choice,
            experts,
            norm: operation.norm.map(|norm| &self.norms[norm]),
            counter: &self.counters[operation.mixture],
        }
    }

    /// Runs a projection's layer on `rows`, after `norm`.
    pub(crate) fn project(
        &self,
        kernels: &mut Kernels,
        &Project { linear, store, .. }: &Project,
        (input, rows): (&Matrix, Range<usize>),
        norm: Option<&Norm>,
        output: &mut Matrix,
    ) {
        let Some(router) = self.routers.get(&linear) else {
            return kernels.project(input, rows, norm, self.linear(linear), output, kernel_store(store));
        };
        assert_eq!(store, Store::Overwrite);
        kernels.score(input, rows, norm, router, output);
    }

    pub(crate) fn head_linears(&self, id: usize) -> &HeadLinears {
        &self.head_linears[&id]
    }

    pub(crate) fn linear(&self, id: usize) -> &Linear {
        self.linears[id].as_ref().expect("only the experts' operation uses the layers of a mixture")
    }
}

/// These are a layer's inputs, its outputs and its activation.
type Shape = (usize, usize, Activation);

fn shape_of(weights: &LinearWeights) -> Shape {
    (weights.inputs, weights.outputs, weights.activation)
}

fn source<'a, E>(shape: Shape, read_rows: &'a ReadRows<'a, E>, bias: Option<&'a [f32]>) -> LinearSource<'a, E> {
    let (inputs, outputs, activation) = shape;
    LinearSource { inputs, outputs, activation, read_rows, bias }
}

/// Returns the experts of each mixture.
fn pack_experts(
    kernels: &mut Kernels,
    weights: &Weights,
    format_of: &(impl Fn(LinearId) -> WeightFormat + Sync),
) -> io::Result<Vec<Vec<Expert>>> {
    let mixtures = &weights.program.mixtures;
    let sources = mixtures.iter().flat_map(|&Mixture { gate_up, down, .. }| {
        let layers = weights.experts(gate_up).zip(weights.experts(down));
        layers.map(move |(first, second)| [(gate_up, first), (down, second)])
    });
    let mut tasks = Vec::from_iter(sources.map(|layers| (layers, None)));
    let are_small = tasks.iter().all(|([(_, gate_up), _], _)| gate_up.weight_count() <= SMALL_EXPERT_WEIGHTS);
    let pack_one = |kernels: &mut Kernels, (layers, packed): &mut ([(LinearId, &LinearWeights); 2], _)| {
        let [gate_up, down] = layers.map(|(id, layer)| pack(kernels, layer, format_of(id)));
        *packed = Some(gate_up.and_then(|gate_up| Ok(Expert { gate_up, down: down? })));
    };
    if are_small {
        kernels.for_each_alone(&mut tasks, pack_one);
    } else {
        tasks.iter_mut().for_each(|task| pack_one(kernels, task));
    }
    let mut experts = tasks.into_iter().map(|(_, packed)| packed.expect("every task has run"));
    mixtures.iter().map(|mixture| experts.by_ref().take(weights.experts(mixture.down).len()).collect()).collect()
}

fn pack_routers(
    kernels: &mut Kernels,
    weights: &Weights,
    format_of: impl Fn(LinearId) -> WeightFormat,
) -> io::Result<HashMap<usize, Router>> {
    let mut routers = HashMap::new();
    for (id, linear) in weights.program.linears.iter().enumerate() {
        if linear.name.role == Role::Router
            && format_of(id) == WeightFormat::Float(FloatFormat::F32)
            && let own = weights.linear(id)
            && let Rows::Floats(read) = own.rows(format_of(id))?
        {
            routers.insert(id, kernels.pack_router(&source(shape_of(own), &read, own.bias()?.as_deref()))?);
        }
    }
    Ok(routers)
}

fn pack_heads(
    kernels: &mut Kernels,
    weights: &LinearWeights,
    heads: usize,
    format: WeightFormat,
) -> io::Result<HeadLinears> {
    match (format, weights.rows(format)?) {
        (WeightFormat::Float(format), Rows::Floats(read)) => {
            kernels.pack_heads(&source(shape_of(weights), &read, None), heads, format)
        }
        _ => unreachable!("the matrices of heads are served in floats"),
    }
}

fn pack(kernels: &mut Kernels, weights: &LinearWeights, format: WeightFormat) -> io::Result<Linear> {
    pack_rows(kernels, shape_of(weights), weights.rows(format)?, weights.bias()?.as_deref(), format)
}

fn pack_rows(
    kernels: &mut Kernels,
    shape: Shape,
    rows: Rows,
    bias: Option<&[f32]>,
    format: WeightFormat,
) -> io::Result<Linear> {
    match rows {
        Rows::Floats(read) => kernels.pack(&source(shape, &read, bias), format),
        Rows::Groups(scheme, read) => kernels.pack_groups(&source(shape, &read, bias), &scheme),
        Rows::Mxfp4(read) => kernels.pack_mxfp4(&source(shape, &read, bias)),
    }
}
