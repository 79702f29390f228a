//! Checks attention and the paged cache.

use std::ops::Range;

use flowrig_cuda::{CudaExecutable, Gpu};
use flowrig_device::{Batch, Executable};
use flowrig_emulation::is_emulated;
use flowrig_interpreter::handmade::attention::{Case, Sublayer, model};
use flowrig_interpreter::handmade::{Kind, Layer, Model, bits, run, span};
use flowrig_program::{Operation, Project, Store};
use flowrig_quant::{Activation, CacheFormat, FloatFormat};
use flowrig_step::{BlockTable, CacheEntry, Span};
use rand::prelude::*;

use crate::{gpus, load};

pub const BF16: CacheFormat = CacheFormat::Float(FloatFormat::Bf16);
pub const F16: CacheFormat = CacheFormat::Float(FloatFormat::F16);

const fn plain(shape: [usize; 5], len: usize) -> Case {
    Case { shape, block_size: 16, len, window: None, has_extras: false }
}

/// The first case suits warpgroups. The second takes two passes that overlap.
const CASES: [(Case, CacheFormat); 3] = [
    (plain([4, 2, 32, 32, 32], 330), BF16),
    (Case { block_size: 48, window: Some(70), has_extras: true, ..plain([3, 1, 10, 135, 6], 140) }, F16),
    (Case { block_size: 32, has_extras: true, ..plain([18, 1, 40, 20, 8], 70) }, CacheFormat::Int4),
];

/// The emulation takes seconds to compile each of these.
const FURTHER_CASES: [(Case, CacheFormat); 14] = [
    (plain([8, 2, 128, 128, 128], 330), BF16),
    (plain([8, 2, 128, 128, 128], 330), F16),
    (plain([8, 2, 128, 128, 128], 330), CacheFormat::Int8),
    (plain([8, 2, 128, 128, 128], 330), CacheFormat::Int4),
    (plain([1, 1, 16, 16, 8], 8400), F16),
    (Case { window: Some(2000), ..plain([1, 1, 16, 16, 8], 2400) }, F16),
    (Case { window: Some(1), has_extras: true, ..plain([7, 1, 64, 64, 64], 270) }, BF16),
    (Case { has_extras: true, ..plain([4, 2, 256, 256, 64], 150) }, BF16),
    (Case { has_extras: true, ..plain([4, 2, 256, 256, 64], 150) }, CacheFormat::Int8),
    (Case { window: Some(21), ..plain([2, 2, 192, 128, 64], 150) }, F16),
    (Case { window: Some(90), ..plain([6, 2, 96, 80, 96], 300) }, CacheFormat::Int8),
    (plain([17, 1, 2, 2, 2], 65), F16),
    (plain([2, 1, 320, 64, 64], 70), F16),
    (Case { has_extras: true, ..plain([2, 2, 6, 7, 2], 70) }, CacheFormat::Int8),
];

/// With so few multiprocessors, small batches already take several rounds, are split, and share their prefixes.
pub fn small_gpus() -> Vec<Gpu> {
    let mut all = gpus();
    all.iter_mut().for_each(|gpu| gpu.properties.multiprocessors = 5);
    all
}

fn model_of(case: Case, format: CacheFormat, min_blocks: usize) -> (Model, Sublayer) {
    let (mut model, mut sublayers) = model(&[(case, 0)], min_blocks);
    model.settings.cache.format = format;
    model.program.forward.push(Operation::Attend(sublayers[0].attend));
    (model, sublayers.remove(0))
}

/// Queries and weights are rounded to 16 bits. A quantized head's grid may round the other way, and the Hadamard
/// transform gathers that error of all channels in the first.
pub fn tolerance_of(format: CacheFormat) -> f32 {
    if format == F16 { 8e-3 } else { 4e-2 }
}

fn check(gpu: &Gpu, (case, format): (Case, CacheFormat)) {
    let (model, sublayer) = model_of(case, format, 0);
    let random = &mut StdRng::seed_from_u64(4);
    sublayer.check(&mut load(&model, gpu).unwrap(), model.interpreted().as_mut(), random, tolerance_of(format));
}

