//! What the host works out for a crop: the order of its patches, and what it writes to the tower's buffers for each.
//!
//! Rows are ordered by window, then by token, then by patch, each line after line. So the patches that attention or a
//! merger takes together are consecutive rows.

use std::ops::Range;

use flowrig_spec::{AxialRope, PatchLayout, Patches, PositionTable, TowerSpec};
use flowrig_step::{Crop, Grid};

/// The line and the column of a patch.
pub(super) type Place = [usize; 2];

pub(super) struct Order {
    /// This has each token's number in the prompt, in the order of the rows.
    pub tokens: Vec<usize>,
    /// The rows of each window. A tower without windows has the whole crop as one.
    pub windows: Vec<Range<usize>>,
    pub places: Vec<Place>,
    /// The number of lines and of columns of patches.
    pub size: Place,
}

impl Order {
    pub fn new(tower: &TowerSpec, Grid { height, width }: Grid) -> Self {
        let side = tower.merger.side;
        let window = tower.windows.as_ref().map_or(height.max(width), |windows| windows.side);
        let size = [height * side, width * side];
        let mut order = Self { tokens: Vec::new(), windows: Vec::new(), places: Vec::new(), size };
        for [top, left] in cells((0..height).step_by(window), (0..width).step_by(window)) {
            let first = order.places.len();
            for [line, column] in cells(top..height.min(top + window), left..width.min(left + window)) {
                order.tokens.push(line * width + column);
                order.places.extend(cells(line * side..(line + 1) * side, column * side..(column + 1) * side));
            }
            order.windows.push(first..order.places.len());
        }
        order
    }
}

fn cells<I: Iterator<Item = usize> + Clone>(lines: I, columns: I) -> impl Iterator<Item = Place> {
    lines.flat_map(move |line| columns.clone().map(move |column| [line, column]))
}

/// Returns the normalised values of some patches.
pub(super) fn values(patches: &Patches, crop: &Crop, places: &[Place]) -> Vec<f32> {
    let Patches { size, layout, rescaling: [factor, offset], .. } = *patches;
    let normalise = |value: u8, colour: usize| {
        let [scale, shift] = crop.normalisation[colour];
        (f32::from(value) * scale + shift) * factor + offset
    };
    let (pixels, _) = crop.pixels.as_chunks::<3>();
    let mut values = Vec::with_capacity(places.len() * patches.value_count());
    for [line, column] in places {
        let lines = (line * size..(line + 1) * size).map(|own| &pixels[own * crop.width + column * size..][..size]);
        let frames = match layout {
            PatchLayout::Planes => 1,
            PatchLayout::Frames(frames) => frames,
            PatchLayout::Pixels => {
                values.extend(lines.flatten().flat_map(|pixel| [0, 1, 2].map(|own| normalise(pixel[own], own))));
                continue;
            }
        };
        for [colour, _] in cells(0..3, 0..frames) {
            lines.clone().for_each(|line| values.extend(line.iter().map(|pixel| normalise(pixel[colour], colour))));
        }
    }
    values
}

/// Returns the position embeddings of some patches of a crop that has `size` of them. `table` has rows of `width`
/// values. With axes, they are those of a column and of a line in turn.
pub(super) fn positions(kind: PositionTable, table: &[f32], width: usize, size: Place, places: &[Place]) -> Vec<f32> {
    let mut sums = vec![0.0; places.len() * width];
    for (&[line, column], sums) in places.iter().zip(sums.chunks_exact_mut(width)) {
        let mut add = |row: usize, weight: f32| {
            sums.iter_mut().zip(&table[row * width..]).for_each(|(sum, value)| *sum += weight * value);
        };
        match kind {
            PositionTable::Square(side) => add(line * side + column, 1.0),
            PositionTable::Axes { .. } => [2 * column, 2 * line + 1].into_iter().for_each(|row| add(row, 1.0)),
            PositionTable::Interpolated(side) => {
                for (line, weight) in neighbours(line, size[0], side) {
                    for (column, other) in neighbours(column, size[1], side) {
                        add(line * side + column, weight * other);
                    }
                }
            }
        }
    }
    sums
}

/// Returns the two of `side` entries between which one of `len` patches lies, and their weights.
fn neighbours(index: usize, len: usize, side: usize) -> [(usize, f32); 2] {
    let place = (index * (side - 1)) as f32 / (len - 1).max(1) as f32;
    let before = place as usize;
    [(before, 1.0 - place.fract()), ((before + 1).min(side - 1), place.fract())]
}

/// Returns the cosines and then the sines of each of some patches.
pub(super) fn rotations(rope: AxialRope, head_size: usize, places: &[Place]) -> Vec<f32> {
    let pairs = head_size / 4;
    let frequencies = Vec::from_iter((0..pairs).map(|pair| rope.theta.powf(pair as f32 / pairs as f32).recip()));
    let mut values = Vec::with_capacity(places.len() * head_size);
    for &[line, column] in places {
        let axes = if rope.splits_heads { [column, line] } else { [line, column] };
        let angles = axes.into_iter().flat_map(|axis| frequencies.iter().map(move |frequency| axis as f32 * frequency));
        values.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
    }
    values
}
