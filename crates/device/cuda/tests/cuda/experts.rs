//! Checks the routing of experts, with their counts and their products.

use flowrig_emulation::gpus;
use flowrig_interpreter::handmade::Kind;
use flowrig_interpreter::handmade::experts::{Case, ROUTINGS};
use flowrig_spec::Routing;

use crate::load;

#[test]
fn experts_match_the_interpreter_in_the_same_bits_in_any_batch() {
    let routing = |experts, chosen, normalises| Routing { normalises, ..Routing::softmax(experts, chosen) };
    // One CTA routes up to 16 rows, and places 512 pairs. Each case ends with the spacing of the experts that are held.
    let cases = [
        ([131, 70], 16, routing(5, 2, true), 1),
        ([520, 8], 17, routing(2, 2, true), 1),
        ([36, 20], 57, routing(67, 9, false), 3),
        ([36, 20], 3, routing(1024, 33, true), 31),
    ];
    for (index, gpu) in gpus().iter().enumerate() {
        // Only the products differ between the GPUs.
        for (sizes, rows, routing, spacing) in cases.into_iter().take(if index == 0 { cases.len() } else { 1 }) {
            let case = Case::new(Kind::F16, sizes, rows, routing, spacing);
            let mut device = load(&case.model, gpu).unwrap();
            let name = (rows, routing, gpu.is_hopper);
            let first = case.check(&mut device, 1e-2, name);
            assert!(case.outputs(&mut device) == first, "a launch leaves something behind in {name:?}");
        }
    }
}

#[test]
fn every_kind_of_routing_matches_the_interpreter() {
    for gpu in gpus().iter().take(1) {
        for routing in ROUTINGS {
            // In bf16, the first layer writes the operand of the second itself.
            let case = Case::new(Kind::Bf16, [36, 64], 9, routing, routing.experts.div_ceil(64));
            case.check(&mut load(&case.model, gpu).unwrap(), 3e-2, routing);
        }
    }
}