#[test]
fn attention_matches_the_interpreter_in_the_same_bits_however_it_is_cut() {
    for (index, case) in CASES.into_iter().enumerate() {
        // Only the first case runs other code on Hopper.
        let all = small_gpus();
        let skipped = if index == 0 || !is_emulated() { 0 } else { all.len().saturating_sub(1) };
        all[skipped..].iter().for_each(|gpu| check(gpu, case));
    }
}

#[test]
#[ignore = "takes minutes on the emulation"]
fn attention_matches_the_interpreter_at_the_sizes_of_real_models() {
    gpus().iter().for_each(|gpu| FURTHER_CASES.into_iter().for_each(|case| check(gpu, case)));
}

/// Runs batches whose spans all repeat some positions of one sequence, which has been computed in the first blocks.
struct Repetition {
    gpu: CudaExecutable,
    sublayer: Sublayer,
    expected: Vec<f32>,
    free_block: u32,
}

impl Repetition {
    fn new(gpu: &Gpu, (case, format): (Case, CacheFormat)) -> Self {
        let (model, sublayer) = model_of(case, format, 1000);
        let mut gpu = load(&model, gpu).unwrap();
        let blocks = Vec::from_iter(0..case.len.div_ceil(case.block_size) as u32);
        let expected = sublayer.compute(&mut gpu, &sublayer.qkv, &blocks, &[0, case.len]);
        Self { gpu, sublayer, expected, free_block: blocks.len() as u32 }
    }

    /// Returns a span that has the sequence's own blocks for `shared` positions, and then copies of them.
    fn span(&mut self, positions: Range<usize>, shared: usize) -> Span {
        let block_size = self.sublayer.case.block_size;
        let mut blocks = Vec::from_iter(0..positions.end.div_ceil(block_size) as u32);
        for block in &mut blocks[shared / block_size..] {
            let bytes = self.gpu.read_cache(&[CacheEntry::Block(*block)]).unwrap();
            *block = self.free_block;
            self.gpu.write_cache(CacheEntry::Block(*block), &bytes);
            self.free_block += 1;
        }
        Span { tables: vec![BlockTable { first: 0, blocks }], ..span(positions) }
    }

    fn check(&mut self, spans: &[Span]) {
        let Sublayer { case, attend, qkv, rotations, .. } = &self.sublayer;
        let gather = |all: &[f32]| {
            let rows = Vec::from_iter(all.chunks(all.len() / case.len));
            Vec::from_iter(spans.iter().flat_map(Span::positions).flat_map(|position| rows[position]).copied())
        };
        let batch = Batch::of_spans(3, spans);
        for (buffer, values) in [attend.rotations, attend.stored.unwrap().rotations].into_iter().zip(rotations) {
            self.gpu.write_rows(buffer, batch.rows.clone(), &gather(values));
        }
        // The first run spoils the results, the saved states and the positions that the second must write.
        for qkv in [&vec![f32::NAN; qkv.len()], qkv] {
            self.gpu.write_rows(attend.queries, batch.rows.clone(), &gather(qkv));
            run(&mut self.gpu, Operation::Attend(*attend), &batch);
        }
        let output = self.gpu.read_rows(attend.output, batch.rows).unwrap();
        let positions = Vec::from_iter(spans.iter().map(Span::positions));
        assert!(bits(&output) == bits(&gather(&self.expected)), "{positions:?}");
    }
}

