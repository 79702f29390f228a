//! Runs the handmade checks on the CPU. Its products have more tests in the kernels' crate.

use flowrig_cpu::{Cpu, Isa};
use flowrig_interpreter::handmade::{
    Kind, Load, attention_forms, convolution, encoder_rows, index, products, rows, scan, self_attention, streams,
};
use flowrig_quant::{CacheFormat, FloatFormat};

fn on_each_isa(threads: usize, check: impl Fn(Load)) {
    for isa in Isa::available() {
        let cpu = Cpu::new(isa, threads).unwrap();
        check(&|model| cpu.load_handmade(model.program.clone().into(), model.parameters(), &model.settings).unwrap());
    }
}

#[test]
fn a_convolution_matches_the_interpreter_in_the_same_bits_however_its_state_travels() {
    on_each_isa(1, convolution::check);
}

/// One thread takes whole heads, while three share the columns of a head.
#[test]
fn a_scan_matches_the_interpreter_in_the_same_bits_however_its_state_travels() {
    for threads in [1, 3] {
        on_each_isa(threads, |load| scan::check(load, &scan::CASES, 24));
    }
}

#[test]
fn gates_match_the_interpreter() {
    on_each_isa(2, rows::check_gates);
}

#[test]
fn columns_are_normalised() {
    on_each_isa(2, |load| rows::check_norms(load, &[1, 63, 70, 1100]));
}

#[test]
fn operations_on_streams_match_the_interpreter() {
    on_each_isa(2, streams::check);
}

/// Each format of the cache comes with how far attention may be off. A value near the middle of two codes may be
/// rounded to the other.
const CACHES: [(CacheFormat, f32); 5] = [
    (CacheFormat::Float(FloatFormat::F32), 2e-5),
    (CacheFormat::Float(FloatFormat::F16), 6e-3),
    (CacheFormat::Float(FloatFormat::Bf16), 4e-2),
    (CacheFormat::Int8, 4e-2),
    (CacheFormat::Int4, 4e-2),
];

#[test]
fn each_form_of_attention_matches_the_interpreter_in_the_same_bits_however_it_is_cut() {
    on_each_isa(2, |load| {
        for case in [&attention_forms::DENSE[..], &attention_forms::SPARSE, &attention_forms::WIDE].concat() {
            CACHES.into_iter().for_each(|(format, tolerance)| attention_forms::check(load, case, format, tolerance));
        }
    });
}

#[test]
fn an_indexer_chooses_as_the_interpreter_does() {
    on_each_isa(2, |load| {
        for (format, tolerance) in CACHES {
            index::CASES.into_iter().for_each(|case| index::check(load, case, format, tolerance / 2.0));
        }
        index::check_long_context(load, index::CASES[2], [200_000, 3], CACHES[0].0, CACHES[0].1 / 2.0);
    });
}

#[test]
fn the_tokens_of_a_crop_see_each_other_in_the_same_bits_however_the_prompt_is_cut() {
    for (threads, caches) in [(1, [0, 2, 3].as_slice()), (3, &[0, 2, 4])] {
        on_each_isa(threads, |load| {
            for (format, tolerance) in caches.iter().map(|&index| CACHES[index]) {
                let check = |case| attention_forms::check(load, case, format, tolerance);
                attention_forms::WITH_CROPS.into_iter().for_each(check);
            }
        });
    }
}

#[test]
fn an_encoders_attention_matches_the_interpreter_in_the_same_bits_in_any_batch_and_any_pieces() {
    for (threads, (format, tolerance)) in [1, 3].into_iter().flat_map(|own| [(own, CACHES[0]), (own, CACHES[2])]) {
        let cases = [&self_attention::CASES[..], &self_attention::LONG].concat();
        on_each_isa(threads, |load| {
            cases.iter().for_each(|&case| self_attention::check(load, case, format, tolerance))
        });
    }
}

#[test]
fn an_encoders_small_operations_match_the_interpreter() {
    for threads in [1, 3] {
        on_each_isa(threads, |load| {
            encoder_rows::check_embeddings(load, &[Kind::Bf16, Kind::F16, Kind::Int8, Kind::Int4]);
            encoder_rows::check_centred_norms(load, &[1, 63, 384, 1100]);
            encoder_rows::check_maps(load);
            encoder_rows::check_pooling(load, &[1, 70]);
        });
    }
}

#[test]
fn an_encoders_activations_match_the_interpreter() {
    let kinds = [(Kind::F16, 1e-5), (Kind::Bf16, 1e-2), (Kind::Int8, 4e-2)];
    let checks = kinds.map(|(kind, tolerance)| products::ENCODER_CASES.map(|case| (case, kind, tolerance))).concat();
    on_each_isa(3, |load| products::check(&checks, load, |_, _| vec![()], |_, ()| {}));
}
