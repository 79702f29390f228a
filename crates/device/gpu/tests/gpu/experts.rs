//! Checks mixtures of experts: their routing, their counts, and their products with every tile.

use flowrig_gpu::{Adapter, Tile};
use flowrig_interpreter::handmade::experts::{Case, ROUTINGS};
use flowrig_interpreter::handmade::{Kind, bits};
use flowrig_spec::Routing;

use crate::{load, product_tolerance};

fn check(adapter: &Adapter, kind: Kind, rows: usize, routing: Routing, spacing: usize) {
    let name = (kind, rows, routing, adapter.features);
    let case = Case::new(kind, [131, 70], rows, routing, spacing);
    let mut gpu = load(&case.model, adapter).unwrap();
    let whole = case.check(&mut gpu, 3.0 * product_tolerance(kind, adapter.features), name);
    for tile in Tile::all(adapter.features).into_iter().step_by(if kind == Kind::F16 { 1 } else { 2 }) {
        gpu.use_tile(tile);
        assert!(bits(&case.outputs(&mut gpu)) == bits(&whole), "{tile:?} changes the bits of {name:?}");
    }
}

#[test]
fn experts_match_the_interpreter_in_the_same_bits_with_any_tile() {
    let routing = |experts, chosen, normalises| Routing { normalises, ..Routing::softmax(experts, chosen) };
    for adapter in Adapter::for_tests() {
        check(&adapter, Kind::F16, 1, routing(1, 1, true), 1);
        check(&adapter, Kind::F16, 67, routing(5, 2, true), 1);
        check(&adapter, Kind::Calibrated, 18, routing(67, 9, false), 3);
        // The first layer's weights then need two bindings.
        let mut narrow = adapter.clone();
        narrow.max_buffer_bytes = 1 << 20;
        check(&narrow, Kind::F16, 3, routing(24, 12, true), 1);
    }
}

#[test]
fn every_kind_of_routing_matches_the_interpreter() {
    for adapter in Adapter::for_tests().iter().take(1) {
        for routing in ROUTINGS {
            let case = Case::new(Kind::F16, [36, 20], 9, routing, routing.experts.div_ceil(64));
            let tolerance = 3.0 * product_tolerance(Kind::F16, adapter.features);
            case.check(&mut load(&case.model, adapter).unwrap(), tolerance, routing);
        }
    }
}
