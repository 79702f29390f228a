//! Runs a program's projections and its experts' layers: it encodes each input, chooses a tile, and multiplies.

use std::collections::HashMap;
use std::io;
use std::ops::Range;

use flowrig_program::{Experts, LinearId, Mixture, Operation, Program, Project, Store};

use super::encode::{Encoders, Input, Norming};
use super::format::RUN_SLICES;
use super::product::{Multipliers, Output, Rows};
use super::tiles::Tile;
use super::tuner::{self, Choices, Workload};
use crate::driver::{Address, Buffer};
use crate::fusion::{Fusion, Source};
use crate::layer_norm::LayerNorm;
use crate::matrix::{Matrix, ROW_MULTIPLE};
use crate::model::Model;
use crate::operand::{Operand, OperandMemory, SLICE_BYTES};
use crate::stream::Stream;

/// A row of an operand has room for 16-bit floats. From this size on, that also holds FP8 with its padding and scales.
const MIN_ROW_BYTES: usize = 1024;

/// Where the routing has put the rows of a mixture's experts.
pub(crate) struct ExpertRoutes {
    /// This lists the sorted row of each token and choice.
    pub places: Address,
    /// These are the token tiles of the experts' two layers.
    pub token_tiles: [Address; 2],
}

/// Returns the most sorted rows that `rows` tokens can make. Each expert's rows start at a multiple of eight.
pub(super) fn sorted_rows(rows: usize, chosen: usize, held: usize) -> usize {
    rows * chosen + 7 * held.min(rows * chosen)
}

/// Returns the rows that are encoded for a projection, unless the kernel before has written its operand.
fn input_of<'a>(model: &'a Model, project: &Project, rows: &Range<usize>, source: Source) -> Option<Input<'a>> {
    let (buffer, norm) = match source {
        Source::Input => (project.input, Norming::of(model, project.norm)),
        Source::LayerNorm(norm) => (norm.input.buffer, Norming::Layer(LayerNorm::of(model, &norm, rows.start))),
        Source::Passed => return None,
    };
    let buffer = &model.buffers[buffer];
    let first_row = buffer.row(rows.start);
    Some(Input { first_row, stride: buffer.stride(), norm, count: rows.len(), places: 0, copies: 1 })
}

/// The sizes of the memory between products.
#[derive(Default)]
struct Scratch {
    operand_bytes: usize,
    operand_rows: usize,
    /// Experts leave the results of each layer here, as floats in sorted rows.
    sorted_bytes: usize,
}

impl Scratch {
    fn of(program: &Program, step_tokens: usize) -> Self {
        let mut scratch = Self::default();
        let mut rows_of = vec![step_tokens; program.linears.len()];
        for &Mixture { routing, gate_up, down, .. } in &program.mixtures {
            for id in [gate_up, down] {
                let linear = &program.linears[id];
                rows_of[id] = sorted_rows(step_tokens, routing.chosen, linear.experts.as_ref().map_or(1, Vec::len));
                scratch.sorted_bytes = scratch.sorted_bytes.max(Matrix::bytes(rows_of[id], linear.outputs()));
            }
        }
        for (linear, rows) in program.linears.iter().zip(rows_of) {
            let row_bytes = (2 * linear.inputs()).next_multiple_of(RUN_SLICES * SLICE_BYTES).max(MIN_ROW_BYTES);
            scratch.operand_bytes = scratch.operand_bytes.max(OperandMemory::capacity(rows) * row_bytes);
            scratch.operand_rows = scratch.operand_rows.max(rows);
        }
        scratch
    }
}

pub(crate) struct Products {
    encoders: Encoders,
    multipliers: Multipliers,
    /// The first holds what `encode` writes, and the second what other kernels write for the product after them.
    operands: [OperandMemory; 2],
    sorted: Buffer,
    choices: HashMap<LinearId, Choices>,
    /// If this is set, it is the tile of every product.
    pub forced_tile: Option<Tile>,
}

impl Products {
    pub fn working_bytes(program: &Program, step_tokens: usize) -> usize {
        let Scratch { operand_bytes, operand_rows, sorted_bytes } = Scratch::of(program, step_tokens);
        2 * (operand_bytes + 4 * operand_rows) + sorted_bytes
    }

    pub fn new(stream: &Stream, program: &Program, step_tokens: usize) -> io::Result<Self> {
        let Scratch { operand_bytes, operand_rows, sorted_bytes } = Scratch::of(program, step_tokens);
        let operand = || OperandMemory::new(stream, operand_bytes, operand_rows);
        Ok(Self {
            encoders: Encoders::default(),
            multipliers: Multipliers::default(),
            operands: [operand()?, operand()?],
            sorted: Buffer::zeroed(&stream.context, sorted_bytes)?,
            choices: HashMap::new(),
            forced_tile: None,
        })
    }

    /// Returns products with the same tiles, which can run beside these on up to so many `rows`.
    pub fn with_own_memory(&self, stream: &Stream, program: &Program, rows: usize) -> io::Result<Self> {
        Ok(Self { choices: self.choices.clone(), ..Self::new(stream, program, rows)? })
    }

    pub fn tiles(stream: &Stream, model: &Model, linear: LinearId) -> Vec<Tile> {
        Tile::all(&stream.gpu, model.linears[linear].packing.format)
    }

    /// Returns the operand in which a kernel leaves `rows` rows for the projection after it.
    pub fn passed_operand(&self, rows: usize) -> Operand {
        self.operands[1].unscaled(rows)
    }

    fn tile(&mut self, stream: &Stream, model: &Model, linear: LinearId, rows: usize) -> Tile {
        let untuned = || Choices::untuned(&stream.gpu, &model.linears[linear]);
        self.forced_tile.unwrap_or_else(|| self.choices.entry(linear).or_insert_with(untuned).tile(rows))
    }

