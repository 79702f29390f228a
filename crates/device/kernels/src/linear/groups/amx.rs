//! Multiplies many rows by a panel of group-quantized weights on AMX, with one tile product for each group.

use bytemuck::cast_slice;

use super::Groups;
use super::panel::with_chunks;
use crate::amx::{Amx, InputTiles, RowSums, TILE_ROWS, Vectors};
use crate::linear::encode::Inputs;
use crate::linear::finish::{self, Output};
use crate::linear::product::Tile;
use crate::simd::{Simd, vectorized};

/// The tile registers must be configured for the panel's groups. `integers` is room for the sums of one tile.
pub(in crate::linear) fn run(
    amx: Amx,
    groups: &Groups,
    (inputs, tiles): (&Inputs, InputTiles),
    tile: &Tile,
    integers: &mut [RowSums],
    output: &Output,
) {
    let simd = amx.vectors.for_groups();
    with_chunks(simd, groups, inputs, tile, output, &mut |chunk, rows, sums, ahead, is_last| {
        let mut ahead = ahead.shared_by(rows.len().div_ceil(TILE_ROWS));
        vectorized!(simd, {
            for (index, (rows, sums)) in rows.chunks(TILE_ROWS).zip(sums.chunks_mut(TILE_ROWS)).enumerate() {
                if is_last {
                    finish::fetch::<Vectors>(
                        &Tile { rows: &tile.rows[index * TILE_ROWS..][..rows.len()], ..*tile },
                        output,
                    );
                }
                // The unit multiplies each group while the vectors scale the sums of the one before.
                let mut words = &*chunk.words;
                let mut earlier = None;
                for group in chunk.groups().iter().map(Some).chain([None]) {
                    if earlier.is_some() {
                        amx.take_sums(integers);
                    }
                    let mut started = None;
                    if let Some(group) = group {
                        // A load asks for a whole block's room, which short groups leave at the chunk's end.
                        amx.start_group(tiles.get(index), group.place.first_step, cast_slice(words));
                        ahead.advance(group.place.steps);
                        let own = words.split_off(..group.words::<Vectors>()).expect("the group was decoded");
                        started = Some((group, own));
                    }
                    if let Some((group, words)) = std::mem::replace(&mut earlier, started) {
                        group.add_scaled(simd, words, integers, rows, sums);
                    }
                }
            }
        })
    });
}
