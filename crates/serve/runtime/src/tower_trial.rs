//! The part of a trial that checks an excerpt of the vision tower against the CPU.

use std::io::ErrorKind;
use std::sync::Arc;

use anyhow::{Result, ensure};
use flowrig_cpu::{Cpu, machine};
use flowrig_device::backend::Hardware;
use flowrig_quant::{CacheFormat, WeightFormat};
use flowrig_step::{Crop, Encoding, Grid};

use crate::settings::ModelSettings;
use crate::tower::TowerToLoad;
use crate::trial::is_close;

/// The crop has several windows in both directions.
pub(crate) const GRID: Grid = Grid { height: 5, width: 6 };
/// It is also encoded in this many pieces.
const PIECES: usize = 7;

pub(crate) fn check(
    excerpt: &TowerToLoad,
    hardware: &dyn Hardware,
    settings: &ModelSettings,
    weights: Option<WeightFormat>,
    cache: CacheFormat,
) -> Result<()> {
    let mut tower = match excerpt.compile(&*hardware.open()?, weights, cache, false) {
        // The model still serves text there, and loading will say why its pictures are refused.
        Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(()),
        compiled => compiled?,
    };
    let spec = excerpt.weights.spec;
    let [height, width] = [GRID.height, GRID.width].map(|tokens| tokens * spec.token_side());
    let pixels = (0..3 * height * width).map(|index| (index * index / 97 % 251) as u8).collect();
    let normalisation = [[1.0 / 255.0, 0.0]; 3];
    let crop = Arc::new(Crop { hash: [0; 32], height, width, pixels, normalisation, grid: GRID });

    let rows = tower.encode_whole(&crop)?;
    let cpu = Cpu::new(machine::isa()?, settings.threads.unwrap_or_else(machine::threads))?;
    let expected = excerpt.compile(&cpu, weights, cache, false)?.encode_whole(&crop)?;
    let agrees =
        rows.chunks(spec.row_len()).zip(expected.chunks(spec.row_len())).all(|(own, other)| is_close(own, other));
    ensure!(agrees, "its image encoder differs from the CPU's");

    let cost = tower.description().cost(GRID);
    let len = cost.div_ceil(PIECES);
    for start in (0..cost).step_by(len) {
        let in_pieces = tower.encode(&Encoding { crop: Arc::clone(&crop), piece: start..cost.min(start + len) })?;
        ensure!(in_pieces.is_none_or(|own| own == rows), "the bits of its image encoder depend on the pieces");
    }
    Ok(())
}
