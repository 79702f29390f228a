//! Routes rows to the experts of a mixture on the GPU, and adds up what the experts give. The products in between are
//! the business of [`crate::linear`].
//!
//! A *pair* is a row and one of its chosen experts. Each pair whose expert is held here gets a *place*: a row of the
//! products' operands, in which each expert's rows are consecutive. A *tile* is some of one expert's rows, which a
//! product takes at once. The host never learns how many there are.
//!
//! Each of the two products gets a list of tiles, whose entries are four `i32`. The first entry starts with the number
//! of the others. Those have the index of an expert among the held, a first place, and a number of rows.

mod counts;

use std::io;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use flowrig_device::{ExpertCounter, Settings};
use flowrig_program::{Experts, Program, Store, VectorId};
use flowrig_spec::Routing;

pub(crate) use self::counts::ExpertCounts;
use crate::driver::{Address, Buffer};
use crate::kernel::{Kernel, Variant, source};
use crate::linear::{ExpertRoutes, Products};
use crate::matrix::Matrix;
use crate::model::Model;
use crate::rows::{VECTOR_THREADS, vector_ctas};
use crate::stream::{Branch, Cost, Stream};

const MAX_EXPERTS: usize = 1024;
/// Each expert's places start at a multiple of this, as the swizzle of an operand needs.
const ROW_ALIGNMENT: usize = 8;
/// A CTA of `route` picks the experts of this many rows, with a warp for each.
const ROWS_PER_CTA: usize = 16;
/// The words from one expert's count to the next, which puts each into a cache line of its own.
const COUNT_STRIDE: usize = 32;
const TILE_BYTES: usize = 16;
const WORD_BYTES: usize = size_of::<u32>();

