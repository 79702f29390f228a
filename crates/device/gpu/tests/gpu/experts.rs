use flowrig_gpu::{Adapter, Gpu, Tile};
use flowrig_model::{Device, Mixed, Tally};
use flowrig_quant::{Activation, Gate};
use flowrig_spec::Routing;
use rand::prelude::*;

use crate::layers::{Kind, Layer};
use crate::{EPSILON, assert_close, bits, matrix, normalised, values};

const HIDDEN: usize = 131;
const INNER: usize = 70;

/// Of equal scores, the first wins.
fn picks(scores: &[f32], Routing { chosen, normalises, .. }: Routing) -> Vec<(usize, f32)> {
    let mut ranked = Vec::from_iter(scores.iter().map(|score| score.exp()).enumerate());
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let total: f32 = ranked[..if normalises { chosen } else { ranked.len() }].iter().map(|pick| pick.1).sum();
    ranked[..chosen].iter().map(|&(expert, weight)| (expert, weight / total)).collect()
}

/// Every `spacing`-th expert is held. With all, the result is added in place.
fn check(adapter: &Adapter, kind: Kind, rows: usize, routing: Routing, spacing: usize) {
    let (mut gpu, random) = (Gpu::new(adapter).unwrap().with_tallies(true), &mut StdRng::seed_from_u64(6));
    let expert = |_| {
        [([HIDDEN, INNER], Activation::Gated(Gate::Silu)), ([INNER, HIDDEN], Activation::None)]
            .map(|(shape, activation)| Layer::new(random, kind, shape, activation))
    };
    let layers = Vec::from_iter((0..routing.experts).map(expert));
    let (tally, gains) = (Tally::new(0, (0..routing.experts).step_by(spacing).collect()), values(random, HIDDEN));
    let sources = [0, 1].map(|half| Layer::source(tally.experts.iter().map(|&expert| &layers[expert][half]).collect()));
    let norm = gpu.norm(gains.clone(), EPSILON).unwrap();
    let experts = gpu.pack_experts(norm, tally.clone(), sources).unwrap();

    // Whole numbers make ties, and the first expert gets nearly all rows.
    let mut scores =
        Vec::from_iter(values(random, (rows + 1) * routing.experts).into_iter().map(|score| (3.0 * score).round()));
    scores.iter_mut().step_by(routing.experts).for_each(|score| *score += 4.0);
    let (input, mut expected, mut counts) = (values(random, (rows + 1) * HIDDEN), Vec::new(), vec![0; routing.experts]);
    for (input, scores) in input.chunks(HIDDEN).zip(scores.chunks(routing.experts)).skip(1) {
        let mut sum = if spacing == 1 { input.to_vec() } else { vec![0.0; HIDDEN] };
        for (expert, weight) in picks(scores, routing).into_iter().filter(|pick| pick.0 % spacing == 0) {
            let [gate_up, down] = &layers[expert];
            let output = down.apply(&gate_up.apply(&normalised(input, &gains)));
            sum.iter_mut().zip(output).for_each(|(sum, term)| *sum += weight * term);
            counts[expert] += 1;
        }
        expected.extend(sum);
    }

    scores[routing.experts - 1] = f32::NAN;
    let (source, scores) = (matrix(&mut gpu, HIDDEN, &input), matrix(&mut gpu, routing.experts, &scores));
    let (mut inner, mut output) =
        (gpu.buffer(rows * routing.chosen, INNER).unwrap(), gpu.buffer(rows + 1, HIDDEN).unwrap());
    let mut run = |gpu: &mut Gpu, rows: std::ops::Range<usize>| {
        gpu.write(&input[rows.start * HIDDEN..rows.end * HIDDEN], &mut output, rows.clone());
        let mixed = if spacing == 1 { Mixed::InPlace(&mut output) } else { Mixed::Into(&source, &mut output) };
        gpu.add_experts(&experts, &routing, &scores, &mut inner, mixed, rows.clone());
        gpu.end_step().unwrap();
        gpu.read(&output, rows).unwrap()
    };
    let (whole, case) = (run(&mut gpu, 1..rows + 1), (kind, rows, routing, adapter.features));
    assert_close(&whole, &expected, 3.0 * kind.tolerance(adapter.features), case);
    assert!(tally.read().all(|(expert, rows)| rows == counts[expert]), "{case:?}");
    assert!(bits(&run(&mut gpu, rows..rows + 1)) == bits(&whole[(rows - 1) * HIDDEN..]), "{case:?}");
    for tile in Tile::all(adapter.features).into_iter().step_by(if kind == Kind::F16 { 1 } else { 2 }) {
        gpu.tiles = vec![tile];
        assert!(bits(&run(&mut gpu, 1..rows + 1)) == bits(&whole), "{tile:?} changes the bits of {case:?}");
    }
    assert!(run(&mut gpu, 0..1).iter().all(|value| value.is_nan()), "a fault among the scores must show in {case:?}");
}

#[test]
fn experts_match_their_reference_in_the_same_bits_with_any_tile() {
    let routing = |experts, chosen, normalises| Routing { experts, chosen, normalises, bias: false };
    for adapter in Adapter::for_tests() {
        check(&adapter, Kind::F16, 1, routing(1, 1, true), 1);
        check(&adapter, Kind::F16, 67, routing(5, 2, true), 1);
        check(&adapter, Kind::Calibrated, 18, routing(67, 9, false), 3);
        // The first layer's weights then need two bindings.
        let mut narrow = adapter.clone();
        narrow.max_buffer_bytes = 1 << 19;
        check(&narrow, Kind::F16, 3, routing(12, 12, true), 1);
    }
}
