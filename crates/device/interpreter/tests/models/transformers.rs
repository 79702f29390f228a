//! Whole models against float32 Transformers. Each use of a bound also shows that it fails for a planted fault; see
//! [`flowrig_interpreter::agreement`].

use flowrig_interpreter::agreement::{Bound, Distance, Fault, Reference};
use flowrig_interpreter::{Formats, Fp8Interpreter, Interpreter};
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_scheduler::Request;
use flowrig_spec::{AttentionSpec, Body, ModelSpec, Rope};
use serde_json::Value;

use crate::fixtures::{
    LLAMAS, Model, STORED, families, folder, gguf_files, quantized_checkpoints, with_pictures, written_by,
};
use crate::hardware::Hardware;
use crate::run::{ALONE, Arithmetic, Run};

const FLOAT32: Option<WeightFormat> = Some(WeightFormat::Float(FloatFormat::F32));
const FLOAT32_CACHE: Option<CacheFormat> = Some(CacheFormat::Float(FloatFormat::F32));
const INT8: Option<WeightFormat> = Some(WeightFormat::Int8);
/// The rates of its Gated DeltaNet are floats that are rounded to int8, and it has two layers where others have one.
const HYBRID_AWQ: &str = "quantized/qwen3_5_moe-awq";

fn all_families() -> Vec<String> {
    [written_by(4), written_by(5)].concat()
}

fn with_llamas(names: Vec<String>) -> Vec<String> {
    LLAMAS.map(String::from).into_iter().chain(names).collect()
}

pub fn check(
    all: &[Hardware],
    names: &[impl AsRef<str>],
    wanted: Option<WeightFormat>,
    cache: Option<CacheFormat>,
    bound: impl Fn(&str) -> Bound,
) {
    for model in names.iter().map(Model::open) {
        let weights = model.weights();
        let (tokens, logprobs) = model.expected();
        let reference = Reference::new(&weights, tokens, logprobs).unwrap();
        for hardware in all {
            let formats = hardware.formats(&weights, wanted, cache);
            let result = reference.check(hardware.open(1).as_ref(), &weights, formats, bound(&model.name));
            result.unwrap_or_else(|failure| panic!("{} in {formats:?} on {hardware:?}: {failure}", model.name));
        }
    }
}

#[test]
fn every_family_has_a_checkpoint() {
    let refusal = ModelSpec::from_config(&serde_json::json!({"model_type": "?"})).unwrap_err().to_string();
    for model_type in refusal.split_once("one of the types ").unwrap().1.split(", ") {
        let is_of_type = |name: &String| model_types(name).contains(&model_type.into());
        // As it was published, the checkpoint of Qwen2.5-VL names no type for its text.
        let is_unnamed = model_type == "qwen2_5_vl_text";
        assert!(is_unnamed || written_by(5).iter().chain(&with_pictures()).any(is_of_type), "{model_type}");
    }
    // Transformers 4 names fields and tensors differently. It may lack a case only if it does not know the model's
    // type.
    let known_types = Vec::from_iter(written_by(4).iter().flat_map(model_types));
    for name in families(4).iter().filter(|name| name.contains("transformers-5")) {
        assert!(
            !model_types(name).iter().all(|own| known_types.contains(own)),
            "Transformers 4 has not written {name}"
        );
    }
}

/// Returns the type of a checkpoint, and that of the text model within it, if any.
fn model_types(name: impl AsRef<str>) -> Vec<Value> {
    let config = folder(name.as_ref()).json("config.json").unwrap();
    vec![config["model_type"].clone(), config["text_config"]["model_type"].clone()]
}

/// With the checkpoint's exact weights, this holds even for one that is quantized.
#[test]
fn the_interpreter_agrees_to_rounding() {
    let names = [with_llamas(all_families()), gguf_files(), quantized_checkpoints(), STORED.map(String::from).into()];
    let failures = Vec::from_iter(names.concat().iter().map(Model::open).filter_map(|model| {
        let (tokens, logprobs) = model.expected();
        Reference::new(&model.weights(), tokens, logprobs).err().map(|failure| format!("{}: {failure}", model.name))
    }));
    assert!(failures.is_empty(), "{failures:#?}");
}

/// Returns the logprobs of the model's text as it is served in `f32`: through the scheduler, and with its own routing.
fn served(model: &Model, hardware: &Hardware) -> Vec<f32> {
    let arithmetic = Arithmetic { model, hardware, weights: FLOAT32, cache: FLOAT32_CACHE };
    let request = Request { prompt: model.expected().0, prompt_logprobs: Some(0), ..Request::default() };
    Run::new(arithmetic, ALONE).complete(request).into_iter().map(|token| token.logprobs.unwrap().own).collect()
}

