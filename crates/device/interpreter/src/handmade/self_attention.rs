//! Checks an encoder's attention, in which a row sees its segment.

use std::ops::Range;

use flowrig_device::{Batch, Executable};
use flowrig_program::{BufferId, Operation, SelfAttend};
use flowrig_quant::CacheFormat;
use rand::prelude::*;

use super::{Load, Model, assert_close, bits, run, span, values};

/// This many rows lie before the first segment, and after the last.
const MARGIN: usize = 3;
const STALE: f32 = 12345.0;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// These are the heads, the size of each, and how much of a query or a key is rotated.
    pub shape: [usize; 3],
    pub has_norms: bool,
    pub reach: Option<usize>,
    /// How far the distance biases go to each side.
    pub biased_distance: Option<usize>,
    /// The number of rows in each segment.
    pub lens: &'static [usize],
}

impl Case {
    pub const fn new(shape: [usize; 3], lens: &'static [usize]) -> Self {
        Self { shape, has_norms: false, reach: None, biased_distance: None, lens }
    }
}

/// These have the heads of BERT, MPNet, ModernBERT, Gemma 4's tower and Qwen2.5-VL's, and then odd ones with all extras.
pub const CASES: [Case; 6] = [
    Case::new([3, 32, 0], &[1, 2, 17, 64, 1, 65, 15]),
    Case { biased_distance: Some(40), ..Case::new([2, 64, 0], &[130, 1, 33]) },
    Case { reach: Some(20), ..Case::new([2, 64, 64], &[21, 200, 22]) },
    Case { has_norms: true, ..Case::new([2, 72, 72], &[9, 100]) },
    Case::new([2, 80, 80], &[64, 16, 129]),
    Case { has_norms: true, reach: Some(70), biased_distance: Some(3), ..Case::new([5, 6, 4], &[3, 270, 1]) },
];
/// These are slow on a GPU that is only emulated.
pub const LONG: [Case; 3] = [
    Case::new([2, 64, 0], &[1131, 512, 513]),
    Case { reach: Some(64), ..Case::new([1, 32, 32], &[5, 1100]) },
    Case { has_norms: true, reach: Some(600), biased_distance: Some(128), ..Case::new([1, 72, 36], &[1300, 97]) },
];

/// One attention sublayer, with random inputs for all its segments.
struct Sublayer {
    attend: SelfAttend,
    segments: Vec<Range<usize>>,
    /// Each buffer that the operation reads comes with its rows. The queries, keys and values are first.
    inputs: Vec<(BufferId, Vec<f32>)>,
    rows: usize,
}

impl Sublayer {
    fn declare(case: Case) -> (Model, Self) {
        let Case { shape: [heads, head_size, rotary_size], lens, .. } = case;
        let random = &mut StdRng::seed_from_u64(3);
        let rows = lens.iter().sum::<usize>() + 2 * MARGIN;
        let mut model = Model::new(rows);
        let mut sized = |len, size: f32| Vec::from_iter(values(random, len).into_iter().map(|value| size * value));
        let attend = SelfAttend {
            input: model.buffer(3 * heads * head_size),
            heads,
            head_size,
            norms: case.has_norms.then(|| [(); 3].map(|()| model.norm(sized(head_size, 2.5)))),
            rotations: (rotary_size > 0).then(|| model.buffer(rotary_size)),
            score_scale: 0.9 / (head_size as f32).sqrt(),
            reach: case.reach,
            distance_biases: case.biased_distance.map(|far| model.vector(sized(heads * (2 * far + 1), 3.0))),
            output: model.buffer(heads * head_size),
        };
        model.program.forward.push(Operation::SelfAttend(attend));
        let mut inputs = vec![(attend.input, sized(rows * 3 * heads * head_size, 2.5))];
        inputs.extend(attend.rotations.map(|buffer| (buffer, sized(rows * rotary_size, 1.0))));
        let next = |end: &mut usize, &len: &usize| {
            *end += len;
            Some(*end - len..*end)
        };
        (model, Self { attend, segments: lens.iter().scan(MARGIN, next).collect(), inputs, rows })
    }