/// route.cu explains these.
#[derive(Clone, Copy)]
enum Phase {
    Both,
    Pick,
    Place,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RouteArguments {
    scores: Address,
    held_indices: Address,
    choice_bias: Address,
    expert_scales: Address,
    counts: Address,
    totals: Address,
    places: Address,
    weights: Address,
    choices: Address,
    tiles: [Address; 2],
    tile_tokens: [u32; 2],
    rows: u32,
    stride: u32,
    experts: u32,
    held: u32,
    normalises: u32,
    phase: u32,
    scale: f32,
    epsilon: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct CombineArguments {
    places: Address,
    weights: Address,
    terms: Address,
    output: Address,
    vectors: u32,
    chosen: u32,
    adds: u32,
    unused: u32,
}

struct Mixture {
    routing: Routing,
    held: usize,
    /// For each of the mixture's experts, this has its index among those that are held.
    held_indices: Buffer,
    route: Kernel<RouteArguments>,
    combine: Kernel<CombineArguments>,
}

/// The memory in which routing leaves its results.
struct Workspace {
    /// There is an `i32` for each pair, row after row: its place, or -1 if its expert is not held.
    places: Buffer,
    weights: Buffer,
    tiles: [Buffer; 2],
    /// A grid of several CTAs counts each expert's pairs here. It is all zeros between launches.
    pair_counts: Buffer,
}

/// Routes the rows of all of a program's mixtures.
pub(crate) struct Router {
    mixtures: Vec<Mixture>,
    max_pairs: usize,
    /// Each nano-batch has one.
    workspaces: [Workspace; 2],
    /// The host reads each pair's expert from here.
    choices: Buffer,
    pub counts: ExpertCounts,
}

impl Router {
    pub fn new(stream: &mut Stream, program: &Program, settings: &Settings) -> io::Result<Self> {
        let counters = ExpertCounter::for_mixtures(program);
        let mixtures = program.mixtures.iter().zip(&counters);
        let mixtures = mixtures.map(|(mixture, counter)| Mixture::new(stream, mixture.routing, counter));
        let mixtures = mixtures.collect::<io::Result<Vec<_>>>()?;
        let most = |of: fn(&Mixture) -> usize| mixtures.iter().map(of).max().unwrap_or(0);
        let max_pairs = settings.max_step_tokens * most(|mixture| mixture.routing.chosen);
        let zeroed = |bytes| Buffer::zeroed(&stream.context, bytes);
        let workspace = || {
            io::Result::Ok(Workspace {
                places: zeroed(max_pairs * WORD_BYTES)?,
                weights: zeroed(max_pairs * WORD_BYTES)?,
                tiles: [zeroed((1 + max_pairs) * TILE_BYTES)?, zeroed((1 + max_pairs) * TILE_BYTES)?],
                pair_counts: zeroed((1 + most(|mixture| mixture.held)) * COUNT_STRIDE * WORD_BYTES)?,
            })
        };
        Ok(Self {
            max_pairs,
            choices: zeroed(max_pairs * WORD_BYTES)?,
            workspaces: [workspace()?, workspace()?],
            counts: ExpertCounts::new(stream, counters, settings.counts_experts)?,
            mixtures,
        })
    }

    fn workspace(&self, stream: &Stream) -> &Workspace {
        &self.workspaces[usize::from(stream.branch() == Branch::Second)]
    }

    /// Records the kernels that route `rows` to their experts, run the held experts, and sum their weighted outputs.
    pub fn mix(
        &self,
        stream: &mut Stream,
        model: &Model,
        products: &mut Products,
        experts: &Experts,
        rows: Range<usize>,
    ) {
        let mixture = &model.program.mixtures[experts.mixture];
        let tile_tokens = products.expert_tile_tokens(stream, model, mixture, rows.len());
        let routes = self.route(stream, model, experts, rows.clone(), tile_tokens, None);
        let (terms, stride) = products.run_experts(stream, model, experts, rows.clone(), &routes);
        let output = &model.buffers[experts.output];
        assert_eq!(stride, output.stride());
        self.combine(stream, experts, terms, output, rows);
    }

    /// Waits for the GPU, and returns the experts that each of `rows` would choose.
    pub fn read_picks(
        &self,
        stream: &mut Stream,
        model: &Model,
        experts: &Experts,
        rows: Range<usize>,
    ) -> io::Result<Vec<u32>> {
        let pairs = rows.len() * self.mixtures[experts.mixture].routing.chosen;
        self.route(stream, model, experts, rows, [pairs; 2], Some(self.choices.address));
        stream.read(self.choices.address, pairs)
    }

    /// Routes `rows` by their scores, for products whose tiles have so many tokens. With a place for their `choices`,
    /// the rows are not counted, since they will be routed again.
    fn route(
        &self,
        stream: &mut Stream,
        model: &Model,
        &Experts { mixture, scores, .. }: &Experts,
        rows: Range<usize>,
        tile_tokens: [usize; 2],
        choices: Option<Address>,
    ) -> ExpertRoutes {
        let Mixture { routing, held, ref held_indices, route, .. } = self.mixtures[mixture];
        let scores = &model.buffers[scores];
        let address_of = |vector: Option<VectorId>| vector.map_or(0, |vector| model.vectors[vector].address);
        let pairs = rows.len() * routing.chosen;
        assert!(pairs <= self.max_pairs && scores.columns >= routing.experts && !tile_tokens.contains(&0));
        let workspace = self.workspace(stream);
        let tiles = workspace.tiles.each_ref().map(|tiles| tiles.address);
        let arguments = |phase: Phase| RouteArguments {
            scores: scores.row(rows.start),
            held_indices: held_indices.address,
            choice_bias: address_of(model.program.mixtures[mixture].choice_bias),
            expert_scales: address_of(model.program.mixtures[mixture].expert_scales),
            counts: workspace.pair_counts.address,
            totals: if choices.is_some() { 0 } else { self.counts.totals(mixture) },
            places: workspace.places.address,
            weights: workspace.weights.address,
            choices: choices.unwrap_or(0),
            tiles,
            tile_tokens: tile_tokens.map(|tokens| tokens as u32),
            rows: rows.len() as u32,
            stride: scores.stride() as u32,
            experts: routing.experts as u32,
            held: held as u32,
            normalises: routing.normalises.into(),
            phase: phase as u32,
            scale: routing.scale,
            epsilon: routing.sigmoid.map_or(0.0, |sigmoid| sigmoid.epsilon),
        };
        let cost = Cost::moving(rows.len() * routing.experts * WORD_BYTES);
        if rows.len() <= ROWS_PER_CTA {
            stream.launch(route, 1, &arguments(Phase::Both), cost);
        } else {
            stream.launch(route, rows.len().div_ceil(ROWS_PER_CTA), &arguments(Phase::Pick), cost);
            let ctas = pairs.div_ceil(32 * ROWS_PER_CTA);
            stream.launch(route, ctas, &arguments(Phase::Place), Cost::moving(2 * pairs * WORD_BYTES));
        }
        ExpertRoutes { places: workspace.places.address, token_tiles: tiles }
    }

    /// Weighs and sums the `terms` of the rows that were routed last, which have a row for each place.
    fn combine(&self, stream: &mut Stream, experts: &Experts, terms: Address, output: &Matrix, rows: Range<usize>) {
        let Mixture { routing, combine, .. } = self.mixtures[experts.mixture];
        let workspace = self.workspace(stream);
        let arguments = CombineArguments {
            places: workspace.places.address,
            weights: workspace.weights.address,
            terms,
            output: output.row(rows.start),
            vectors: (output.stride() / 4) as u32,
            chosen: routing.chosen as u32,
            adds: (experts.store == Store::Add).into(),
            unused: 0,
        };
        let cost = Cost::moving(Matrix::bytes(rows.len() * (routing.chosen + 2), output.columns));
        stream.launch(combine, vector_ctas(output, rows.len()), &arguments, cost);
    }
}

impl Mixture {
    fn new(stream: &mut Stream, routing: Routing, counter: &ExpertCounter) -> io::Result<Self> {
        let Routing { experts, chosen, sigmoid, .. } = routing;
        if experts > MAX_EXPERTS {
            let message = format!("a layer has {experts} experts, but the CUDA device takes at most {MAX_EXPERTS}");
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        assert!((1..=experts).contains(&chosen));
        let per_lane = experts.div_ceil(32).next_power_of_two();
        let [groups, chosen_groups] = sigmoid.map_or([1; 2], |sigmoid| [sigmoid.groups, sigmoid.chosen_groups]);
        let route = Variant {
            source: source!("route"),
            constants: vec![
                ("PER_LANE", per_lane),
                ("CHOSEN", chosen),
                ("HAS_SIGMOIDS", sigmoid.is_some().into()),
                ("GROUPS", groups),
                ("CHOSEN_GROUPS", chosen_groups),
                ("ROW_ALIGNMENT", ROW_ALIGNMENT),
                ("COUNT_STRIDE", COUNT_STRIDE),
            ],
            threads: 32 * ROWS_PER_CTA,
            shared_bytes: (3 * 32 * per_lane + ROWS_PER_CTA * chosen + 1) * WORD_BYTES,
        };
        let combine =
            Variant { source: source!("combine"), constants: Vec::new(), threads: VECTOR_THREADS, shared_bytes: 0 };
        Ok(Self {
            routing,
            held: counter.experts.len(),
            held_indices: Buffer::of(&stream.context, &counter.held_indices(experts))?,
            route: stream.kernels.declare(route),
            combine: stream.kernels.declare(combine),
        })
    }
}
