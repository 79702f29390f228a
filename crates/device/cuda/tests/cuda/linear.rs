//! Checks projections in every format and with every tile, results that go straight into the next product, embeddings,
//! and the tuner.

use flowrig_cuda::{CudaExecutable, DiskCache, Gpu};
use flowrig_device::{Device, Executable};
use flowrig_emulation::is_emulated;
use flowrig_interpreter::handmade::products::{self, CASES, Case, ENCODER_CASES};
use flowrig_interpreter::handmade::{KINDS, Kind, Layer, Model, batch_of, bits, values};
use flowrig_program::{Operation, Project, Store};
use flowrig_quant::groups::{Codes, Layout};
use flowrig_quant::{Activation, Gate};
use flowrig_weights::Fp8Scaling;
use rand::prelude::*;
use rayon::prelude::*;

use crate::{gpus, load};

/// These levels span more than seven bits, as those of GGUF's IQ4_NL do.
const SPREAD: Layout = Layout {
    codes: Codes::Four([-127, -99, -80, -61, -45, -30, -18, -7, 2, 11, 24, 40, 55, 70, 90, 120]),
    group: 32,
    has_minima: false,
};

/// This case goes round the ring of stages, and has several tiles of weights and of tokens for the largest tile.
const LARGE: Case = Case { rows: 530, inputs: 4200, outputs: 700, activation: Activation::None, size: 1.0 };

fn all_kinds() -> Vec<Kind> {
    [&[Kind::Bf16, Kind::Groups(SPREAD, SPREAD)], &KINDS[..]].concat()
}

/// The error comes from rounding the activations, except with FP8, to which the interpreter rounds them too.
fn tolerance(kind: Kind) -> f32 {
    match kind {
        Kind::Bf16 => 1e-2,
        Kind::Int8 => 4e-2,
        _ => 3e-3,
    }
}

/// A real GPU tries every case with every tile. The emulation has to compile each pair of a tile and an activation, so
/// it tries one in `spacing` of the tiles.
fn check(cases: &[Case], kind: Kind, spacing: usize) {
    let large = [LARGE].into_iter().filter(|_| !is_emulated());
    let cases = Vec::from_iter(cases.iter().copied().chain(large));
    let spacing = if is_emulated() { spacing } else { 1 };
    gpus().par_iter().filter(|gpu| gpu.multiplies_fp8() || !matches!(kind, Kind::Fp8(_))).for_each(|gpu| {
        cases.par_iter().enumerate().for_each(|(index, &case)| {
            let tiles = |loaded: &CudaExecutable, linear| {
                loaded.tiles(linear).into_iter().rev().skip(index % spacing).step_by(spacing).collect()
            };
            let checks = [(case, kind, tolerance(kind))];
            products::check(&checks, |model| Box::new(load(model, gpu).unwrap()), tiles, CudaExecutable::use_tile);
        });
    });
}

#[test]
fn every_tile_gives_the_interpreters_product_in_the_same_bits() {
    check(&CASES, Kind::Bf16, 7);
}

#[test]
fn the_activations_of_encoders_are_the_interpreters() {
    check(&ENCODER_CASES[..3], Kind::F16, 1000);
}

#[test]
fn tiles_agree_on_weights_in_groups_too() {
    check(&CASES[3..5], Kind::Calibrated, 3);
}

#[test]
fn tiles_agree_on_fp8_with_scales_for_rows_and_for_blocks() {
    check(&CASES[3..5], Kind::Fp8(Fp8Scaling::Rows), 16);
    check(&CASES[3..5], Kind::Fp8(Fp8Scaling::Blocks { offset: 127 }), 8);
}

#[test]
fn every_format_is_widened_to_the_interpreters_weights() {
    let kinds = all_kinds().into_par_iter().filter(|kind| !matches!(kind, Kind::Bf16 | Kind::Calibrated));
    kinds.for_each(|kind| check(&CASES[4..5], kind, 14));
}

#[test]
fn tokens_are_embedded_from_tables_in_every_format() {
    gpus()
        .iter()
        .take(1)
        .for_each(|gpu| products::check_tables(&all_kinds(), &|model| Box::new(load(model, gpu).unwrap())));
}

/// Returns a feed-forward network in bf16, as a program.
fn network(rows: usize) -> Model {
    let random = &mut StdRng::seed_from_u64(3);
    let mut model = Model::new(rows);
    let [hidden, inner] = [72, 128].map(|columns| model.buffer(columns));
    let [gate_up, down] = [([72, 128], Activation::Gated(Gate::Silu)), ([128, 72], Activation::None)]
        .map(|(shape, activation)| model.linear(vec![Layer::new(random, Kind::Bf16, shape, activation)], None));
    let norm = Some(model.norm(values(random, 72)));
    model.program.forward = vec![
        Operation::Project(Project { input: hidden, norm, linear: gate_up, output: inner, store: Store::Overwrite }),
        Operation::Project(Project { input: inner, norm: None, linear: down, output: hidden, store: Store::Add }),
    ];
    model
}

/// Runs the network on some rows, with so many operations in each call, and returns the bits of its output.
fn run_network(model: &Model, loaded: &mut CudaExecutable, rows: usize, at_once: usize) -> Vec<u32> {
    loaded.write_rows(0, 0..rows, &values(&mut StdRng::seed_from_u64(4), 72 * rows));
    let batch = loaded.prepare(&batch_of(0..rows));
    model.program.forward.chunks(at_once).for_each(|operations| loaded.run(operations, batch).unwrap());
    bits(&loaded.read_rows(0, 0..rows).unwrap())
}

#[test]
fn a_result_that_is_passed_on_has_the_bits_of_one_that_is_stored() {
    let model = network(67);
    for gpu in gpus() {
        let mut loaded = load(&model, &gpu).unwrap();
        for rows in [1, 5, 67] {
            assert!(
                run_network(&model, &mut loaded, rows, 2) == run_network(&model, &mut loaded, rows, 1),
                "{rows} rows"
            );
        }
    }
}

#[test]
fn tuning_changes_no_bit_and_is_done_once() {
    let Some(gpu) = gpus().into_iter().next() else { return };
    let mut model = network(1);
    let expected = run_network(&model, &mut load(&model, &gpu).unwrap(), 1, 2);
    let folder = tempfile::tempdir().unwrap();
    let gpu = Gpu { tunes: true, cache: DiskCache { folder: Some(folder.path().into()) }, ..gpu };
    model.settings.tunes = true;
    let [searched, remembered] = [(); 2].map(|()| {
        let mut loaded = load(&model, &gpu).unwrap();
        assert_eq!(run_network(&model, &mut loaded, 1, 2), expected);
        loaded.kernel_texts().len()
    });
    assert!(remembered < searched, "the second load compiles {remembered} kernels, and the first {searched}");
}
