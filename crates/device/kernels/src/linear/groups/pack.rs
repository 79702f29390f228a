//! Packs group-quantized weights into panels at load time, and reads single weight rows back for embedding look-ups.
//! The parent module defines panels, units, steps, planes and runs.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use flowrig_quant::groups::{Layout, Row, Scheme, UNIT, input_group};
use flowrig_quant::{int8, mxfp4, power_for};
use half::f16;

use super::{Groups, LANE_BYTES, Panel, Run, UNIT_STEPS};
use crate::Kernels;
use crate::linear::{Linear, LinearSource, Packing};

/// Multiplying a byte by this repeats it in each byte of a word.
const BYTES: u32 = 0x0101_0101;

impl Kernels {
    /// Packs weights that are already quantized. The source gives one [`Row`] for each weight row.
    pub fn pack_groups(&mut self, source: &LinearSource<Row>, scheme: &Scheme) -> io::Result<Linear> {
        let width = self.isa.tile_columns();
        let groups = plan(source, scheme, width);
        let panel_runs = Vec::from_iter(groups.panels.iter().map(|panel| (panel.bytes.len(), Arc::clone(&panel.runs))));
        let bytes = groups.panels.last().map_or(0, |panel| panel.bytes.end);
        let mut linear = self.empty_linear(source, Packing::Groups(groups), bytes)?;
        let mut rest = linear.panels.as_mut_slice::<u8>();
        let panels = panel_runs.iter().map(|(len, runs)| (rest.split_off_mut(..*len).expect("it was counted"), runs));
        let mut tasks: Vec<_> = panels.zip(linear.scales.chunks_exact_mut(width)).collect();
        self.pool.try_for_each(&mut tasks, |index, ((panel, runs), scales)| {
            let codes: Vec<_> = runs.iter().map(|run| run.layout.codes.code_of_each_level()).collect();
            source.read_panel(width, index, 1, &mut vec![Row::default(); width], |column, rows| {
                scales[column] = write_column(&rows[0], runs.iter().zip(&codes), panel, width, column);
            })
        })?;
        Ok(linear)
    }
}

/// Lays out the panels. One that straddles several parts of the scheme takes layouts that cover them all.
fn plan(source: &LinearSource<Row>, scheme: &Scheme, width: usize) -> Groups {
    let layouts = || scheme.parts.iter().flat_map(|part| &part.layouts);
    assert!(layouts().all(|layout| [layout.group, 2 * layout.group].contains(&input_group(scheme.is_rotated))));
    let runs_of = |parts: &Vec<usize>| {
        let covering =
            |block: usize| parts.iter().map(|&part| scheme.parts[part].layouts[block]).reduce(Layout::covering);
        // A panel that is all padding can have any layout, so it takes that of the first part.
        let own = scheme.parts[0].layouts.iter().enumerate().map(|(block, &first)| covering(block).unwrap_or(first));
        Vec::from_iter(own).chunk_by(PartialEq::eq).map(|same| Run::new(same[0], same.len())).collect()
    };
    let mut known = HashMap::<_, Arc<[Run]>>::new();
    let mut end = 0;
    let panel = |index| {
        let mut first = 0;
        let has_rows = |part: &usize| {
            let start = first;
            first += scheme.parts[*part].rows;
            source.runs(width, index).any(|(_, rows)| rows.start.max(start) < rows.end.min(first))
        };
        let parts = (0..scheme.parts.len()).filter(has_rows).collect();
        let (runs, start) = (Arc::clone(known.entry(parts).or_insert_with_key(runs_of)), end);
        end += width * runs.iter().map(Run::bytes).sum::<usize>();
        Panel { bytes: start..end, runs }
    };
    Groups {
        is_rotated: scheme.is_rotated,
        is_mxfp4: !scheme.is_rotated && layouts().all(|&layout| layout == mxfp4::LAYOUT),
        order: scheme.order.clone(),
        panels: (0..source.packed_columns() / width).map(panel).collect(),
    }
}