#[test]
fn every_family_is_served_in_float32_to_rounding() {
    for model in with_llamas(all_families()).iter().map(Model::open) {
        for hardware in &Hardware::cpus() {
            let result = Bound::F32.judge(&served(&model, hardware), &model.expected().1);
            result.unwrap_or_else(|failure| panic!("{} on {hardware:?}: {failure}", model.name));
        }
    }
}

/// Each of these is a slight misreading of a config. Both halves of the bound must catch it in every family.
#[test]
fn a_slightly_wrong_spec_fails_the_bound_of_float32() {
    type Misreading = fn(&mut AttentionSpec);
    let faults: [(&str, Misreading); 3] = [
        ("a window that is off by one", |attention| match (&mut attention.latent, &mut attention.block_indexer) {
            (None, None) => attention.window = Some(attention.window.unwrap_or(100) + 1),
            (None, Some(indexer)) => indexer.groups += 1,
            // Latent attention has no windows, but perhaps an indexer's budget.
            (Some(latent), _) => latent.indexer.iter_mut().for_each(|indexer| indexer.budget += 1),
        }),
        ("a base of RoPE that is off by 1%", |attention| attention.rope.theta *= 1.01),
        ("a scale that is off by 0.1%", |attention| attention.score_scale *= 1.001),
    ];
    for (name, (description, fault)) in families(5).iter().flat_map(|name| faults.map(|fault| (name, fault))) {
        let mut model = Model::open(name);
        let is_unrotated = model.spec.attentions().all(|(_, attention)| attention.rope == Rope::unrotated());
        if is_unrotated && description.contains("RoPE") {
            continue;
        }
        let right = model.spec.clone();
        for sublayer in &mut model.spec.sublayers {
            if let Body::Attention(attention) = &mut sublayer.body {
                fault(attention);
            }
        }
        if model.spec == right {
            continue;
        }
        let Distance { mean, worst } =
            Distance::between(&served(&model, &Hardware::fastest_cpu()), &model.expected().1);
        assert!(mean > Bound::F32.mean && worst > Bound::F32.worst, "{name} gets away with {description}");
    }
}

#[test]
fn the_checkpoints_precision_stays_close() {
    check(&Hardware::cpus(), &LLAMAS[1..2], None, None, |_| Bound { mean: 0.002, ..Bound::F16 });
    check(&Hardware::cpus(), &LLAMAS[2..], None, None, |_| Bound::F32);
    check(&Hardware::cpus(), &LLAMAS[..1], None, None, |_| Bound { mean: 0.03, ..Bound::BF16 });
    check(&Hardware::cpus(), &families(4), None, None, |_| Bound::BF16);
}

#[test]
fn int8_stays_close() {
    check(&Hardware::cpus(), &with_llamas(families(4)), INT8, Some(FloatFormat::Bf16.into()), |_| Bound::INT8);
}

#[test]
fn a_gguf_file_agrees_with_the_checkpoint_that_it_was_converted_from() {
    let bound = |name: &str| if name.contains("mxfp4") { Bound { mean: 0.03, ..Bound::BF16 } } else { Bound::F32 };
    check(&[Hardware::fastest_cpu()], &gguf_files(), FLOAT32, FLOAT32_CACHE, bound);
}

/// What remains is the rounding of activations, and of FP8 weights, to int8.
#[test]
fn a_quantized_checkpoint_agrees_with_its_own_weights_in_floats() {
    let bound = |name: &str| match name {
        _ if name.ends_with("fp8") || name == HYBRID_AWQ => Bound::INT8,
        _ if name.starts_with("stored") => Bound { mean: 0.07, ..Bound::INT8_ACTIVATIONS },
        _ => Bound::INT8_ACTIVATIONS,
    };
    let names = [quantized_checkpoints(), STORED.map(String::from).into()].concat();
    check(&Hardware::cpus(), &names, FLOAT32, FLOAT32_CACHE, bound);
}

#[test]
fn an_int8_cache_stays_close() {
    check(&Hardware::cpus(), &with_llamas(families(4)), FLOAT32, Some(CacheFormat::Int8), |_| Bound {
        mean: 0.03,
        ..Bound::BF16
    });
}

