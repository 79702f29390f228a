//! Checks and times the Gated DeltaNet and Mamba-2.

use flowrig_device::{Batch, Executable};
use flowrig_emulation::{is_emulated, is_exhaustive};
use flowrig_interpreter::handmade::scan::{self, CASES, Case};
use flowrig_interpreter::handmade::{Kind, Layer, Model, bits, span, values};
use flowrig_program::{Operation, Project, Store};
use flowrig_quant::Activation;
use flowrig_step::{Span, StateView, StateWrite};
use rand::prelude::*;

use crate::{gpus, load, on_first_gpu};

/// A sequence of this length has three runs, and more than one stage.
const LEN: usize = 43;

#[test]
fn published_heads_match_the_interpreter_in_the_same_bits_however_a_sequence_is_cut() {
    on_first_gpu(|load| scan::check(load, &CASES[..2], LEN));
}

/// Each shape takes up to four compiles, so the emulation gets one of each rule that is odd in every way.
#[test]
fn odd_heads_do_so_too() {
    let odd = [Case { shape: [2, 6, 129, 37], width: 6, ..CASES[2] }, CASES[5]];
    let extremes = [([1, 2, 256, 256], 16), ([2, 2, 4, 132], 2)];
    let extremes = extremes.map(|(shape, width)| [0, 1].map(|case| Case { shape, width, ..CASES[case] })).concat();
    let Some(gpu) = gpus().pop() else { return };
    let check = |cases| scan::check(&|model| Box::new(load(model, &gpu).unwrap()), cases, LEN);
    check(&odd);
    if !is_emulated() || is_exhaustive() {
        [&CASES[2..], &extremes].into_iter().for_each(check);
    }
}

#[test]
fn heads_and_filters_beyond_the_limits_are_refused() {
    let Some(gpu) = gpus().pop() else { return };
    for (shape, width, words) in [([1, 1, 8, 257], 4, "heads of 8 by 257"), ([1, 1, 8, 8], 17, "convolution of 17")] {
        let mut model = Model::new(1);
        Case { shape, width, ..CASES[0] }.declare(&mut model, &mut StdRng::seed_from_u64(0));
        let error = load(&model, &gpu).err().expect("it is refused").to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_result_that_is_passed_on_has_the_bits_of_one_that_is_stored() {
    const ROWS: usize = 15;
    let Some(gpu) = gpus().into_iter().next() else { return };
    let random = &mut StdRng::seed_from_u64(1);
    let mut model = Model::new(ROWS);
    let scan = CASES[0].declare(&mut model, random);
    let [inputs, inner] = [scan.input, scan.output].map(|id| model.program.buffers[id].columns);
    let linear = model.linear(vec![Layer::new(random, Kind::Bf16, [inner, 72], Activation::None)], None);
    let output = model.buffer(72);
    let project = Project { input: scan.output, norm: None, linear, output, store: Store::Overwrite };
    let operations = [Operation::Scan(scan), Operation::Project(project)];
    let mut loaded = load(&model, &gpu).unwrap();
    loaded.write_rows(scan.input, 0..ROWS, &values(random, ROWS * inputs));
    let [passed, stored] = [2, 1].map(|at_once| {
        let batch = loaded.prepare(&Batch::of_spans(2, &[span(0..1), span(0..9), span(0..3)]));
        operations.chunks(at_once).for_each(|operations| loaded.run(operations, batch).unwrap());
        loaded.submit().unwrap();
        bits(&loaded.read_rows(output, 0..ROWS).unwrap())
    });
    assert!(passed == stored);
}

/// Prints the time of one layer, for `spans` of so many `tokens` that each read and write a state.
fn time(case: Case, spans: usize, tokens: usize) {
    let random = &mut StdRng::seed_from_u64(0);
    let rows = spans * tokens;
    // A few sequences get more layers, so that their states do not stay in the L2 cache.
    let layers = if rows <= 64 { 48 } else { 2 };
    let mut model = Model::new(rows);
    model.settings.cache.max_sequences = spans;
    let scans = Vec::from_iter((0..layers).map(|_| case.declare(&mut model, random)));
    let mut loaded = load(&model, &gpus()[0]).unwrap();
    let input = values(random, tokens * model.program.buffers[scans[0].input].columns);
    scans.iter().for_each(|scan| loaded.write_rows(scan.input, 0..tokens, &input));
    let all = Vec::from_iter((0..spans as u32).map(|slot| {
        let state = StateView { read: Some(slot), writes: vec![StateWrite { end: 1 + tokens, slot }] };
        Span { state, ..span(1..1 + tokens) }
    }));
    let batch = loaded.prepare(&Batch::of_spans(0, &all));
    let us = loaded.time_scans(&scans, batch).unwrap() * 1e6 / layers as f64;
    let gb_s = (2 * spans * loaded.limits().cache.state_bytes / layers) as f64 / us / 1e3;
    let ns = 1e3 * us / rows as f64;
    println!("{us:8.1} us {ns:6.0} ns/token {gb_s:5.0} GB/s of states: {case:?}, {spans} spans of {tokens}");
}

#[test]
#[ignore = "measures a real GPU"]
fn time_scans() {
    assert!(!is_emulated(), "the emulation says nothing about speed");
    for (like, shape) in [(0, [16, 32, 128, 128]), (0, [16, 48, 128, 128]), (1, [8, 64, 128, 64])] {
        for (spans, tokens) in [(1, 1), (8, 1), (256, 1), (1, 8), (1, 9), (64, 4), (16, 128), (1, 2048)] {
            time(Case { shape, ..CASES[like] }, spans, tokens);
        }
    }
}
