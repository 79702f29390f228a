//! A mixture of experts, which is routed on the GPU: one kernel picks, two products run all experts, and one kernel
//! combines.
//!
//! A *pair* is a row and one of its experts. A *task* is one tile's share of an expert's pairs: the expert, and the
//! index of the first pair in its list. The *routes* are a scratch buffer with the number of tasks, each expert's
//! number of pairs, the tasks, and each expert's list of pairs. The host never learns how many tasks there are, and
//! starts as many workgroups as there could be.

use std::io;
use std::ops::Range;

use flowrig_device::ExpertCounter;
use flowrig_program::{Experts, Mixture, Program, Store};
use flowrig_spec::Routing;

use crate::geometry::{FIRST_LIST, MAX_EXPERTS, padded};
use crate::kernel::{Kernel, word};
use crate::linear::{self, Destination, Routed};
use crate::model::Model;
use crate::stream::{Cost, Stream};
use crate::tiles::Tile;
use crate::workspace::{Need, Scratch, Workspace};

/// The experts of one mixture that this GPU holds.
pub(crate) struct HeldExperts {
    pub counter: ExpertCounter,
    /// For each of the mixture's experts, this has its index among those that are held.
    places: wgpu::Buffer,
    /// The GPU counts the rows of each held expert here, modulo 2^32.
    counts: wgpu::Buffer,
    /// The counts as they were when they were last added to the counter.
    reported: Vec<u32>,
}

impl HeldExperts {
    pub fn new(stream: &mut Stream, counter: ExpertCounter) -> io::Result<Self> {
        let places = counter.held_indices(MAX_EXPERTS);
        let reported = vec![0; counter.experts.len()];
        Ok(Self { counter, places: stream.buffer_of(&places)?, counts: stream.buffer_of(&reported)?, reported })
    }
}

/// Waits for the GPU, and adds the rows that it has routed since the last call to the counters.
pub(crate) fn update_counters(stream: &mut Stream, mixtures: &mut [HeldExperts]) -> io::Result<()> {
    let parts = Vec::from_iter(mixtures.iter().map(|held| (&held.counts, 0..held.reported.len())));
    let counts = stream.read(&parts)?;
    let mut counts = &counts[..];
    for HeldExperts { counter, reported, .. } in mixtures {
        let own = counts.split_off(..reported.len()).expect("each part has been read");
        counter.catch_up(reported, own);
    }
    Ok(())
}

/// Returns the scratch that routing needs. The two products need their own.
pub(crate) fn scratch_needs(program: &Program, mixture: &Mixture, rows: usize) -> [Need; 3] {
    let down = &program.linears[mixture.down];
    let pairs = rows * mixture.routing.chosen;
    [
        (Scratch::Routes, 4 * (FIRST_LIST + rows * down.experts.as_ref().map_or(1, Vec::len))),
        (Scratch::Picks, 8 * pairs),
        (Scratch::ExpertOutputs, 4 * pairs * padded(down.outputs())),
    ]
}

/// Records the kernels that route `rows` to their experts, run the held experts, and sum their weighted outputs.
pub(crate) fn mix(gpu: &mut Workspace, model: &Model, held: &HeldExperts, operation: &Experts, rows: Range<usize>) {
    let mixture = &model.program.mixtures[operation.mixture];
    let Routing { experts, chosen, normalises, scale, sigmoid, .. } = mixture.routing;
    let [gate_up, down] = [mixture.gate_up, mixture.down].map(|id| &model.linears[id]);
    let [input, scores, inner, output] =
        [operation.input, operation.scores, operation.inner, operation.output].map(|id| &model.buffers[id]);
    let pairs = rows.len() * chosen;
    assert!(chosen <= experts && experts <= scores.columns && experts <= MAX_EXPERTS);
    assert!(rows.end <= scores.rows.min(output.rows) && pairs <= inner.rows);
    assert!([inner.columns, output.columns] == [gate_up.outputs, down.outputs]);
    assert!([gate_up.experts, down.experts] == [held.reported.len(); 2]);

    let [routes, picks, outputs] = scratch_needs(&model.program, mixture, rows.len()).map(|need| gpu.scratch(need));
    let tile = Tile::choose(&gpu.tiles, pairs.div_ceil(experts), down.experts.min(pairs) * down.outputs);
    let nothing = gpu.stream.nothing.clone();
    let vectors = [mixture.choice_bias, mixture.expert_scales];
    let [choice_bias, expert_scales] = vectors.map(|id| id.map_or(&nothing, |id| &model.vectors[id]));
    gpu.stream.dispatch(
        Kernel::Pick { has_sigmoids: sigmoid.is_some() },
        &[&scores.buffer, &held.places, choice_bias, expert_scales, &routes, &picks, &held.counts],
        &[
            &[rows.start, scores.stride(), experts, chosen, normalises.into(), rows.len(), tile.rows, word(scale)][..],
            &vectors.map(|id| usize::from(id.is_some())),
            &sigmoid.map_or([1, 1, 0], |own| [own.groups, own.chosen_groups, word(own.epsilon)]),
        ]
        .concat(),
        [rows.len(), 1, 1],
        Cost::moving(4 * rows.len() * experts),
    );
    let to = |buffer, fan_out| {
        let routed = Some(Routed { routes: &routes, tile, chosen, fan_out });
        Destination { rows: rows.len(), buffer, first_row: 0, store: Store::Overwrite, routed }
    };
    linear::encode(gpu, gate_up, operation.norm.map(|norm| &model.norms[norm]), input, rows.clone());
    linear::multiply(gpu, gate_up, &to(&inner.buffer, chosen));
    linear::encode(gpu, down, None, inner, 0..pairs);
    linear::multiply(gpu, down, &to(&outputs, 1));
    let quads = output.stride() / 4;
    gpu.stream.dispatch(
        Kernel::Combine,
        &[&picks, &outputs, &routes, &output.buffer],
        &[rows.start, quads, chosen, down.experts, usize::from(operation.store == Store::Add)],
        [rows.len(), quads.div_ceil(128), 1],
        Cost::moving(4 * (pairs + 2 * rows.len()) * down.outputs),
    );
}