/// Packs a weight row as one column. Returns the power of two that its scales are divided by, to make full use of f16.
fn write_column<'a>(
    row: &Row,
    runs: impl Iterator<Item = (&'a Run, &'a [u8; 256])>,
    mut panel: &mut [u8],
    width: usize,
    column: usize,
) -> f32 {
    let power = power_for(row.scales.iter().chain(&row.minima), 15);
    let mut put = |bytes: &[u8]| {
        let all = panel.split_off_mut(..width * bytes.len()).expect("the panel holds its runs");
        all[column * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
    };
    let mut unit = 0;
    for (run, codes) in runs {
        let bits = run.layout.codes.bits();
        for _ in 0..run.units / run.group_units() {
            for levels in &row.levels.as_chunks::<UNIT>().0[unit..][..run.group_units()] {
                let steps = bytemuck::cast(levels.map(|level| codes[usize::from(level.cast_unsigned())]));
                planes(steps, bits)[..bits / 2].iter().for_each(|plane| put(&plane.to_ne_bytes()));
            }
            put(&f16::from_f32(row.scales[unit] / power).to_ne_bytes());
            if run.layout.has_minima {
                put(&f16::from_f32(row.minima[unit] / power).to_ne_bytes());
            }
            unit += run.group_units();
        }
    }
    power
}

/// Packs a unit's codes, given as four bytes for each step, into one lane of each plane.
fn planes([a, b, c, d]: [u32; UNIT_STEPS], bits: usize) -> [u32; UNIT_STEPS] {
    match bits {
        2 => [a | b << 2 | c << 4 | d << 6, 0, 0, 0],
        4 => [a | b << 4, c | d << 4, 0, 0],
        6 => [a | (d & (0x03 * BYTES)) << 6, b | (d & (0x0C * BYTES)) << 4, c | (d & (0x30 * BYTES)) << 2, 0],
        _ => [a, b, c, d],
    }
}

/// Inverts [`planes`], except that the bits above a code in each byte are left for the caller to mask.
fn steps([a, b, c, d]: [u32; UNIT_STEPS], bits: usize) -> [u32; UNIT_STEPS] {
    match bits {
        2 => [a, a >> 2, a >> 4, a >> 6],
        4 => [a, a >> 4, b, b >> 4],
        6 => [a, b, c, a >> 6 & (0x03 * BYTES) | b >> 4 & (0x0C * BYTES) | c >> 2 & (0x30 * BYTES)],
        _ => [a, b, c, d],
    }
}

/// Decodes the weight row of `output` to floats, and undoes any rotation.
pub(in crate::linear) fn read_column(table: &Linear, groups: &Groups, output: usize, row: &mut [f32]) {
    fn take<const N: usize>(panel: &mut &[u8], width: usize, column: usize) -> [u8; N] {
        panel.split_off(..width * N).expect("the panel holds its runs").as_chunks().0[column]
    }
    assert!(groups.order.is_none(), "a table is in its own order");
    let width = table.isa.tile_columns();
    let panel = &mut table.panel(output / width);
    let column = output % width;
    let mut rest = &mut *row;
    for run in groups.panels[output / width].runs.iter() {
        let (Layout { codes, group, has_minima }, own) = (run.layout, rest.split_off_mut(..run.units * UNIT));
        let levels = codes.levels();
        for values in own.expect("the runs cover a row").chunks_exact_mut(group) {
            for values in values.chunks_exact_mut(UNIT) {
                let mut planes = [0; UNIT_STEPS];
                planes[..codes.bits() / 2].fill_with(|| u32::from_ne_bytes(take::<LANE_BYTES>(panel, width, column)));
                let bytes: [u8; UNIT] = bytemuck::cast(steps(planes, codes.bits()));
                values.copy_from_slice(&bytes.map(|byte| f32::from(levels[usize::from(byte) & (levels.len() - 1)])));
            }
            let mut half = || f16::from_ne_bytes(take(panel, width, column)).to_f32() * table.scales[output];
            let (scale, minimum) = (half(), if has_minima { half() } else { 0.0 });
            values.iter_mut().for_each(|value| *value = scale * *value + minimum);
        }
    }
    if groups.is_rotated {
        int8::rotate(row);
    }
}
