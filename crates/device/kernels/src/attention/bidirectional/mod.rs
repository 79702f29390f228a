//! An encoder's attention, in which a row sees all the rows of its *text*. Programs call that a segment.
//!
//! There is no cache. A task has one head of one text: it packs the keys and the values into its thread's own memory,
//! and multiplies them there with its share of the queries. The softmax advances by *stretches* of keys, which start
//! at fixed positions of the text, so a row has the same bits however the queries were shared out.

mod operands;
mod softmax;

use std::f32::consts::LOG2_E;
use std::marker::PhantomData;
use std::ops::Range;

use crate::format::{F32, FloatOperand};
use crate::isa::with_simd;
use crate::matrix::SharedMatrix;
use crate::memory::with_scratch;
use crate::pool::Pool;
use crate::simd::{MAX_LANES, Simd, vectorized};
use crate::tile::even_part;
use crate::{Kernels, Matrix, Norm};

/// The number of keys in a stretch. The scores of a register tile's queries for these stay in the L1 cache.
const STRETCH: usize = 512;
/// This many queries meet a stretch before the next is read, which therefore comes from the L2 cache for most.
const QUERY_GROUP: usize = 96;
const TASKS_PER_THREAD: usize = 4;

/// The arguments of [`Kernels::attend_within`].
pub struct Bidirectional<'a> {
    /// A row has the queries, the keys and the values, each head after head.
    pub input: &'a Matrix,
    pub heads: usize,
    pub head_size: usize,
    pub norms: Option<[&'a Norm; 3]>,
    /// These are in the form that [`Kernels::attend`] describes.
    pub rotations: Option<&'a Matrix>,
    pub scale: f32,
    /// With this, a row sees only those that are at most so far away.
    pub reach: Option<usize>,
    /// Each head has an odd number of biases, of which the middle one is for a query's own key.
    pub distance_biases: Option<&'a [f32]>,
    /// Whether operands may be rounded to bf16, which they are only where the CPU multiplies that faster.
    pub may_round: bool,
}

/// Some queries of a text, which are numbered from its first row.
struct Share {
    text: Range<usize>,
    queries: Range<usize>,
}

impl Kernels {
    /// Computes attention for `rows`. They lie within the `texts`, which are ranges of rows that do not overlap.
    pub fn attend_within(
        &mut self,
        job: &Bidirectional,
        texts: &[Range<usize>],
        rows: Range<usize>,
        output: &mut Matrix,
    ) {
        fn of_format<S: Simd>(simd: S, pool: &mut Pool, job: &Bidirectional, shares: &[Share], output: &SharedMatrix) {
            match job.may_round {
                true => run::<S, <S::Bf16 as FloatOperand>::Input>(simd, pool, job, shares, output),
                false => run::<S, F32>(simd, pool, job, shares, output),
            }
        }
        let width = job.heads * job.head_size;
        assert!(job.input.columns() >= 3 * width && output.columns() == width);
        assert!(texts.is_sorted_by(|text, next| text.end <= next.start));
        let asked = |text: &Range<usize>| text.start.max(rows.start)..text.end.min(rows.end);
        let pairs: usize = texts.iter().map(|text| asked(text).len() * text.len()).sum();
        let pairs_per_task = (job.heads * pairs).div_ceil(self.pool.threads() * TASKS_PER_THREAD);
        let mut shares = Vec::new();
        for (text, asked) in texts.iter().map(|text| (text, asked(text))).filter(|(_, asked)| !asked.is_empty()) {
            // Each share packs the keys again, so there are only as many as keep the threads busy.
            let count = (asked.len() * text.len()).div_ceil(pairs_per_task).min(asked.len().div_ceil(QUERY_GROUP));
            let first = asked.start - text.start;
            for Range { start, end } in (0..count).map(|index| even_part(asked.len(), count, index)) {
                shares.push(Share { text: text.clone(), queries: first + start..first + end });
            }
        }
        with_simd!(self.isa, |simd| of_format(simd, &mut self.pool, job, &shares, &output.share()));
    }
}

