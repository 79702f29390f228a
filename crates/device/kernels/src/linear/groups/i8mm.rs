//! Multiplies many rows by a panel of group-quantized weights on Arm's i8mm.

use bytemuck::cast_slice;

use super::Groups;
use super::panel::with_chunks;
use crate::i8mm::{I8mm, MAX_ROWS, pairs, with_pairs};
use crate::linear::encode::Inputs;
use crate::linear::finish::{self, Output};
use crate::linear::product::Tile;
use crate::simd::{Neon, Simd, vectorized};

pub(in crate::linear) fn run(unit: I8mm, groups: &Groups, inputs: &Inputs, tile: &Tile, output: &Output) {
    with_chunks(unit.vectors, groups, inputs, tile, output, &mut |chunk, rows, sums, ahead, is_last| {
        let mut ahead = ahead.shared_by(rows.len().div_ceil(MAX_ROWS));
        let mut start = 0;
        for index in 0..chunk.groups().len() {
            let group = chunk.groups()[index];
            unit.repack(&mut chunk.words[start..][..group.place.steps * Neon::TILE_COLUMNS]);
            start += group.words::<Neon>();
        }
        for (index, (rows, sums)) in rows.chunks(MAX_ROWS).zip(sums.chunks_mut(MAX_ROWS)).enumerate() {
            if is_last {
                finish::fetch::<Neon>(&Tile { rows: &tile.rows[index * MAX_ROWS..][..rows.len()], ..*tile }, output);
            }
            with_pairs!(rows.len(), |PAIRS| vectorized!(unit, {
                let paired = pairs::<PAIRS>(rows.len(), |row| rows[row]);
                let mut words = &*chunk.words;
                for group in chunk.groups() {
                    ahead.advance(group.place.steps);
                    let own = words.split_off(..group.words::<Neon>()).expect("the group was decoded");
                    let levels = cast_slice(&own[..group.place.steps * Neon::TILE_COLUMNS]);
                    let integers = unit.sums::<PAIRS, true>(paired, group.place.first_step, levels, || ());
                    group.add_scaled(unit.vectors, own, integers.as_flattened(), rows, sums);
                }
            }));
        }
    });
}
