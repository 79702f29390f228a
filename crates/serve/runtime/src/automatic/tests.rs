//! Checks the automatic choice on a software adapter, and the excerpt that its trial runs.

use std::collections::HashSet;
use std::mem::discriminant;
use std::path::{Path, PathBuf};

use flowrig_checkpoint::Folder;
use flowrig_gpu::backend::GpuHardware;
use flowrig_gpu::{Adapter, Kind};
use flowrig_weights::read_spec;

use super::*;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../fixtures").join(name)
}

fn with_tokenizer(family: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let own =
        ["config.json", "model.safetensors"].map(|file| fixture("families/transformers-5").join(family).join(file));
    for file in own.into_iter().chain([fixture("chat-bf16/tokenizer.json")]) {
        std::fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    folder
}

/// Describes what the automatic choice makes of `adapter`, with its features, if it takes it.
fn choice(adapter: &Adapter, model: &Path, kv_cache_memory_bytes: Option<usize>) -> Option<String> {
    let settings = ModelSettings { kv_cache_memory_bytes, ..ModelSettings::new(model.to_str().unwrap()) };
    let options = device_options(&settings, None);
    let mut search = Search { candidates: [GpuHardware::boxed(adapter.clone(), &options)].into(), ..Search::default() };
    let taken = search.next(&ModelFiles::read(&settings).unwrap(), &settings, &options).unwrap();
    taken.map(|hardware| hardware.to_string())
}

#[test]
fn an_excerpt_has_every_kind_of_operation_and_each_once() {
    for (family, sublayers) in [("gemma2", 3), ("lfm2", 3), ("qwen3_moe-partly-dense", 3), ("granite", 2)] {
        let folder = Folder::locate(fixture("families/transformers-5").join(family).to_str().unwrap(), None).unwrap();
        let (spec, tensors) = (read_spec(&folder).unwrap(), folder.tensors().unwrap());
        let whole = Weights::find(&spec, &tensors).unwrap();
        let kinds = |weights: &Weights| {
            let program = &weights.program;
            let operations = HashSet::<_>::from_iter(program.forward.iter().chain(&program.head).map(discriminant));
            (operations, HashSet::<_>::from_iter(program.windows.clone()))
        };
        let excerpt = whole.excerpt(None);
        assert_eq!(kinds(&excerpt), kinds(&whole), "{family}");
        let in_layers = excerpt.program.linears.iter().filter(|linear| linear.name.layer.is_some());
        // Each sublayer has two linear layers, and a mixture also has its router.
        assert_eq!(in_layers.count() / 2, sublayers, "{family}");
    }
}

#[test]
fn a_failed_load_goes_on_to_the_next_gpu_and_then_to_the_cpu() {
    let Some(adapter) = Adapter::for_tests().pop() else { return };
    let settings = ModelSettings::new(fixture("chat-bf16").to_str().unwrap());
    let files = ModelFiles::read(&settings).unwrap();
    let gpu = || GpuHardware::boxed(adapter.clone(), &device_options(&settings, None));
    let attempts = |error: fn() -> anyhow::Error| {
        let search = Some(Search { candidates: [gpu()].into(), ..Search::default() });
        let mut loader = ModelLoader { settings: &settings, hardware: gpu(), group: None, search };
        let mut names = Vec::new();
        let load = |loader: &ModelLoader| {
            names.push(loader.hardware.name());
            Err::<(), _>(error())
        };
        assert!(loader.retrying(&files, load).is_err());
        names
    };
    let of_device = || anyhow::Error::from(LoadError::Device(ErrorKind::OutOfMemory.into())).context("advice");
    assert_eq!(attempts(of_device), [adapter.name(), adapter.name(), "the CPU".into()]);
    assert_eq!(attempts(|| anyhow!("a flag is wrong")), [adapter.name()]);
}

/// This model has an indexer, and a table on disk that depends on the tokens' ids.
#[test]
fn a_sound_gpu_passes_with_a_sparse_model() {
    let Some(adapter) = Adapter::for_tests().pop() else { return };
    assert_eq!(choice(&adapter, with_tokenizer("qwen4_moe").path(), None), Some(adapter.to_string()));
}

#[test]
fn a_gpu_is_taken_with_the_features_that_work_if_the_model_fits() {
    let Some(mut adapter) = Adapter::for_tests().into_iter().next() else { return };
    // LFM2's first layers have states and no attention.
    let lfm2 = with_tokenizer("lfm2");
    let chat = fixture("chat-bf16");
    for model in
        [&chat, &fixture("stored/int4-v1"), &fixture("gguf/mixtral-quantized-00001-of-00002.gguf"), lfm2.path()]
    {
        assert_eq!(choice(&adapter, model, None), Some(adapter.to_string()), "{model:?}");
    }
    assert_eq!(choice(&adapter, &chat, Some(4000 << 30)), None);
    // This imitates a driver that is wrong about its subgroups, which leaves a tile too few threads. That could
    // hang a real GPU.
    let is_software = adapter.kind() == Kind::Software;
    if let Some(matrices) = adapter.features.cooperative.as_mut().filter(|_| is_software) {
        matrices.subgroup_size = 1;
        let taken = choice(&adapter, &chat, None);
        adapter.features.cooperative = None;
        assert_eq!(taken, Some(adapter.to_string()));
    }
}