fn check_batches(gpu: &Gpu, (case, format): (Case, CacheFormat)) {
    // Partitions grow at position 2,048.
    let mut repetition = Repetition::new(gpu, (Case { len: 2320, ..case }, format));

    // The decode kernel stores these rows itself, and splits the longest contexts.
    let singles = [2319, 0, 64, 15, 512, 130, 63, 16, 200].map(|position| repetition.span(position..position + 1, 0));
    repetition.check(&singles);
    // It must not do so if one span reads what another writes.
    let reader = repetition.span(32..33, 0);
    repetition.check(&[reader.clone(), Span { start: 31, ..reader }]);
    // The prefill kernel splits a short span's long context.
    let turn = repetition.span(1130..1165, 1120);
    repetition.check(&[turn]);
    // Two groups share prefixes. One has more queries than a task takes, and a member that is split too.
    let starts = [1150, 144, 130, 128, 129, 190, 140, 150, 160, 170];
    let mut spans = Vec::from(starts.map(|start| repetition.span(start..start + 7, 128)));
    let leader = repetition.span(400..401, 0);
    for start in [256, 257, 300, 260, 270, 280] {
        let mut member = repetition.span(start..start + 1, 256);
        member.tables[0].blocks[..16].copy_from_slice(&leader.tables[0].blocks[..16]);
        spans.push(member);
    }
    spans.extend([leader, repetition.span(100..170, 0), repetition.span(500..520, 0)]);
    repetition.check(&spans);
}

#[test]
fn a_position_has_the_same_bits_in_any_batch() {
    small_gpus().iter().take(1).for_each(|gpu| check_batches(gpu, CASES[0]));
}

/// The rows that share a prefix are so many that they would leave the window, if they were one sequence's.
#[test]
fn a_shared_prefix_is_seen_whole_in_a_window_that_holds_it() {
    let Some(gpu) = small_gpus().into_iter().next() else { return };
    let (case, format) = CASES[0];
    let mut repetition = Repetition::new(&gpu, (Case { len: 140, window: Some(140), ..case }, format));
    let spans = Vec::from_iter((0..24).map(|index| repetition.span(128 + index % 8..130 + index % 8, 128)));
    repetition.check(&spans);
}

#[test]
#[ignore = "takes minutes on the emulation"]
fn a_position_has_the_same_bits_in_any_batch_at_the_sizes_of_real_models() {
    let cases = [
        (plain([8, 2, 128, 128, 128], 0), BF16),
        (plain([4, 2, 128, 128, 128], 0), CacheFormat::Int8),
        (Case { has_extras: true, ..plain([2, 1, 256, 256, 64], 0) }, BF16),
    ];
    small_gpus().iter().for_each(|gpu| cases.into_iter().for_each(|case| check_batches(gpu, case)));
}

#[test]
fn a_product_gets_the_same_bits_from_attention_directly() {
    let Some(gpu) = small_gpus().into_iter().next() else { return };
    let (case, format) = CASES[0];
    let (mut model, sublayer) = model_of(Case { len: 384, ..case }, format, 0);
    let layer = Layer::new(&mut StdRng::seed_from_u64(5), Kind::Bf16, [128, 16], Activation::None);
    let linear = model.linear(vec![layer], None);
    let output = model.buffer(16);
    let project = Project { input: sublayer.attend.output, norm: None, linear, output, store: Store::Overwrite };
    let operations = [Operation::Attend(sublayer.attend), Operation::Project(project)];
    let mut gpu = load(&model, &gpu).unwrap();
    let blocks = Vec::from_iter(0..24);
    sublayer.compute(&mut gpu, &sublayer.qkv, &blocks, &[0, 384]);
    // These are prefill, decode, and a split context.
    for positions in [5..35, 5..8, 383..384] {
        let spans = [Span { tables: vec![BlockTable { first: 0, blocks: blocks.clone() }], ..span(positions.clone()) }];
        let [direct, apart] = [2, 1].map(|together| {
            let batch = gpu.prepare(&Batch::of_spans(positions.start, &spans));
            operations.chunks(together).for_each(|operations| gpu.run(operations, batch).unwrap());
            gpu.submit().unwrap();
            bits(&gpu.read_rows(output, positions.clone()).unwrap())
        });
        assert!(direct == apart, "{positions:?}");
    }
}

#[test]
fn heads_that_are_too_large_are_refused() {
    for gpu in gpus() {
        let (model, _) = model_of(plain([1, 1, 640, 512, 64], 1), BF16, 0);
        let error = load(&model, &gpu).err().unwrap().to_string();
        assert!(error.contains("keys of 640 and values of 512"), "{error}");
    }
}
