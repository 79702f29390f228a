//! An encoder's attention, in which a row sees all the rows of its *text*. Programs call that a segment.
//!
//! There is no cache. A task has one head of one text: it packs the keys and the values into its thread's own memory,
//! and multiplies them there with its share of the queries. The softmax advances by *stretches* of keys, which start
//! at fixed positions of the text, so a row has the same bits however the queries were shared out.

use std::f32::consts::LOG2_E;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::cast_slice;

use super::norm_and_rope;
use crate::format::{F32, FloatOperand};
use crate::isa::with_simd;
use crate::matrix::SharedMatrix;
use crate::memory::{prefetch_all, with_scratch};
use crate::pool::Pool;
use crate::simd::{MAX_LANES, Simd, math, vectorized};
use crate::tile::{self, MAX_TILE_VECTORS, Operands, even_part, with_tile_rows};
use crate::{Kernels, Matrix, Norm};

/// The number of keys in a stretch. The scores of a register tile's queries for these stay in the L1 cache.
const STRETCH: usize = 512;
/// This many queries meet a stretch before the next is read, which therefore comes from the L2 cache for most.
const QUERY_GROUP: usize = 96;
/// The rows of a head lie pages apart, where no hardware prefetches, so packing fetches this many rows ahead.
const ROWS_AHEAD: usize = 8;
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

    /// Leaves a position's query, key or value, for a `part` of zero, one or two, in the first or the second head of
    /// `spare`. A position beyond the text gives zeros.
    #[inline(always)]
    fn prepare(&mut self, part: usize, position: usize, place: usize) {
        let Bidirectional { input, heads, head_size, norms, rotations, .. } = *self.job;
        let (places, spare) = self.spare.split_at_mut(2 * self.width);
        let prepared = &mut places[place * self.width..][..self.width];
        let row = self.text.start + position;
        if row >= self.text.end {
            return prepared.fill(0.0);
        }
        let head = |row: usize| &input.row(row)[(part * heads + self.head) * head_size..][..head_size];
        prefetch_all(head((row + ROWS_AHEAD).min(self.text.end - 1)));
        match (norms, rotations.filter(|_| part < 2)) {
            (None, None) => {
                for (from, to) in head(row).chunks(S::LANES).zip(prepared.chunks_exact_mut(S::LANES)) {
                    self.simd.store(self.simd.load_part(from), to);
                }
            }
            (norms, rotations) => {
                let rotation = rotations.map_or(&[][..], |rotations| rotations.row(row));
                norm_and_rope(self.simd, head(row), norms.map(|norms| norms[part]), rotation, prepared, spare);
            }
        }
    }

    #[inline(always)]
    fn pack(&mut self, positions: Range<usize>) {
        let simd = self.simd;
        let width = self.width;
        let words = width / F::GROUP;
        for position in positions.start..positions.end.next_multiple_of(S::TILE_COLUMNS) {
            self.prepare(1, position, 0);
            let (key, narrow) = self.spare.split_at_mut(2 * width);
            for channel in (0..width).step_by(S::LANES) {
                F::store_input(simd, simd.load(&key[channel..]), narrow, channel);
            }
            let lane = position % S::TILE_COLUMNS;
            let panel = &mut self.keys[(position - lane) * words..][..words * S::TILE_COLUMNS];
            panel.chunks_exact_mut(S::TILE_COLUMNS).zip(&*narrow).for_each(|(step, &word)| step[lane] = word);
        }
        for position in positions.step_by(F::GROUP) {
            for place in 0..F::GROUP {
                self.prepare(2, position + place, place);
            }
            let packed = &mut self.values[position / F::GROUP * width..][..width];
            for channel in (0..width).step_by(S::LANES) {
                let first = simd.load(&self.spare[channel..]);
                let vectors =
                    if F::GROUP == 1 { [first; 2] } else { simd.zip(first, simd.load(&self.spare[width + channel..])) };
                for index in 0..F::GROUP {
                    F::store_input(simd, vectors[index], packed, channel * F::GROUP + index * S::LANES);
                }
            }
        }
    }

    #[inline(always)]
    fn load_queries(&mut self, group: Range<usize>) {
        let simd = self.simd;
        let scale = simd.splat(LOG2_E * self.job.scale);
        self.numerators[..group.len() * self.width].fill(0.0);
        self.denominators.fill(0.0);
        // This is finite, since a stretch may be hidden from a query, and infinities would then give NaN.
        self.maxima.fill(f32::MIN);
        for (index, position) in group.enumerate() {
            self.prepare(0, position, 0);
            for channel in (0..self.width).step_by(S::LANES) {
                let scaled = simd.mul(simd.load(&self.spare[channel..]), scale);
                F::store_input(simd, scaled, &mut self.queries[index * self.width..], channel);
            }
        }
    }

    fn attend(&mut self, group: Range<usize>) {
        let simd = self.simd;
        let seen = self.seen_by(&group);
        let tiles = group.len().div_ceil(S::FLOAT_TILE_ROWS);
        for stretch in (seen.start / STRETCH * STRETCH..seen.end).step_by(STRETCH) {
            for Range { start, end } in (0..tiles).map(|index| even_part(group.len(), tiles, index)) {
                let positions = group.start + start..group.start + end;
                let seen = self.seen_by(&positions);
                let keys = seen.start.max(stretch)..seen.end.min(stretch + STRETCH);
                if !keys.is_empty() {
                    with_tile_rows!(end - start, S::FLOAT_TILE_ROWS, |QUERIES| {
                        vectorized!(simd, self.score::<QUERIES>(start, keys.clone()));
                        self.weigh(start, positions, keys.clone());
                        vectorized!(simd, self.add_values::<QUERIES>(start, keys));
                    });
                }
            }
        }
    }

    /// Multiplies the group's queries from the `first` on with some keys.
    #[inline(always)]
    fn score<const QUERIES: usize>(&mut self, first: usize, keys: Range<usize>) {
        let simd = self.simd;
        let inputs = tile::strided(&self.queries[first * self.width..], self.width);
        for start in keys.clone().step_by(S::TILE_COLUMNS) {
            let panel = cast_slice(&self.keys[start * self.width / F::GROUP..]);
            let operands = Operands::<F, QUERIES>::of_panel::<S>(inputs, panel, self.job.head_size.div_ceil(F::GROUP));
            let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; QUERIES];
            tile::multiply(simd, &mut sums, S::TILE_VECTORS, operands, || {});
            let scores = &mut self.scores[start - keys.start..][..(QUERIES - 1) * STRETCH + S::TILE_COLUMNS];
            for query in 0..QUERIES {
                for vector in 0..S::TILE_VECTORS {
                    simd.store(sums[query][vector], &mut scores[query * STRETCH + vector * S::LANES..]);
                }
            }
        }
    }

    /// Turns scores into weights, and rescales what their queries have summed so far. Tiles of all heights share it.
    #[inline(never)]
    fn weigh(&mut self, first: usize, positions: Range<usize>, keys: Range<usize>) {
        let simd = self.simd;
        let reach = self.job.reach.unwrap_or(usize::MAX);
        let len = keys.len().next_multiple_of(S::LANES);
        vectorized!(simd, {
            let rows = (first..).zip(positions).zip(self.scores.chunks_exact_mut(STRETCH));
            for ((query, position), scores) in rows {
                let scores = &mut scores[..len];
                if !self.biases.is_empty() {
                    let biases = &self.biases[keys.start + self.text.len() - 1 - position..][..len];
                    for (scores, biases) in scores.chunks_exact_mut(S::LANES).zip(biases.chunks_exact(S::LANES)) {
                        simd.store(simd.add(simd.load(scores), simd.load(biases)), scores);
                    }
                }
                let index = |key: usize| key.clamp(keys.start, keys.end) - keys.start;
                scores[..index(position.saturating_sub(reach))].fill(f32::NEG_INFINITY);
                scores[index((position + 1).saturating_add(reach))..].fill(f32::NEG_INFINITY);

                let earlier = self.maxima[query];
                let mut peak = simd.splat(earlier);
                for scores in scores.chunks_exact(S::LANES) {
                    peak = simd.max(simd.load(scores), peak);
                }
                self.maxima[query] = math::max_lanes(simd, peak);
                let peak = simd.splat(self.maxima[query]);
                let denominator = &mut self.denominators[query * S::LANES..];
                let mut sum = simd.load(denominator);
                if earlier > f32::MIN {
                    let shrink = math::exp2(simd, simd.sub(simd.splat(earlier), peak));
                    sum = simd.mul(sum, shrink);
                    for sums in self.numerators[query * self.width..][..self.width].chunks_exact_mut(S::LANES) {
                        simd.store(simd.mul(simd.load(sums), shrink), sums);
                    }
                }
                for key in (0..len).step_by(S::LANES) {
                    let weights = math::exp2(simd, simd.sub(simd.load(&scores[key..]), peak));
                    sum = simd.add(sum, weights);
                    F::store_input(simd, weights, scores, key);
                }
                simd.store(sum, denominator);
            }
        });
    }

    /// Adds the values of some keys, times their weights, to the numerators of the queries from the `first` on.
    #[inline(always)]
    fn add_values<const QUERIES: usize>(&mut self, first: usize, keys: Range<usize>) {
        let channels = self.job.head_size.next_multiple_of(S::LANES);
        let mut channel = 0;
        while channel + S::TILE_COLUMNS <= channels {
            channel += self.add_channels::<QUERIES>(first, &keys, channel, S::TILE_VECTORS);
        }
        if S::TILE_VECTORS > 2 && channel + 2 * S::LANES <= channels {
            channel += self.add_channels::<QUERIES>(first, &keys, channel, 2);
        }
        if channel < channels {
            self.add_channels::<QUERIES>(first, &keys, channel, 1);
        }
    }

    /// Does that for some `vectors` of channels, and returns how many channels those are.
    #[inline(always)]
    fn add_channels<const QUERIES: usize>(
        &mut self,
        first: usize,
        keys: &Range<usize>,
        channel: usize,
        vectors: usize,
    ) -> usize {
        let simd = self.simd;
        let width = self.width;
        let numerators = &mut self.numerators[first * width + channel..];
        let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; QUERIES];
        let mut stationary = [&[][..]; MAX_TILE_VECTORS];
        for vector in 0..vectors {
            stationary[vector] =
                cast_slice(&self.values[keys.start / F::GROUP * width + channel + vector * S::LANES..]);
            for query in 0..QUERIES {
                sums[query][vector] = simd.load(&numerators[query * width + vector * S::LANES..]);
            }
        }
        let inputs = tile::strided(self.scores, STRETCH);
        let steps = keys.len().div_ceil(F::GROUP);
        let operands = Operands::<F, QUERIES> { inputs, stationary, stationary_stride: width * F::GROUP, steps };
        tile::multiply(simd, &mut sums, vectors, operands, || {});
        for query in 0..QUERIES {
            for vector in 0..vectors {
                simd.store(sums[query][vector], &mut numerators[query * width + vector * S::LANES..]);
            }
        }
        vectors * S::LANES
    }

    #[inline(always)]
    fn write(&self, group: Range<usize>, output: &SharedMatrix) {
        let simd = self.simd;
        let size = self.job.head_size;
        for (query, position) in group.enumerate() {
            let factor = simd.splat(math::sum_lanes(simd, simd.load(&self.denominators[query * S::LANES..])).recip());
            // SAFETY: Texts do not overlap, and each head of each of their rows belongs to one task.
            let head = unsafe { output.part(self.text.start + position, self.head * size, size) };
            for (results, sums) in head.chunks_mut(S::LANES).zip(self.numerators[query * self.width..].chunks(S::LANES))
            {
                simd.store_part(simd.mul(simd.load(sums), factor), results);
            }
        }
    }
}
