//! Checks the operations of encoders, and attention within crops.

use flowrig_gpu::Tile;
use flowrig_interpreter::handmade::attention_forms::{self, WITH_CROPS};
use flowrig_interpreter::handmade::products::ENCODER_CASES;
use flowrig_interpreter::handmade::self_attention::{self, CASES, LONG};
use flowrig_interpreter::handmade::{Kind, encoder_rows};

use crate::attention_forms::{F16, TOLERANCE, adapters, on};
use crate::{adapters_by, linear};

/// A software GPU takes long to compile kernels, so the cases take the sets of features in turn. The first needs two
/// rounds, and the last has all extras.
#[test]
fn a_row_sees_its_segment_in_the_same_bits_however_it_is_cut() {
    for (case, adapter) in [CASES[0], CASES[2], CASES[5]].into_iter().zip(adapters().iter().rev().cycle()) {
        on(adapter, |load| self_attention::check(load, case, F16, TOLERANCE));
    }
}

#[test]
fn the_tokens_of_a_crop_see_each_other() {
    for (&case, adapter) in WITH_CROPS[..2].iter().zip(adapters().iter().cycle()) {
        on(adapter, |load| attention_forms::check(load, case, F16, TOLERANCE));
    }
}

#[test]
fn embeddings_layer_norms_maps_and_pooling_match_the_interpreter() {
    for adapter in adapters_by(|_| ()) {
        on(&adapter, |load| {
            encoder_rows::check_embeddings(load, &[Kind::F16, Kind::Int8]);
            encoder_rows::check_centred_norms(load, &[1, 63, 1100]);
            encoder_rows::check_maps(load);
            encoder_rows::check_pooling(load, &[1, 70]);
        });
    }
}

#[test]
fn products_apply_the_activations_of_encoders() {
    for adapter in adapters_by(|_| ()) {
        let tiles = Tile::all(adapter.features);
        linear::check(&adapter, &ENCODER_CASES.map(|case| (case, Kind::F16, vec![tiles[0], tiles[2]])));
    }
}

#[test]
#[ignore = "takes minutes on a software GPU"]
fn every_case_of_an_encoder_passes_with_every_set_of_features() {
    for adapter in adapters() {
        for case in CASES.into_iter().chain(LONG) {
            on(&adapter, |load| self_attention::check(load, case, F16, TOLERANCE));
        }
        for case in WITH_CROPS {
            on(&adapter, |load| attention_forms::check(load, case, F16, TOLERANCE));
        }
    }
}
