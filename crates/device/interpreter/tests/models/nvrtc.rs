//! NVIDIA's own NVRTC compiles every kernel of the CUDA device for Ampere, Ada and Hopper, and none spills registers.

use std::any::Any;
use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use flowrig_cuda::{Compiler, CudaExecutable, Gpu, KernelText};
use flowrig_device::{Batch, Device, Executable};
use flowrig_emulation::{gpus, is_exhaustive, skip};
use flowrig_interpreter::Formats;
use flowrig_interpreter::handmade::span;
use flowrig_program::Operation;
use flowrig_quant::FloatFormat::{Bf16, F16};
use flowrig_quant::{CacheFormat, WeightFormat};
use flowrig_spec::ModelSpec;
use flowrig_step::{BlockTable, Span, StateView};
use flowrig_weights::{Weights, dummy};
use serde_json::{Value, json};

use crate::fixtures::folder;
use crate::{published_encoders, published_heads};

/// Each architecture has the most shared memory of one of its CTAs.
const ARCHITECTURES: [(&str, usize); 3] = [("sm_90a", 227 << 10), ("sm_80", 163 << 10), ("sm_89", 99 << 10)];
/// These kernels take nearly all the time of a step, and change much with a model's formats.
const HOT: [&str; 5] = ["product", "attention_decode", "attention_prefill", "attention_gather", "index_score"];

