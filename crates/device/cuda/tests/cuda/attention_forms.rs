//! Checks latent, sparse and shared attention, the indexer, and the projections of heads.

use flowrig_cuda::Gpu;
use flowrig_interpreter::handmade::attention_forms::{self, Case, DENSE, Form, LARGE, SPARSE, WIDE};
use flowrig_interpreter::handmade::{Kind, Layer, Model, batch_of, bits, heads, index, values};
use flowrig_program::{Operation, Project, ProjectHeads, Store};
use flowrig_quant::Activation;
use flowrig_quant::CacheFormat::{self, Int4, Int8};
use rand::prelude::*;

use crate::attention::{BF16, F16, small_gpus, tolerance_of};
use crate::{load, on_first_gpu};

pub fn check_attention(gpu: &Gpu, case: Case, format: CacheFormat) {
    // The error of a grid that the first channel gathers grows with the root of the channels.
    let growth = if format == Int4 { (case.shape[3] as f32 / 128.0).sqrt().max(1.0) } else { 1.0 };
    attention_forms::check(&|model| Box::new(load(model, gpu).unwrap()), case, format, growth * tolerance_of(format));
}

/// A score may be off by six times the rounding of the queries, or of a code that went the other way.
fn score_tolerance(format: CacheFormat) -> f32 {
    if format == F16 { 6.0 / 2048.0 } else { 6.0 / 256.0 }
}

fn check_index(gpu: &Gpu, case: index::Case, format: CacheFormat) {
    index::check(&|model| Box::new(load(model, gpu).unwrap()), case, format, score_tolerance(format));
}

fn check_long_context(gpu: &Gpu, case: index::Case, positions: usize, format: CacheFormat) {
    let tolerance = score_tolerance(format);
    index::check_long_context(&|model| Box::new(load(model, gpu).unwrap()), case, [positions, 3], format, tolerance);
}

/// In the latent case a sparse row has two tasks, of which one is half empty, and long contexts are split.
#[test]
fn each_form_matches_the_interpreter_in_the_same_bits_however_it_is_cut() {
    let split = Case { selection: Some([1, 270]), ..Case::new(Form::Latent, [35, 1, 6, 42, 6], 280) };
    let cases = [(split, Int8), (SPARSE[1], BF16), (DENSE[2], F16)];
    for ((case, format), gpu) in cases.into_iter().zip(small_gpus().iter().cycle()) {
        check_attention(gpu, case, format);
    }
}

#[test]
fn an_indexer_chooses_as_the_interpreter_does() {
    let Some(gpu) = small_gpus().into_iter().next() else { return };
    check_index(&gpu, index::Case { len: 100, ..index::CASES[1] }, Int8);
    check_long_context(&gpu, index::Case { len: 300, ..index::CASES[2] }, 20_000, F16);
}

#[test]
fn each_head_is_projected_by_its_own_matrix() {
    on_first_gpu(|load| heads::check(load, &heads::CASES[1..2], Kind::F16, 2e-3));
}

#[test]
fn a_product_gets_the_same_bits_from_projected_heads_directly() {
    let random = &mut StdRng::seed_from_u64(5);
    let mut model = Model::new(24);
    let [linear, next] = [[20, 2 * 56], [128, 16]]
        .map(|shape| model.linear(vec![Layer::new(random, Kind::Bf16, shape, Activation::None)], None));
    let [input, middle, output] = [2 * 28, 128, 16].map(|columns| model.buffer(columns));
    let operations = [
        Operation::ProjectHeads(ProjectHeads { input, heads: 2, passed: 8, linear, output: middle }),
        Operation::Project(Project { input: middle, norm: None, linear: next, output, store: Store::Overwrite }),
    ];
    let inputs = values(random, 24 * 2 * 28);
    on_first_gpu(|load| {
        let mut gpu = load(&model);
        gpu.write_rows(input, 0..24, &inputs);
        let [direct, apart] = [2, 1].map(|together| {
            let batch = gpu.prepare(&batch_of(3..22));
            operations.chunks(together).for_each(|operations| gpu.run(operations, batch).unwrap());
            gpu.submit().unwrap();
            bits(&gpu.read_rows(output, 3..22).unwrap())
        });
        assert!(direct == apart);
    });
}

/// Runs a check in each format, of which each GPU gets one in floats and one in codes.
pub fn in_every_format(check: impl Fn(&Gpu, CacheFormat)) {
    let gpus = small_gpus();
    let turns = gpus.iter().flat_map(|gpu| [gpu; 2]).cycle();
    [BF16, Int8, F16, Int4].into_iter().zip(turns).for_each(|(format, gpu)| check(gpu, format));
}

#[test]
#[ignore = "takes minutes on the emulation"]
fn every_form_passes_in_every_format() {
    for case in [&DENSE[..], &SPARSE, &WIDE].concat() {
        in_every_format(|gpu, format| check_attention(gpu, case, format));
    }
}

#[test]
#[ignore = "takes minutes on the emulation"]
fn every_form_passes_at_the_sizes_of_real_models() {
    LARGE.into_iter().for_each(|case| in_every_format(|gpu, format| check_attention(gpu, case, format)));
}

#[test]
#[ignore = "takes minutes on the emulation"]
fn every_indexer_and_projection_passes_at_the_sizes_of_real_models() {
    for case in index::CASES.into_iter().chain(index::LARGE) {
        in_every_format(|gpu, format| check_index(gpu, case, format));
    }
    for ((case, format), gpu) in index::LARGE[1..].iter().zip([BF16, Int8]).zip(small_gpus().iter().cycle()) {
        check_long_context(gpu, *case, 200_000, format);
    }
    on_first_gpu(|load| heads::check(load, &heads::CASES, Kind::F16, 2e-3));
    on_first_gpu(|load| heads::check(load, &heads::CASES, Kind::Bf16, 1.6e-2));
}