/// Four bits move the logprobs of some fixtures more than a fault moves those of others, so no one bound on the
/// distance from Transformers has power. This makes two steps instead: from the CPU to the interpreter with the same
/// cache, and from there to Transformers with a bound for each model.
#[test]
fn an_int4_cache_loses_only_what_its_format_does() {
    // What remains in the first step is a rare value that lies between two codes, and goes to the other one.
    const SAME_CACHE: Bound = Bound { mean: 0.01, worst: 0.3, noticed_factor: 1.2 };
    // The steps of int4 are 17 times as large as those of int8, and those of three bits would be 36 times as large.
    const MAX_ERROR_OVER_INT8: f32 = 26.0;
    let [int4, int8] = [CacheFormat::Int4, CacheFormat::Int8].map(|cache| Formats { cache, ..Formats::F32 });
    for model in with_llamas(families(4)).iter().map(Model::open) {
        let weights = model.weights();
        let (tokens, logprobs) = model.expected();
        let reference = Reference::interpreted(&weights, int4, tokens.clone()).unwrap();
        for hardware in &Hardware::cpus() {
            let result = reference.check(hardware.open(1).as_ref(), &weights, int4, SAME_CACHE);
            result.unwrap_or_else(|failure| panic!("{} on {hardware:?}: {failure}", model.name));
        }

        let transformers = Reference::new(&weights, tokens, logprobs).unwrap();
        let [finer] = transformers.distances(&Interpreter, &weights, int8, [None]).unwrap();
        let faults = [None, Some(Fault::ScoreScale(3.0))];
        let [clean, faulty] = transformers.distances(&Interpreter, &weights, int4, faults).unwrap();
        let bound = MAX_ERROR_OVER_INT8 * finer.mean;
        assert!(clean.mean < bound && bound < faulty.mean, "{}: {clean:?}, {bound}, {faulty:?}", model.name);
    }
}

#[test]
fn a_gpu_stays_close() {
    check(&Hardware::gpus(), &LLAMAS, None, None, |_| Bound::F16);
    check(&Hardware::gpus(), &LLAMAS, INT8, None, |_| Bound { mean: 0.09, ..Bound::INT8 });
}

/// The models take the sets of features in turn, since the kernels' own tests cover each on all.
fn check_on_gpus(names: &[String], wanted: Option<WeightFormat>, bound: impl Fn(&str) -> Bound) {
    for (name, hardware) in names.iter().zip(Hardware::gpus().into_iter().cycle()) {
        check(&[hardware], &[name], wanted, None, &bound);
    }
}

#[test]
fn every_family_agrees_on_a_gpu() {
    let with_fewest_features = Hardware::gpus().pop();
    check(with_fewest_features.as_slice(), &["families/transformers-5/gpt_oss-mxfp4"], None, None, |_| Bound::F16);
    // With integer dot products, MXFP4 is multiplied with int8 activations, as all quantized weights are.
    check_on_gpus(
        &families(5),
        None,
        |name| if name.ends_with("mxfp4") { Bound::INT8_ACTIVATIONS } else { Bound::F16 },
    );
}

#[test]
fn every_family_stays_close_on_a_gpu_in_int8() {
    check_on_gpus(&families(4), INT8, |_| Bound::INT8);
}

/// FP8 is rounded to int8, and so is the tensor that the GGUF file has in floats.
pub fn bound_of_quantized(name: &str) -> Bound {
    if name.ends_with("fp8") || name.ends_with("gguf") || name == HYBRID_AWQ {
        Bound::INT8
    } else {
        Bound::INT8_ACTIVATIONS
    }
}

/// Activations in FP8 move the logprobs of some fixtures more than a fault moves those of others. The bound is
/// therefore a little above what they cost the interpreter in this model, which has a limit of its own.
pub fn bound_of_fp8(name: &str) -> Bound {
    let model = Model::open(name);
    let weights = model.weights();
    let (tokens, logprobs) = model.expected();
    let reference = Reference::new(&weights, tokens, logprobs).unwrap();
    let [Distance { mean, worst }] = reference.distances(&Fp8Interpreter, &weights, Formats::F32, [None]).unwrap();
    assert!(mean < 0.3 && worst < 2.0, "{name} is off by {mean}, and at worst by {worst}");
    Bound { mean: Bound::INT8.mean.max(1.25 * mean), worst: Bound::INT8.worst.max(1.5 * worst), ..Bound::INT8 }
}

#[test]
fn a_quantized_checkpoint_agrees_on_a_gpu() {
    check_on_gpus(&quantized_checkpoints(), None, bound_of_quantized);
}
