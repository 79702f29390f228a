//! Programs with one of each operation of published encoders, at the sizes that kernels are compiled for.

use flowrig_interpreter::handmade::{Kind, Layer, Model};
use flowrig_program::{Columns, Map, Mapping, Normalise, Operation, Pool, Project, Reduction, SelfAttend, Store};
use flowrig_quant::{Activation, FloatFormat, Gate};
use rand::prelude::*;

#[derive(Clone, Copy)]
struct Encoder {
    /// These are the heads, the size of each, and how much of one is rotated.
    heads: [usize; 3],
    has_norms: bool,
    has_biases: bool,
    activation: Activation,
    weights: Kind,
    reduction: Reduction,
}

const BERT: Encoder = Encoder {
    heads: [12, 64, 0],
    has_norms: false,
    has_biases: false,
    activation: Activation::Ungated(Gate::Gelu),
    weights: Kind::F16,
    reduction: Reduction::Mean,
};
const TOWER: Encoder = Encoder { weights: Kind::Bf16, reduction: Reduction::Join, ..BERT };

/// These are MPNet, Qwen2.5-VL's tower, MiniLM, Gemma 4's tower, ModernBERT, and the widest heads.
const ENCODERS: [Encoder; 6] = [
    Encoder { has_biases: true, ..BERT },
    Encoder { heads: [16, 80, 80], ..TOWER },
    Encoder { heads: [12, 32, 0], weights: Kind::Int8, reduction: Reduction::Max, ..BERT },
    Encoder { heads: [16, 72, 72], has_norms: true, activation: Activation::Ungated(Gate::GeluTanh), ..TOWER },
    Encoder { heads: [16, 64, 64], activation: Activation::Gated(Gate::Gelu), ..TOWER },
    Encoder { heads: [3, 256, 256], has_norms: true, ..TOWER },
];

/// The first linear layer has the activation.
fn model(Encoder { heads, has_norms, has_biases, activation, weights, reduction }: Encoder) -> Model {
    let [heads, head_size, rotary_size] = heads;
    let width = heads * head_size;
    let mut model = Model::new(1);
    model.settings.cache.format = if weights == Kind::Bf16 { FloatFormat::Bf16 } else { FloatFormat::F16 }.into();
    let [hidden, qkv, inner, pooled] = [width, 3 * width, 128, width].map(|columns| model.buffer(columns));
    let plain = Normalise::of_rows(hidden, model.norm(vec![1.0; width]), width, hidden, Store::Overwrite);
    let bias = model.vector(vec![0.0; width]);
    let normalise = Operation::Normalise(Normalise { is_centred: true, bias: Some(bias), ..plain });
    let [up, down] = [(hidden, inner, activation), (inner, pooled, Activation::None)].map(|(input, output, own)| {
        let shape = [input, output].map(|id| model.program.buffers[id].columns);
        let linear = model.linear(vec![Layer::new(&mut StdRng::seed_from_u64(0), weights, shape, own)], None);
        Operation::Project(Project { input, norm: None, linear, output, store: Store::Overwrite })
    });
    let attend = SelfAttend {
        input: qkv,
        heads,
        head_size,
        norms: has_norms.then(|| [model.norm(vec![1.0; head_size]); 3]),
        rotations: (rotary_size > 0).then(|| model.buffer(rotary_size)),
        score_scale: 1.0,
        reach: None,
        distance_biases: has_biases.then(|| model.vector(vec![0.0; heads])),
        output: hidden,
    };
    let all = Columns { buffer: hidden, first: 0 };
    let functions =
        [Mapping::Clamp { min: bias, max: bias }, Mapping::Standardise { factor: 1.0, means: bias, scales: bias }];
    let maps = functions.map(|function| Operation::Map(Map { input: all, len: width, function, output: all }));
    let pool = Operation::Pool(Pool { input: hidden, reduction, output: pooled });
    model.program.forward = vec![normalise.clone(), up, down, Operation::SelfAttend(attend), normalise, pool];
    model.program.forward.extend(maps);
    model
}

pub fn models() -> [Model; 6] {
    ENCODERS.map(model)
}