/// Each model is a fixture's config with those sizes of a real model that kernels are compiled for. The first three are
/// Llama 3.1 8B, the fourth is Qwen3-30B-A3B, and `qwen3_next` is Qwen3.5-27B.
fn models() -> Vec<(&'static str, Value, Formats)> {
    let model = |name, [heads, size]: [usize; 2], mut sizes: Value, weights, cache| {
        sizes["num_attention_heads"] = heads.into();
        sizes["num_key_value_heads"] = 1.into();
        sizes["head_dim"] = size.into();
        (name, sizes, Formats { weights, cache })
    };
    let [wide, wide_inside] = [["hidden_size", "intermediate_size"], ["intermediate_size", "hidden_size"]];
    let llama = |[large, small]: [&str; 2], size: usize| json!({large: size, small: 64, "num_hidden_layers": 1});
    let awq = json!({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"});
    let qwen3_moe = json!({"hidden_size": 128, "moe_intermediate_size": 128, "quantization_config": awq});
    let fp8 = |block| json!({"quant_method": "fp8", "weight_block_size": block});
    let fp8_rows = json!({"num_hidden_layers": 1, "quantization_config": fp8(Value::Null)});
    let fp8_blocks = json!({
        "hidden_size": 256, "moe_intermediate_size": 256, "quantization_config": fp8(json!([128, 128])),
    });
    let delta = json!({
        "linear_num_key_heads": 1, "linear_num_value_heads": 3, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    });
    let mamba = json!({"mamba_num_heads": 16, "mamba_head_dim": 64, "ssm_state_size": 128});
    vec![
        model("chat-bf16", [4, 128], llama(wide, 4096), None, Bf16.into()),
        model("chat-bf16", [4, 128], llama(wide_inside, 14336), Some(WeightFormat::Int8), CacheFormat::Int8),
        model("chat-bf16", [4, 128], llama(wide, 128), Some(WeightFormat::Int4), CacheFormat::Int4),
        model("quantized/qwen3_moe-awq", [8, 128], qwen3_moe, None, F16.into()),
        model("families/transformers-5/gpt_oss-mxfp4", [8, 64], json!({}), None, Bf16.into()),
        model("families/transformers-5/gemma2", [2, 256], json!({}), None, Bf16.into()),
        model("families/transformers-5/lfm2", [4, 64], json!({}), None, Bf16.into()),
        model("families/transformers-5/qwen3_next", [6, 256], delta, None, Bf16.into()),
        model("families/transformers-5/nemotron_h", [4, 128], mamba, None, Bf16.into()),
        model(
            "families/transformers-5/qwen4_moe",
            [4, 16],
            json!({"hc_count": 4, "hidden_size": 2048}),
            None,
            Bf16.into(),
        ),
        model("chat-bf16", [4, 128], fp8_rows, None, Bf16.into()),
        model("quantized/qwen3_moe-awq", [8, 128], fp8_blocks, None, F16.into()),
    ]
}

/// Returns the kernels that a model can launch on a GPU, with every tile. They are recorded, but never run.
fn kernels_of(gpu: &Gpu, weights: &Weights, formats: Formats) -> Vec<KernelText> {
    let program = &weights.program;
    let mut executable = gpu.compile(weights, &formats.settings(program, 1, 1)).unwrap();
    let executable: &mut CudaExecutable = (executable.as_mut() as &mut dyn Any).downcast_mut().unwrap();
    let span = Span {
        tokens: vec![0],
        tables: vec![BlockTable { first: 0, blocks: vec![0] }; program.windows.len()],
        state: StateView::default(),
        ..Span::default()
    };
    let batch = executable.prepare(&Batch::of_spans(0, std::slice::from_ref(&span)));
    // Attention's kernels are declared by now, and recording it would start the step.
    let operations = Vec::from_iter(program.forward.iter().filter(|own| !matches!(own, Operation::Attend(_))).cloned());
    for run in operations.chunk_by(|_, next| matches!(next, Operation::Project(project) if project.norm.is_none())) {
        let linear = match &run[0] {
            Operation::Project(project) => project.linear,
            Operation::Experts(experts) => program.mixtures[experts.mixture].gate_up,
            _ => 0,
        };
        for tile in executable.tiles(linear) {
            executable.use_tile(tile);
            executable.run(run, batch).unwrap();
        }
    }
    [executable.kernel_texts(), gpu.peak_kernel_texts().unwrap(), gpu.exchange_kernel_texts().unwrap()].concat()
}

/// Returns what is wrong with a kernel's machine code, if anything.
fn flaw(compiler: &Compiler, kernel: &KernelText, architecture: &str) -> Option<String> {
    let log = compiler.report(kernel, architecture).unwrap_or_else(|error| error.to_string());
    // The frame holds spills, and arrays that could not stay in registers.
    let frame = log.split_once(" bytes stack frame").and_then(|(before, _)| before.rsplit(' ').next()?.parse().ok());
    let is_clean = frame == Some(0_usize)
        // A note may say that wgmma was serialised.
        && !["warning", "error", "Performance Loss"].iter().any(|word| log.contains(word));
    let macros = kernel.text.lines().map_while(|line| line.strip_prefix("#define ")).collect::<Vec<_>>().join(", ");
    (!is_clean).then(|| format!("{} for {architecture} with {macros}:\n{log}", kernel.name))
}

/// The variants that have been compiled so far.
struct Sample<'a> {
    compiler: &'a Compiler,
    taken: HashSet<(KernelText, usize)>,
    /// These are the kernels that each architecture has had.
    names: [BTreeSet<&'static str>; 3],
    flaws: Vec<String>,
}

impl Sample<'_> {
    /// Compiles a kernel for one of the architectures, if it is the first of its name there or if it `is_wanted`.
    fn offer(&mut self, kernel: &KernelText, index: usize, is_wanted: bool) {
        let is_wanted = self.names[index].insert(kernel.name) || is_wanted || is_exhaustive();
        if is_wanted && self.taken.insert((kernel.clone(), index)) {
            self.flaws.extend(flaw(self.compiler, kernel, ARCHITECTURES[index].0));
        }
    }
}

fn each_architecture(gpu: &Gpu) -> impl Iterator<Item = (usize, Gpu)> {
    ARCHITECTURES.into_iter().enumerate().map(|(index, (_, shared_bytes))| {
        let mut gpu = Gpu { is_hopper: index == 0, has_fp8: index != 1, ..gpu.clone() };
        gpu.properties.shared_bytes = shared_bytes;
        (index, gpu)
    })
}

fn sample_published_heads(sample: &mut Sample, gpu: &Gpu) {
    for format in [Bf16.into(), CacheFormat::Int8, F16.into(), CacheFormat::Int4] {
        for (turn, model) in published_heads::models(format).into_iter().enumerate() {
            for (index, gpu) in each_architecture(gpu) {
                let program = model.program.clone().into();
                let executable = CudaExecutable::load(&gpu, program, model.parameters(), &model.settings).unwrap();
                // The first two models have the least room in their registers, and least of all with int8 on Ada.
                let takes_hot = turn < 2 && format == CacheFormat::Int8 && index == 2;
                for kernel in executable.kernel_texts() {
                    sample.offer(&kernel, index, takes_hot && HOT.contains(&kernel.name));
                }
            }
        }
    }
}

fn sample_published_encoders(sample: &mut Sample, gpu: &Gpu) {
    for (turn, model) in published_encoders::models().into_iter().enumerate() {
        for (index, gpu) in each_architecture(gpu) {
            let program = model.program.clone().into();
            let mut executable = CudaExecutable::load(&gpu, program, model.parameters(), &model.settings).unwrap();
            let batch = executable.prepare(&Batch::of_spans(0, &[span(0..1)]));
            for tile in executable.tiles(0) {
                executable.use_tile(tile);
                executable.run(&model.program.forward, batch).unwrap();
            }
            let kernels = executable.kernel_texts();
            let is_activated = |own: &&KernelText| own.name == "product" && !own.text.contains("ACTIVATION 0");
            let largest = kernels.iter().rfind(is_activated);
            // Hopper takes the first three, and the others one each.
            let takes_hot = if gpu.is_hopper { turn < 3 } else { turn == index };
            for kernel in &kernels {
                let has_layer_norm = kernel.text.contains("HAS_LAYER_NORM 1");
                let is_hot = kernel.name == "attention_segments" || has_layer_norm || Some(kernel) == largest;
                sample.offer(kernel, index, is_hot && takes_hot);
            }
        }
    }
}

/// There are too many variants, so unless the run is exhaustive, this takes each kernel once for each
/// architecture, and more of the hot ones.
#[test]
fn every_kernel_compiles_without_spills() {
    let Some(compiler) = Compiler::installed() else {
        return skip("NVRTC was not found; run `pip install --no-deps -r .ci/nvidia.txt`");
    };
    let Some(gpu) = gpus().into_iter().next() else { return };
    let mut sample =
        Sample { compiler: &compiler, taken: HashSet::new(), names: Default::default(), flaws: Vec::new() };
    for (turn, (name, sizes, formats)) in models().into_iter().enumerate() {
        let mut config = folder(name).json("config.json").unwrap();
        let text_config = if config.get("text_config").is_some() { &mut config["text_config"] } else { &mut config };
        text_config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
        let spec = ModelSpec::from_config(&config).unwrap();
        let encoding = dummy::read_encoding(&config, &spec).unwrap();
        let tensors = dummy::tensors(Path::new(name), &spec, Bf16, &encoding).unwrap();
        let weights = Weights::find(&spec, &tensors).unwrap();
        for (index, gpu) in each_architecture(&gpu) {
            let kernels = kernels_of(&gpu, &weights, formats);
            // The tiles of a product are in rising order, so the last needs the most registers.
            let products = Vec::from_iter(kernels.iter().filter(|kernel| kernel.name == "product"));
            let products = [products[(5 * turn + index) % products.len()], products[products.len() - 1]];
            // Ampere and Ada differ only in their shared memory, so they take the models in turn.
            let takes_hot = gpu.is_hopper || turn % 2 == index % 2;
            for kernel in &kernels {
                let is_hot = HOT.contains(&kernel.name) && (kernel.name != "product" || products.contains(&kernel));
                sample.offer(kernel, index, is_hot && takes_hot);
            }
        }
    }
    sample_published_heads(&mut sample, &gpu);
    sample_published_encoders(&mut sample, &gpu);
    let Sample { taken, names, flaws, .. } = sample;
    assert!(flaws.is_empty(), "{} of {} variants have flaws:\n{}", flaws.len(), taken.len(), flaws.join("\n"));

    let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("../cuda/src/kernels").read_dir().unwrap();
    for file in files.map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
        let is_compiled = file.strip_suffix(".cu").is_none_or(|name| names.iter().all(|names| names.contains(name)));
        assert!(is_compiled, "no model here has the kernel {file}");
    }
}
