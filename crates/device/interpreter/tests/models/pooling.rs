//! Embedders, cross-encoders and classifiers against sentence-transformers, and against the interpreter.

use flowrig_interpreter::{Formats, Interpreter, conformance};
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_runner::Runner;
use flowrig_spec::{Layout, PoolingMode};
use flowrig_step::{RequestId, Span};
use flowrig_weights::{PoolingOptions, Weights, pools, read_pooling_spec};
use serde_json::{Value, from_value};

use crate::conformance::check_shards;
use crate::fixtures::{Model, fixtures_in, folder};
use crate::hardware::Hardware;

const INT8: Option<WeightFormat> = Some(WeightFormat::Int8);
/// These bound the error of all of a fixture's outputs, relative to their norm.
const F32_ERROR: f32 = 2e-5;
const HALF_ERROR: f32 = 5e-3;
const INT8_ERROR: f32 = 6e-2;

fn open_with(name: &str, options: PoolingOptions) -> Model {
    let mut folder = folder(name);
    let (spec, _) = read_pooling_spec(&mut folder, options, |_, _| Ok(None)).unwrap();
    Model { name: name.into(), spec, tensors: folder.tensors().unwrap() }
}

fn open(name: impl AsRef<str>) -> Model {
    assert!(pools(&folder(name.as_ref()), true).unwrap(), "{}", name.as_ref());
    open_with(name.as_ref(), PoolingOptions::default())
}

/// Returns a fixture's texts, and what sentence-transformers makes of all of them before it normalises or activates.
fn expected(model: &Model) -> (Vec<Span>, Vec<f32>) {
    let entries: Vec<Value> = serde_json::from_str(&folder(&model.name).text("expected.json").unwrap()).unwrap();
    let text = |(index, entry): (u64, &Value)| Span {
        request: RequestId(index),
        tokens: from_value(entry["tokens"].clone()).unwrap(),
        second_text: from_value(entry["second_text"].clone()).unwrap(),
        pools_from: from_value(entry["first"].clone()).unwrap(),
        ..Span::default()
    };
    let raw = entries.iter().flat_map(|entry| from_value::<Vec<f32>>(entry["raw"].clone()).unwrap());
    ((0..).zip(&entries).map(text).collect(), raw.collect())
}

fn load(device: &dyn flowrig_device::Device, weights: &Weights, formats: Formats) -> Runner {
    Runner::load(device, weights, &formats.settings(&weights.program, 512, 40), None).unwrap()
}

fn pool(runner: &mut Runner, texts: &[Span]) -> Vec<f32> {
    runner.pool_texts(texts).unwrap().into_iter().flat_map(Result::unwrap).collect()
}

fn relative_error(own: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(own.len(), expected.len());
    let error: f32 = own.iter().zip(expected).map(|(own, expected)| (own - expected).powi(2)).sum();
    (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

/// Checks the results, that they have the same bits in any batch, and each operation against the interpreter.
fn check(hardware: &Hardware, model: &Model, wanted: Option<WeightFormat>, max_error: f32) {
    let weights = model.weights();
    let formats = hardware.formats(&weights, wanted, None);
    let case = format!("{} in {formats:?} on {hardware:?}", model.name);
    let (texts, expected) = expected(model);
    let device = hardware.open(2);
    let mut runner = load(&*device, &weights, formats);
    assert_eq!(runner.cache_bytes() == 0, model.spec.is_encoder(), "{case}");
    let together = pool(&mut runner, &texts);
    let error = relative_error(&together, &expected);
    assert!(error <= max_error, "{case}: {error}");
    let alone = Vec::from_iter(texts.chunks(1).flat_map(|text| pool(&mut runner, text)));
    assert_eq!(alone, together, "{case}");
    let reversed = pool(&mut runner, &Vec::from_iter(texts.iter().rev().cloned()));
    assert_eq!(Vec::from_iter(reversed.rchunks(together.len() / texts.len()).flatten().copied()), together, "{case}");
    drop(runner);
    conformance::check(&*device, hardware.operands(), &weights, formats)
        .unwrap_or_else(|error| panic!("{case}: {error}"));
}

#[test]
fn every_fixture_agrees_with_sentence_transformers_on_cpus() {
    let cpus = Hardware::cpus();
    for (index, model) in fixtures_in("pooling").iter().map(open).enumerate() {
        check(&cpus[index % cpus.len()], &model, None, F32_ERROR);
        check(&cpus[(index + 1) % cpus.len()], &model, INT8, INT8_ERROR);
    }
}

/// The emulation takes one fixture, since it has to compile each kernel.
#[test]
fn fixtures_agree_with_sentence_transformers_on_cuda() {
    for (name, hardware) in crate::cuda::cases(fixtures_in("pooling"), &["pooling/mpnet"]) {
        // The fixtures are in f32, which the server gives this device as f16.
        check(&hardware, &open(name), Some(WeightFormat::Float(FloatFormat::F16)), HALF_ERROR);
    }
}

/// A software GPU takes long to compile kernels, so this takes an embedder and a classifier.
#[test]
fn a_sample_agrees_on_a_gpu() {
    let Some(gpu) = Hardware::gpus().pop() else { return };
    ["pooling/mpnet", "pooling/modernbert-labels"]
        .map(open)
        .iter()
        .for_each(|model| check(&gpu, model, None, HALF_ERROR));
}

#[test]
#[ignore = "takes minutes on a software GPU"]
fn every_fixture_agrees_on_gpus() {
    for (model, gpu) in fixtures_in("pooling").iter().map(open).zip(Hardware::gpus().iter().cycle()) {
        check(gpu, &model, None, HALF_ERROR);
    }
}

#[test]
fn shards_conform() {
    let halves = Layout { tensor: 2, ..Layout::SINGLE };
    for model in ["pooling/mpnet", "pooling/modernbert-labels", "pooling/qwen3-rerank"].map(open) {
        check_shards(&Hardware::fastest_cpu(), &model, &[halves], None);
    }
}

#[test]
fn positions_types_and_heads_stay_in_floats() {
    let model = open("pooling/bert-cross");
    let weights = model.weights();
    let ids = 0..weights.program.linears.len();
    let floats = ids.filter(|&id| weights.served_format(id, INT8) == WeightFormat::Float(FloatFormat::F32));
    let roles = Vec::from_iter(floats.map(|id| weights.program.linears[id].name.role));
    assert_eq!(format!("{roles:?}"), "[TypeEmbeddings, PositionEmbeddings, Head(0), Head(1)]");
}

/// A decoder's tokens do not see later ones, so the mean over a text is that of its prefixes' vectors.
#[test]
fn every_decoder_pools_its_last_token_or_its_mean() {
    let tokens = [5, 9, 2, 7];
    let text = |len| Span { tokens: tokens[..len].into(), ..Span::default() };
    for name in crate::fixtures::families(5).iter().map(String::as_str).chain(crate::fixtures::STORED) {
        assert!(!pools(&folder(name), true).unwrap(), "{name}");
        let [last, mean] = [None, Some(PoolingMode::Mean)].map(|mode| {
            let model = open_with(name, PoolingOptions { mode, ..PoolingOptions::default() });
            let mut runner = load(&Interpreter, &model.weights(), Formats::F32);
            Vec::from_iter((1..=tokens.len()).map(|len| pool(&mut runner, &[text(len)])))
        });
        let column = |column: usize| last.iter().map(|vector| vector[column]).sum::<f32>() / tokens.len() as f32;
        let error = relative_error(&mean[tokens.len() - 1], &Vec::from_iter((0..last[0].len()).map(column)));
        assert!(error <= F32_ERROR, "{name}: {error}");
    }
}
