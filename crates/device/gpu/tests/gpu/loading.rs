//! Checks what a GPU refuses, how it sizes a step, and how it moves and measures memory.

use flowrig_device::Executable;
use flowrig_gpu::Unit;
use flowrig_interpreter::handmade::{Model, scan};
use flowrig_program::{PagedCache, Program};
use flowrig_spec::ModelSpec;
use rand::prelude::*;

use crate::{adapters_by, load};

#[test]
fn what_does_not_fit_is_refused_with_a_remedy() {
    for mut adapter in adapters_by(|_| ()) {
        for (key_head_size, value_head_size) in [(528, 64), (64, 528)] {
            let mut model = Model::new(1);
            model.program.paged_caches.push(PagedCache { table: 0, kv_heads: 1, key_head_size, value_head_size });
            let error = load(&model, &adapter).err().unwrap().to_string();
            assert!(error.contains("`head_dim` is 528") && error.contains("--device cpu"), "{error}");
        }
        let mut model = Model::new(1);
        scan::Case { shape: [1, 1, 257, 8], ..scan::CASES[0] }.declare(&mut model, &mut StdRng::seed_from_u64(0));
        let error = load(&model, &adapter).err().unwrap().to_string();
        assert!(error.contains("`linear_key_head_dim` or Mamba state size is 257"), "{error}");

        adapter.max_buffer_bytes = 1 << 20;
        let mut model = Model::new(4097);
        model.buffer(64);
        let error = load(&model, &adapter).err().unwrap().to_string();
        assert!(error.contains("not 1048832; lower --max-num-batched-tokens"), "{error}");
    }
}

#[test]
fn a_step_is_cut_to_what_a_binding_holds() {
    let config = include_str!("../../../../../fixtures/chat-bf16/config.json").parse().unwrap();
    let spec = ModelSpec::from_config(&config).unwrap();
    let program = Program::lower(&spec, &spec.whole());
    for mut adapter in adapters_by(|_| ()) {
        adapter.max_buffer_bytes = 1 << 20;
        let rows = adapter.step_rows(&program, 1 << 20);
        let loads = |rows| load(&Model::with_random_parameters(program.clone(), rows), &adapter).is_ok();
        assert!(loads(rows) && !loads(rows + 1), "{rows}");
        assert_eq!(adapter.step_rows(&program, 7), 7);
    }
}

#[test]
fn writes_larger_than_the_staging_memory_arrive_whole() {
    for adapter in adapters_by(|_| ()) {
        let mut model = Model::new(2500);
        let buffer = model.buffer(4096);
        let mut gpu = load(&model, &adapter).unwrap();
        let all = Vec::from_iter((0..2500 * 4096).map(|index| index as f32));
        gpu.write_rows(buffer, 0..2500, &all);
        assert!(gpu.read_rows(buffer, 0..2500).unwrap() == all);
    }
}

#[test]
fn each_unit_has_a_peak() {
    for adapter in adapters_by(|_| ()) {
        let peaks = adapter.measure_peaks().unwrap();
        assert_eq!(peaks.matrix_operations.is_some(), adapter.features.cooperative.is_some());
        for unit in [Unit::Memory, Unit::Floats, Unit::Integers, Unit::Matrices] {
            assert!(peaks.rate(unit).is_normal(), "{peaks:?}");
        }
    }
}
