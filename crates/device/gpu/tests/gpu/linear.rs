//! Checks projections in every format and with every tile, embeddings and selections.

use flowrig_gpu::{Adapter, GpuExecutable, Tile};
use flowrig_interpreter::handmade::products::{self, CASES, Case};
use flowrig_interpreter::handmade::{KINDS, Kind, Model};

use crate::{adapters_by, load, product_tolerance};

pub fn check(adapter: &Adapter, checks: &[(Case, Kind, Vec<Tile>)]) {
    let cases =
        Vec::from_iter(checks.iter().map(|&(case, kind, _)| (case, kind, product_tolerance(kind, adapter.features))));
    let load = |model: &Model| Box::new(load(model, adapter).unwrap());
    products::check(&cases, load, |_, index| checks[index].2.clone(), GpuExecutable::use_tile);
}

/// `choose_tiles` is given all tiles, and a number that changes with the kind and with the adapter.
fn check_kinds(kinds: &[Kind], choose_tiles: impl Fn(Vec<Tile>, usize) -> Vec<Tile>) {
    for (first_turn, adapter) in Adapter::for_tests().into_iter().enumerate() {
        let of_kind = |(turn, &kind)| CASES.map(|case| (case, kind, choose_tiles(Tile::all(adapter.features), turn)));
        check(&adapter, &Vec::from_iter((first_turn..).zip(kinds).flat_map(of_kind)));
    }
}

#[test]
fn every_tile_gives_the_interpreters_product_in_the_same_bits() {
    check_kinds(&KINDS[..2], |all, _| all);
}

/// This takes only a small and a large tile for each format, since a software adapter needs seconds to compile each.
#[test]
fn tiles_agree_on_weights_in_groups_too() {
    check_kinds(&KINDS[2..], |all, turn| vec![all[turn % 2], all[2 + turn / 2 % 2]]);
}

#[test]
fn weights_larger_than_a_binding_are_split() {
    for mut adapter in adapters_by(|features| (features.f16, features.cooperative.is_some())) {
        adapter.max_buffer_bytes = 1 << 20;
        let tiles = &Tile::all(adapter.features)[..1];
        let large = |(kind, case)| (Case { rows: 2, inputs: 2200, outputs: 601, ..case }, kind, tiles.to_vec());
        check(&adapter, &[(Kind::F16, CASES[0]), (Kind::Calibrated, CASES[6])].map(large));
        // Tables are never reordered.
        let kinds = Vec::from_iter(KINDS.into_iter().filter(|&kind| kind != Kind::Calibrated));
        products::check_tables(&kinds, &|model| Box::new(load(model, &adapter).unwrap()));
    }
}
