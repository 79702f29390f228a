//! Runs the checks that all GPUs share: of sampling, convolutions, scans, gates and norms.

use flowrig_gpu::Features;
use flowrig_interpreter::handmade::{Load, convolution, rows, sampling, scan, streams};

use crate::{adapters_by, load};

/// Runs a check on one adapter for each value of `key`.
fn check_by<K: PartialEq>(key: impl Fn(Features) -> K, check: impl Fn(Load)) {
    for adapter in adapters_by(key) {
        check(&|model| Box::new(load(model, &adapter).unwrap()));
    }
}

#[test]
fn whole_vocabularies_of_logprobs_come_back_for_more_rows_than_one_buffer_of_scores_holds() {
    check_by(|features| features.subgroups, sampling::check_whole_vocabularies);
}

#[test]
fn answers_are_those_of_the_host() {
    let cases = [(3, 1, 1.0), (64, 61, 1.0), (1030, 1025, 1.0), (1024, 1024, 1e3), (9000, 9000, 1e3)];
    check_by(|features| features.subgroups, |load| sampling::check_answers(load, &cases));
}

#[test]
fn an_awaited_token_is_penalised_as_the_token_that_it_stands_for() {
    check_by(|_| (), |load| sampling::check_awaited_tokens(load, 20));
}

#[test]
fn a_convolution_matches_the_interpreter_in_the_same_bits_however_its_state_travels() {
    check_by(|_| (), convolution::check);
}

#[test]
fn operations_on_streams_match_the_interpreter() {
    check_by(|_| (), streams::check);
}

#[test]
fn a_scan_matches_the_interpreter_in_the_same_bits_however_its_state_travels() {
    check_by(|_| (), |load| scan::check(load, &scan::CASES, 24));
}

#[test]
fn gates_match_the_interpreter() {
    check_by(|_| (), rows::check_gates);
}

#[test]
fn a_normalised_row_is_added() {
    check_by(|features| features.subgroups, |load| rows::check_norms(load, &[1, 63, 1024, 1100]));
}
