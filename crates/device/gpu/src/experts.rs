//! A mixture of experts, routed on the GPU: pick, two products, combine.
//!
//! A pair is a row and one of its experts. The routes hold the number of tasks, each expert's number of pairs, the tasks,
//! and each expert's list of pairs. A task is an expert and the first of a tile's rows in its list. The host never
//! learns how many there are, and starts as many workgroups as there could be.

use std::io;
use std::ops::Range;

use flowrig_model::{Mixed, Tally};
use flowrig_spec::Routing;

use crate::kernel::Kernel;
use crate::linear::{Destination, Norm, Routed};
use crate::matrix::MAX_WORKGROUPS;
use crate::scratch::Use;
use crate::stream::Cost;
use crate::{Gpu, Linear, Matrix, Source, Tile};

pub(crate) const MAX_EXPERTS: usize = 1024;
pub(crate) const FIRST_TASK: usize = 1 + MAX_EXPERTS;
pub(crate) const FIRST_LIST: usize = FIRST_TASK + MAX_WORKGROUPS;

pub struct Experts {
    norm: Norm,
    gate_up: Linear,
    down: Linear,
    /// For each of the model's experts, its place among these.
    places: wgpu::Buffer,
    /// The rows that each has had, modulo 2^32.
    counts: wgpu::Buffer,
}

/// The host's side of one layer's counts.
pub(crate) struct Counted {
    tally: Tally,
    buffer: wgpu::Buffer,
    last: Vec<u32>,
}

impl Gpu {
    /// The sources hold the experts that `tally` names.
    pub fn pack_experts(&mut self, norm: Norm, tally: Tally, [gate_up, down]: [Source; 2]) -> io::Result<Experts> {
        let mut places = vec![u32::MAX; MAX_EXPERTS];
        (0..).zip(&*tally.experts).for_each(|(place, &expert)| places[expert] = place);
        let (gate_up, down, counts) =
            (self.pack(&gate_up)?, self.pack(&down)?, self.stream.buffer(4 * tally.experts.len())?);
        assert!([gate_up.experts, down.experts] == [tally.experts.len(); 2]);
        [&gate_up, &down].into_iter().for_each(|linear| self.prepare_products(linear, true));
        [Kernel::Pick, Kernel::Combine].into_iter().for_each(|kernel| self.stream.prepare(kernel));
        if let Some(counted) = &mut self.counted {
            counted.push(Counted { buffer: counts.clone(), last: vec![0; tally.experts.len()], tally });
        }
        Ok(Experts { norm, gate_up, down, places: self.stream.buffer_of(&places)?, counts })
    }

    pub(crate) fn mix(
        &mut self,
        Experts { norm, gate_up, down, places, counts }: &Experts,
        &Routing { experts, chosen, normalises, .. }: &Routing,
        scores: &Matrix,
        inner: &Matrix,
        mixed: Mixed<Matrix>,
        rows: Range<usize>,
    ) {
        let (input, output, adds) = match mixed {
            Mixed::InPlace(hidden) => (&*hidden, &*hidden, true),
            Mixed::Into(input, output) => (input, &*output, false),
        };
        let (held, pairs) = (gate_up.experts, rows.len() * chosen);
        assert!(chosen <= experts && experts == scores.columns && experts <= MAX_EXPERTS);
        assert!(rows.end <= scores.rows.min(output.rows) && pairs <= inner.rows);
        assert!([inner.columns, output.columns] == [gate_up.outputs, down.outputs]);
        if rows.is_empty() {
            return;
        }
        let routes = self.scratch(Use::routes(rows.len(), held));
        let [picks, outputs] = Use::pairs(pairs, down.outputs).map(|need| self.scratch(need));
        let tile = Tile::choose(&self.tiles, pairs.div_ceil(experts), held.min(pairs) * down.outputs);
        self.stream.dispatch(
            Kernel::Pick,
            &[&scores.buffer, places, &routes, &picks, counts],
            &[rows.start, scores.stride(), experts, chosen, normalises.into(), rows.len(), tile.rows],
            [rows.len(), 1, 1],
            Cost::moving(4 * rows.len() * experts),
        );
        let to = |buffer, fans_out| Destination {
            rows: rows.len(),
            buffer,
            first_row: 0,
            adds: false,
            routed: Some(Routed { tile, chosen, fans_out }),
        };
        self.encode(gate_up, Some(norm), input, rows.clone());
        self.multiply(gate_up, &to(&inner.buffer, true));
        self.encode(down, None, inner, 0..pairs);
        self.multiply(down, &to(&outputs, false));
        let quads = output.stride() / 4;
        self.stream.dispatch(
            Kernel::Combine,
            &[&picks, &outputs, &routes, &output.buffer],
            &[rows.start, quads, chosen, held, adds.into()],
            [rows.len(), quads.div_ceil(128), 1],
            Cost::moving(4 * (pairs + 2 * rows.len()) * down.outputs),
        );
    }

    /// Waits for the GPU, unless nobody reads the tallies.
    pub(crate) fn update_tallies(&mut self) -> io::Result<()> {
        let Some(all) = self.counted.as_mut().filter(|all| !all.is_empty()) else { return Ok(()) };
        let parts = Vec::from_iter(all.iter().map(|counted| (&counted.buffer, 0..counted.last.len())));
        let mut counts = self.stream.read(&parts)?.into_iter();
        for Counted { tally, last, .. } in all {
            tally.add(
                last.iter_mut()
                    .zip(&mut counts)
                    .map(|(last, now)| now.wrapping_sub(std::mem::replace(last, now)) as usize),
            );
        }
        Ok(())
    }
}
