//! Checks latent, sparse and shared attention, the indexer, and the projections of heads.

use flowrig_gpu::Adapter;
use flowrig_interpreter::handmade::attention_forms::{self, DENSE, LARGE, SPARSE, WIDE};
use flowrig_interpreter::handmade::{Kind, Load, heads, index};
use flowrig_quant::{CacheFormat, FloatFormat};

use crate::{adapters_by, load};

pub const F16: CacheFormat = CacheFormat::Float(FloatFormat::F16);
pub const TOLERANCE: f32 = 6e-3;
const SCORE_TOLERANCE: f32 = 3e-3;

pub fn on(adapter: &Adapter, check: impl FnOnce(Load)) {
    check(&|model| Box::new(load(model, adapter).unwrap()));
}

/// Returns an adapter for each way in which attention and the indexer multiply.
pub fn adapters() -> Vec<Adapter> {
    adapters_by(|features| (features.f16, features.cooperative))
}

/// A software GPU takes long to compile kernels, so the cases take the sets of features in turn.
#[test]
fn each_form_matches_the_interpreter_in_the_same_bits_however_it_is_cut() {
    for (case, adapter) in DENSE.into_iter().chain(SPARSE).zip(adapters().iter().cycle()) {
        on(adapter, |load| attention_forms::check(load, case, F16, TOLERANCE));
    }
}

#[test]
fn wide_heads_take_their_values_in_passes() {
    for (case, adapter) in WIDE.into_iter().rev().zip(adapters().iter().step_by(2)) {
        on(adapter, |load| attention_forms::check(load, case, F16, TOLERANCE));
    }
}

#[test]
fn an_indexer_chooses_as_the_interpreter_does() {
    for (case, adapter) in index::CASES.into_iter().zip(adapters().iter().cycle()) {
        on(adapter, |load| index::check(load, case, F16, SCORE_TOLERANCE));
    }
}

#[test]
fn rows_are_taken_in_rounds_if_the_scratch_memory_is_small() {
    let Some(mut adapter) = adapters().pop() else { return };
    adapter.max_buffer_bytes = 1 << 20;
    on(&adapter, |load| attention_forms::check(load, SPARSE[2], F16, TOLERANCE));
    on(&adapter, |load| index::check(load, index::CASES[2], F16, SCORE_TOLERANCE));
    on(&adapter, |load| index::check_long_context(load, index::CASES[2], [200_000, 3], F16, SCORE_TOLERANCE));
    // These weights are cut into parts in the middle of a head.
    on(&adapter, |load| heads::check(load, &[[5, 2, 500, 250]], Kind::F16, 1e-5));
}

#[test]
fn each_head_is_projected_by_its_own_matrix() {
    for adapter in adapters_by(|features| features.f16) {
        on(&adapter, |load| heads::check(load, &heads::CASES, Kind::F16, 1e-5));
    }
}

#[test]
#[ignore = "takes minutes on a software GPU"]
fn every_case_passes_with_every_set_of_features() {
    for adapter in adapters() {
        for case in [&DENSE[..], &SPARSE, &WIDE, &LARGE].concat() {
            on(&adapter, |load| attention_forms::check(load, case, F16, TOLERANCE));
        }
        for case in index::CASES.into_iter().chain(index::LARGE) {
            on(&adapter, |load| index::check(load, case, F16, SCORE_TOLERANCE));
        }
        for case in [index::LARGE[1], index::LARGE[2]] {
            on(&adapter, |load| index::check_long_context(load, case, [200_000, 3], F16, SCORE_TOLERANCE));
        }
    }
}