fn run<S: Simd, F: FloatOperand>(
    simd: S,
    pool: &mut Pool,
    job: &Bidirectional,
    shares: &[Share],
    output: &SharedMatrix,
) {
    pool.run(shares.len() * job.heads, &|task| {
        let Share { text, queries } = &shares[task / job.heads];
        let lens = Task::<S, F>::lens(job, text.len());
        with_scratch(lens.iter().sum(), |mut scratch| {
            let parts = lens.map(|len| scratch.split_off_mut(..len).expect("the scratch memory has all parts"));
            let mut task = Task::<S, F>::new(simd, job, text.clone(), task % job.heads, parts);
            vectorized!(simd, task.pack(task.seen_by(queries)));
            for first in queries.clone().step_by(QUERY_GROUP) {
                let group = first..queries.end.min(first + QUERY_GROUP);
                vectorized!(simd, task.load_queries(group.clone()));
                task.attend(group.clone());
                vectorized!(simd, task.write(group, output));
            }
        });
    });
}

/// One head of one text. Operands are kept as 32-bit words, each of which holds `F::GROUP` values.
struct Task<'a, S, F> {
    simd: S,
    job: &'a Bidirectional<'a>,
    text: Range<usize>,
    head: usize,
    /// The head's size, rounded up to whole vectors.
    width: usize,
    /// These are panels of `S::TILE_COLUMNS` keys. A panel has the first word of each key, then the second, and so on.
    keys: &'a mut [f32],
    /// Each `F::GROUP` positions have a word for each channel.
    values: &'a mut [f32],
    /// Entry `n` is the bias of a key that lies `n + 1 - text.len()` rows after its query.
    biases: &'a mut [f32],
    queries: &'a mut [f32],
    /// The scores of one register tile's queries, which are then overwritten with their weights.
    scores: &'a mut [f32],
    /// Each query of the group has the numerators of its result, a vector of denominators, and a running maximum.
    numerators: &'a mut [f32],
    denominators: &'a mut [f32],
    maxima: &'a mut [f32],
    /// Room for three heads.
    spare: &'a mut [f32],
    operand: PhantomData<F>,
}

impl<'a, S: Simd, F: FloatOperand> Task<'a, S, F> {
    /// Returns the length of each slice, in the order of the fields.
    fn lens(job: &Bidirectional, text_len: usize) -> [usize; 9] {
        let width = job.head_size.next_multiple_of(MAX_LANES);
        let positions = text_len.next_multiple_of(S::TILE_COLUMNS).next_multiple_of(MAX_LANES);
        let packed = positions * width / F::GROUP;
        let biases = if job.distance_biases.is_some() { 2 * positions } else { 0 };
        let of_group = QUERY_GROUP * width;
        [
            packed,
            packed,
            biases,
            of_group,
            S::FLOAT_TILE_ROWS * STRETCH,
            of_group,
            QUERY_GROUP * S::LANES,
            QUERY_GROUP,
            3 * width,
        ]
    }

    fn new(simd: S, job: &'a Bidirectional, text: Range<usize>, head: usize, parts: [&'a mut [f32]; 9]) -> Self {
        let [keys, values, biases, queries, scores, numerators, denominators, maxima, spare] = parts;
        if let Some(all) = job.distance_biases {
            let own = &all[even_part(all.len(), job.heads, head)];
            for (index, bias) in biases.iter_mut().enumerate() {
                *bias = own[(own.len() / 2 + index + 1).saturating_sub(text.len()).min(own.len() - 1)] * LOG2_E;
            }
        }
        spare.fill(0.0);
        let width = job.head_size.next_multiple_of(MAX_LANES);
        let operand = PhantomData;
        Self {
            simd,
            job,
            text,
            head,
            width,
            keys,
            values,
            biases,
            queries,
            scores,
            numerators,
            denominators,
            maxima,
            spare,
            operand,
        }
    }

    /// Returns the keys that some queries see, from the start of a panel.
    #[inline(always)]
    fn seen_by(&self, queries: &Range<usize>) -> Range<usize> {
        let reach = self.job.reach.unwrap_or(usize::MAX);
        let first = queries.start.saturating_sub(reach) / S::TILE_COLUMNS * S::TILE_COLUMNS;
        first..queries.end.saturating_add(reach).min(self.text.len())
    }
}