    fn part<'a>(&self, all: &'a [f32], rows: &Range<usize>) -> &'a [f32] {
        let columns = all.len() / self.rows;
        &all[rows.start * columns..rows.end * columns]
    }

    /// Writes the inputs of some `rows` to those from `first` on. All other rows of the inputs get NaN.
    fn write(&self, device: &mut dyn Executable, rows: &Range<usize>, first: usize) {
        for (buffer, all) in &self.inputs {
            device.write_rows(*buffer, 0..self.rows, &vec![f32::NAN; all.len()]);
            device.write_rows(*buffer, first..first + rows.len(), self.part(all, rows));
        }
    }

    /// Returns the batch's rows of the output, after checking that no other row has changed.
    fn compute(&self, device: &mut dyn Executable, batch: &Batch) -> Vec<f32> {
        let SelfAttend { heads, head_size, output, .. } = self.attend;
        device.write_rows(output, 0..self.rows, &vec![STALE; self.rows * heads * head_size]);
        run(device, Operation::SelfAttend(self.attend), batch);
        let all = device.read_rows(output, 0..self.rows).unwrap();
        let is_kept = |rows| self.part(&all, &rows).iter().all(|&value| value == STALE);
        let Range { start, end } = batch.rows;
        assert!(is_kept(0..start) && is_kept(end..self.rows), "a row beyond {start}..{end} has changed");
        self.part(&all, &batch.rows).to_vec()
    }
}

/// Checks that attention is within `tolerance` of the interpreter, and that a row has the same bits in a segment that
/// is alone, in a batch, and in a piece of one. The cache's `format` decides what a device may round operands to.
pub fn check(load: Load, case: Case, format: CacheFormat, tolerance: f32) {
    let (mut model, sublayer) = Sublayer::declare(case);
    model.settings.cache.format = format;
    let Sublayer { attend, segments, inputs, .. } = &sublayer;
    let name = format!("{case:?} in {format}");
    let all_rows = MARGIN..sublayer.rows - MARGIN;
    let piece = |rows: &Range<usize>| Batch { rows: rows.clone(), segments, ..Batch::default() };
    let mut device = load(&model);
    let device = device.as_mut();

    sublayer.write(device, &all_rows, MARGIN);
    let spans = Vec::from_iter(case.lens.iter().map(|&len| span(0..len)));
    let whole = sublayer.compute(device, &Batch::of_spans(MARGIN, &spans));
    let columns = attend.heads * attend.head_size;
    let of_whole = |rows: &Range<usize>| &whole[(rows.start - MARGIN) * columns..][..rows.len() * columns];
    let input = device.read_rows(attend.input, all_rows.clone()).unwrap();
    assert!(input == sublayer.part(&inputs[0].1, &all_rows), "the input has changed in {name}");

    // The interpreter is slow, so of a long segment it computes only the two ends and the middle.
    let mut oracle = model.interpreted();
    sublayer.write(oracle.as_mut(), &all_rows, MARGIN);
    for segment @ &Range { start, end } in segments {
        let samples = || [start, start.midpoint(end), end - 20].map(|first| first..first + 20).to_vec();
        for rows in if segment.len() > 300 { samples() } else { vec![segment.clone()] } {
            let batch = Batch { segments: std::slice::from_ref(segment), ..piece(&rows) };
            assert_close(of_whole(&rows), &sublayer.compute(oracle.as_mut(), &batch), tolerance, (&name, &rows));
        }
    }

    let cuts = [0, 1, 16, 47, 100, 257, 600, 1101].map(|cut| MARGIN + cut);
    let cuts = Vec::from_iter(cuts.into_iter().filter(|cut| all_rows.contains(cut)).chain([all_rows.end]));
    for rows in cuts.windows(2).map(|cut| cut[0]..cut[1]) {
        let actual = sublayer.compute(device, &piece(&rows));
        assert!(bits(&actual) == bits(of_whole(&rows)), "the bits differ in the piece {rows:?} of {name}");
    }

    // A segment moves to other rows, and its neighbours are segments of NaN, which has to show in just those.
    for segment in segments {
        let end = 1 + segment.len();
        sublayer.write(device, segment, 1);
        let moved = [0..1, 1..end, end..end + 2];
        let actual = sublayer.compute(device, &Batch { rows: 0..end + 2, segments: &moved, ..Batch::default() });
        let own = columns..end * columns;
        assert!(bits(&actual[own.clone()]) == bits(of_whole(segment)), "the bits differ in {segment:?} of {name}");
        let mut faulty = actual[..own.start].iter().chain(&actual[own.end..]);
        assert!(faulty.all(|value| value.is_nan()), "a fault is lost in {name}");
    }
}