    fn output(&self, model: &Model, project: &Project, rows: &Range<usize>, passes_on: bool) -> Output {
        if passes_on {
            return Output::Encoded(self.passed_operand(rows.len()));
        }
        let output = &model.buffers[project.output];
        Output::Floats { first_row: output.row(rows.start), stride: output.stride(), store: project.store }
    }

    fn encode_input(&mut self, stream: &mut Stream, model: &Model, project: &Project, input: &Input) -> Operand {
        let operand = self.operands[0].scaled(input.count);
        self.encoders.run(stream, &model.linears[project.linear], input, operand);
        operand
    }

    pub fn project(
        &mut self,
        stream: &mut Stream,
        model: &Model,
        project: &Project,
        rows: Range<usize>,
        fusion: Fusion,
    ) {
        let count = rows.len();
        let operand = match input_of(model, project, &rows, fusion.source) {
            Some(input) => self.encode_input(stream, model, project, &input),
            None => self.passed_operand(count),
        };
        let tile = self.tile(stream, model, project.linear, count);
        let output = self.output(model, project, &rows, fusion.passes_on);
        let rows = Rows { operand, count, token_tiles: None };
        self.multipliers.run(stream, &model.linears[project.linear], tile, rows, output);
    }

    /// Returns the most rows in a token tile of each of a mixture's layers, if it gets `rows` tokens.
    pub fn expert_tile_tokens(&mut self, stream: &Stream, model: &Model, mixture: &Mixture, rows: usize) -> [usize; 2] {
        [mixture.gate_up, mixture.down].map(|id| self.tile(stream, model, id, rows * mixture.routing.chosen).tokens)
    }

    /// Returns where the two layers of a mixture leave their results.
    fn expert_outputs(&self, model: &Model, mixture: &Mixture, sorted_rows: usize) -> [Output; 2] {
        let [inner, terms] = [mixture.gate_up, mixture.down].map(|id| Output::Floats {
            first_row: self.sorted.address,
            stride: model.linears[id].outputs.next_multiple_of(ROW_MULTIPLE),
            store: Store::Overwrite,
        });
        let passes_on =
            model.linears[mixture.gate_up].activation.is_inner() && model.linears[mixture.down].takes_plain_bf16();
        [if passes_on { Output::Encoded(self.passed_operand(sorted_rows)) } else { inner }, terms]
    }

    /// Runs both layers of the experts, and returns the address and the stride of their results, in sorted rows.
    pub fn run_experts(
        &mut self,
        stream: &mut Stream,
        model: &Model,
        experts: &Experts,
        rows: Range<usize>,
        routes: &ExpertRoutes,
    ) -> (Address, usize) {
        let mixture = &model.program.mixtures[experts.mixture];
        let count = rows.len() * mixture.routing.chosen;
        let sorted_rows = sorted_rows(rows.len(), mixture.routing.chosen, model.linears[mixture.gate_up].experts);
        let buffer = &model.buffers[experts.input];
        let mut input = Input {
            first_row: buffer.row(rows.start),
            stride: buffer.stride(),
            norm: Norming::of(model, experts.norm),
            count,
            places: routes.places,
            copies: mixture.routing.chosen,
        };
        let mut passed = None;
        let outputs = self.expert_outputs(model, mixture, sorted_rows);
        for ((id, output), token_tiles) in
            [mixture.gate_up, mixture.down].into_iter().zip(outputs).zip(routes.token_tiles)
        {
            let linear = &model.linears[id];
            let operand = passed.take().unwrap_or_else(|| {
                let operand = self.operands[0].scaled(sorted_rows);
                self.encoders.run(stream, linear, &input, operand);
                operand
            });
            let tile = self.tile(stream, model, id, count);
            self.multipliers.run(stream, linear, tile, Rows { operand, count, token_tiles: Some(token_tiles) }, output);
            match output {
                Output::Encoded(operand) => passed = Some(operand),
                Output::Floats { first_row, stride, .. } => {
                    input = Input { first_row, stride, norm: Norming::None, copies: 0, ..input }
                }
            }
        }
        (input.first_row, input.stride)
    }

    /// Chooses the tiles of the program's products by timing them, and declares all the kernels that they need. Each
    /// operation comes with the most rows that it can get.
    pub fn tune<'a>(
        &mut self,
        stream: &mut Stream,
        model: &Model,
        operations: impl Iterator<Item = (&'a Operation, Fusion, usize)>,
    ) -> io::Result<()> {
        let mut workloads = Vec::new();
        for (operation, Fusion { source, passes_on }, max_tokens) in operations {
            match operation {
                Operation::Project(project) => {
                    if let Some(input) = input_of(model, project, &(0..max_tokens), source) {
                        self.encoders.declare(stream, &model.linears[project.linear], input.norm);
                    }
                    let output = self.output(model, project, &(0..max_tokens), passes_on);
                    workloads.push(Workload { linear: project.linear, output, max_tokens, chosen: None });
                }
                Operation::Experts(experts) => {
                    let mixture = &model.program.mixtures[experts.mixture];
                    for (linear, output) in
                        [mixture.gate_up, mixture.down].into_iter().zip(self.expert_outputs(model, mixture, 0))
                    {
                        let norm = Norming::of(model, experts.norm.filter(|_| linear == mixture.gate_up));
                        self.encoders.declare(stream, &model.linears[linear], norm);
                        workloads.push(Workload { linear, output, max_tokens, chosen: Some(mixture.routing.chosen) });
                    }
                }
                _ => {}
            }
        }
        self.choices = tuner::tune(stream, &mut self.multipliers, &model.linears, &workloads, &self.operands[0])?;
        Ok(())
    }
}
