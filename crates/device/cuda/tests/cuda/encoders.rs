//! Checks the operations of encoders, and attention within crops.

use flowrig_cuda::{DiskCache, Gpu};
use flowrig_device::{Batch, Executable};
use flowrig_emulation::is_emulated;
use flowrig_interpreter::handmade::attention_forms::WITH_CROPS;
use flowrig_interpreter::handmade::self_attention::{self, CASES, Case, LONG};
use flowrig_interpreter::handmade::{Kind, Layer, Model, assert_close, bits, encoder_rows, values};
use flowrig_program::{Normalise, Operation, Project, SelfAttend, Store};
use flowrig_quant::{Activation, CacheFormat, Gate};
use rand::prelude::*;

use crate::attention::{BF16, F16, small_gpus, tolerance_of};
use crate::attention_forms::{check_attention, in_every_format};
use crate::{gpus, load, on_first_gpu};

fn check_segments(gpu: &Gpu, case: Case, format: CacheFormat) {
    self_attention::check(&|model| Box::new(load(model, gpu).unwrap()), case, format, tolerance_of(format));
}

/// The first case suits warpgroups, and the second has all extras.
#[test]
fn attention_within_segments_matches_the_interpreter_in_the_same_bits_in_any_batch_and_any_pieces() {
    for ((case, format), gpu) in [(CASES[4], BF16), (CASES[5], F16)].into_iter().zip(small_gpus().iter().cycle()) {
        check_segments(gpu, case, format);
    }
}

#[test]
fn the_tokens_of_a_crop_see_each_other_in_the_same_bits_however_the_prompt_is_cut() {
    small_gpus().iter().take(1).for_each(|gpu| check_attention(gpu, WITH_CROPS[1], F16));
}

#[test]
#[ignore = "takes minutes on the emulation"]
fn attention_within_segments_and_crops_passes_at_all_sizes_and_in_every_format() {
    // These heads take two passes, which overlap in the first case.
    let wide = [Case::new([2, 136, 8], &[70, 3]), Case::new([1, 256, 256], &[130])];
    for (gpu, format) in small_gpus().iter().zip([F16, BF16]) {
        [&CASES[..], &LONG, &wide].concat().into_iter().for_each(|case| check_segments(gpu, case, format));
    }
    WITH_CROPS.into_iter().for_each(|case| in_every_format(|gpu, format| check_attention(gpu, case, format)));
}

#[test]
fn the_small_operations_match_the_interpreter() {
    on_first_gpu(|load| {
        encoder_rows::check_embeddings(load, &[Kind::F16]);
        encoder_rows::check_centred_norms(load, &[300, 8201]);
        encoder_rows::check_maps(load);
        encoder_rows::check_pooling(load, &[1, 133]);
    });
}

/// Returns a layer whose first norm comes before its sublayer, and whose second follows the residual add, as a program.
/// The first buffer is its input and its output.
fn layer(kind: Kind, [heads, head_size]: [usize; 2], rows: usize) -> Model {
    let random = &mut StdRng::seed_from_u64(3);
    let width = heads * head_size;
    let mut model = Model::new(rows);
    let [hidden, normed, qkv, attended, inner] = [1, 1, 3, 1, 1].map(|parts| model.buffer(parts * width));
    let [before, after] = [normed, hidden].map(|output| {
        let norm = model.norm(Vec::from_iter(values(random, width).iter().map(|gain| 0.2 * gain)));
        let bias = Some(model.vector(Vec::from_iter(values(random, width).iter().map(|bias| 0.1 * bias))));
        let plain = Normalise::of_rows(hidden, norm, width, output, Store::Overwrite);
        Operation::Normalise(Normalise { is_centred: true, bias, ..plain })
    });
    let mut project = |input, output: usize, activation, store| {
        let shape = [width, model.program.buffers[output].columns];
        let linear = model.linear(vec![Layer::new(random, kind, shape, activation)], None);
        Operation::Project(Project { input, norm: None, linear, output, store })
    };
    let attend = SelfAttend {
        input: qkv,
        heads,
        head_size,
        norms: None,
        rotations: None,
        score_scale: 0.1,
        reach: None,
        distance_biases: None,
        output: attended,
    };
    model.program.forward = vec![
        before,
        project(normed, qkv, Activation::None, Store::Overwrite),
        Operation::SelfAttend(attend),
        project(attended, hidden, Activation::None, Store::Add),
        after,
        project(hidden, inner, Activation::Ungated(Gate::Gelu), Store::Overwrite),
        project(inner, hidden, Activation::None, Store::Add),
    ];
    model
}

/// Runs the layer with so many operations in each call, and returns the batch's rows of its output.
fn run_layer(model: &Model, device: &mut dyn Executable, batch: &Batch, at_once: usize) -> Vec<f32> {
    let prepared = device.prepare(batch);
    model.program.forward.chunks(at_once).for_each(|operations| device.run(operations, prepared).unwrap());
    device.submit().unwrap();
    device.read_rows(0, batch.rows.clone()).unwrap()
}

/// A step comes three times, so the last is a graph. The second time, its segments are others.
#[test]
fn a_fused_layer_has_the_bits_of_its_operations_apart() {
    let inputs = values(&mut StdRng::seed_from_u64(4), 30 * 128);
    for ((kind, tolerance), gpu) in [(Kind::Bf16, 4e-2), (Kind::Int8, 0.15)].into_iter().zip(gpus().iter().cycle()) {
        let model = layer(kind, [2, 64], 30);
        let mut loaded = load(&model, gpu).unwrap();
        assert_eq!(loaded.limits().cache.bytes(), 0);
        for segments in [[3..12, 12..28], [3..20, 20..28], [3..12, 12..28]] {
            let batch = Batch { rows: 3..28, segments: &segments, ..Batch::default() };
            let compute = |device: &mut dyn Executable, at_once| {
                device.write_rows(0, 0..30, &inputs);
                run_layer(&model, device, &batch, at_once)
            };
            let [fused, apart] = [usize::MAX, 1].map(|at_once| compute(&mut loaded, at_once));
            assert!(bits(&fused) == bits(&apart), "{kind:?}");
            assert_close(&fused, &compute(model.interpreted().as_mut(), 1), tolerance, kind);
        }
    }
}

/// Only a real GPU has the time to tune for such steps, so the emulation tunes for short ones.
#[test]
#[ignore = "takes minutes on the emulation"]
fn an_encoder_tunes_and_runs_the_largest_steps() {
    const ROWS: usize = 1 << 16;
    const LAST: usize = 2;
    let Some(gpu) = gpus().into_iter().next() else { return };
    let tuning = Gpu { tunes: true, cache: DiskCache { folder: None }, ..gpu.clone() };
    let inputs = values(&mut StdRng::seed_from_u64(4), ROWS * 16);
    let compute = |rows: usize, tunes| {
        let mut model = layer(Kind::F16, [1, 16], rows);
        model.settings.tunes = tunes;
        let mut loaded = load(&model, if tunes { &tuning } else { &gpu }).unwrap();
        loaded.write_rows(0, 0..rows, &inputs[(ROWS - rows) * 16..]);
        let others = (0..rows - LAST).step_by(61).map(|start| start..(start + 61).min(rows - LAST));
        let segments = Vec::from_iter(others.chain(std::iter::once(rows - LAST..rows)));
        let batch = Batch { rows: 0..rows, segments: &segments, ..Batch::default() };
        bits(&run_layer(&model, &mut loaded, &batch, usize::MAX)[(rows - LAST) * 16..])
    };
    assert_eq!(compute(ROWS, !is_emulated()), compute(LAST, true));
}
