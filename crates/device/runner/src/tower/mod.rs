//! Runs a vision tower, one crop at a time and piece by piece. Between pieces, the crop stays in the tower's buffers.

mod patches;
mod pieces;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_device::{Batch, CacheSettings, Device, Executable, Settings};
use flowrig_program::{PassKind, Program, TowerPlan};
use flowrig_quant::{CacheFormat, WeightFormat};
use flowrig_spec::{PositionTable, Role, TowerSpec};
use flowrig_step::{Crop, CropHash, Encoding, Grid, ImageEncoder};
use flowrig_weights::TowerWeights;
use patches::Order;
use pieces::Workload;

#[derive(Clone, Copy, Debug)]
pub struct TowerSettings {
    pub weight_format: Option<WeightFormat>,
    /// A tower has no cache, but its attention may round as much as one in this format would.
    pub cache_format: CacheFormat,
    /// The buffers have a row for each patch of a crop with so many tokens.
    pub max_crop_tokens: usize,
    pub tunes: bool,
}

/// A tower that is ready to run.
pub struct Tower {
    spec: TowerSpec,
    program: Arc<Program>,
    plan: TowerPlan,
    executable: Box<dyn Executable>,
    position_table: Vec<f32>,
    workload: Workload,
    description: ImageEncoder,
    progress: Option<Progress>,
}

/// The crop that is in the buffers.
struct Progress {
    hash: CropHash,
    /// The next piece starts here.
    done: usize,
    order: Order,
    /// The mergers fill in the tokens' rows.
    rows: Vec<f32>,
}

impl Tower {
    /// Compiles a tower on `device`. Its costs count tokens of the language model, whose whole program is `text`.
    pub fn load(device: &dyn Device, tower: &TowerWeights, text: &Program, own: TowerSettings) -> io::Result<Self> {
        let TowerSettings { weight_format, cache_format: format, max_crop_tokens, tunes } = own;
        let TowerWeights { spec, weights, plan, .. } = tower;
        let settings = Settings {
            weight_format,
            cache: CacheSettings { format, block_size: 16, max_bytes: 0, max_blocks: 0, max_sequences: 1 },
            max_step_tokens: max_crop_tokens * spec.patches_per_token(),
            tokenizer_len: 0,
            counts_experts: false,
            tunes,
        };
        let workload = Workload::new(spec, &weights.program, plan);
        let [token_cost, pair_cost] = workload.sums().map(|work| work / prefill_work(text));
        let is_bidirectional = text.sees_whole_crops();
        Ok(Self {
            spec: (*spec).clone(),
            program: Arc::clone(&weights.program),
            plan: plan.clone(),
            executable: device.compile(weights, &settings)?,
            position_table: tower.position_table(max_crop_tokens)?,
            workload,
            description: ImageEncoder {
                token_cost,
                pair_cost,
                is_bidirectional,
                max_crop_tokens,
                row_len: spec.row_len(),
            },
            progress: None,
        })
    }

    pub fn description(&self) -> ImageEncoder {
        self.description
    }

    /// Does a piece of the work on a crop, and waits for it. The last piece returns the rows of the crop's tokens.
    pub fn encode(&mut self, Encoding { crop, piece }: &Encoding) -> io::Result<Option<Arc<[f32]>>> {
        let cost = self.description.cost(crop.grid);
        let mut progress = match self.progress.take() {
            _ if piece.start == 0 => self.begin(crop)?,
            Some(progress) if progress.hash == crop.hash && progress.done == piece.start => progress,
            _ => return Err(io::Error::other("a piece of a crop does not follow the one before")),
        };
        progress.done = piece.end.min(cost);
        for (pass, rows) in self.workload.rows_of(crop.grid.tokens(), &(piece.start..progress.done), cost) {
            if pass == 0 {
                self.write_inputs(crop, &progress.order, rows.clone());
            }
            self.run(pass, rows, &mut progress)?;
        }
        let submission = self.executable.submit()?;
        self.executable.wait(submission)?;
        if progress.done == cost {
            return Ok(Some(progress.rows.into()));
        }
        self.progress = Some(progress);
        Ok(None)
    }

    /// Returns the rows of a crop's tokens, from one piece.
    pub fn encode_whole(&mut self, crop: &Arc<Crop>) -> io::Result<Arc<[f32]>> {
        let whole = Encoding { crop: Arc::clone(crop), piece: 0..self.description.cost(crop.grid) };
        Ok(self.encode(&whole)?.expect("the piece is the last"))
    }

    fn begin(&self, crop: &Crop) -> io::Result<Progress> {
        let Grid { height, width } = crop.grid;
        let size = [height, width].map(|tokens| tokens * self.spec.merger.side);
        let has_positions = match self.spec.positions {
            Some(PositionTable::Square(side)) => size == [side; 2],
            Some(PositionTable::Axes { len, .. }) => size.iter().all(|&patches| patches <= len),
            _ => true,
        };
        // As in a convolution, pixels that fill no patch are left out.
        let has_pixels = [crop.height, crop.width].map(|pixels| pixels / self.spec.patches.size) == size
            && crop.pixels.len() == 3 * crop.height * crop.width;
        if !(has_positions && has_pixels && (1..=self.description.max_crop_tokens).contains(&crop.grid.tokens())) {
            return Err(io::Error::other(format!(
                "the image encoder cannot make {width} by {height} tokens of {crop:?}"
            )));
        }
        let rows = vec![0.0; crop.grid.tokens() * self.description.row_len];
        Ok(Progress { hash: crop.hash, done: 0, order: Order::new(&self.spec, crop.grid), rows })
    }

    fn write_inputs(&mut self, crop: &Crop, order: &Order, rows: Range<usize>) {
        let Self { spec, plan, executable, .. } = self;
        let places = &order.places[rows.clone()];
        executable.write_rows(plan.patches, rows.clone(), &patches::values(&spec.patches, crop, places));
        if let Some((buffer, kind)) = plan.positions.zip(spec.positions) {
            let values = patches::positions(kind, &self.position_table, spec.stack.hidden_size, order.size, places);
            executable.write_rows(buffer, rows.clone(), &values);
        }
        if let Some((buffer, rope)) = plan.rotations.zip(spec.rope) {
            executable.write_rows(buffer, rows, &patches::rotations(rope, spec.head_size(), places));
        }
    }

    /// Runs one pass on some of its rows.
    fn run(
        &mut self,
        pass: usize,
        rows: Range<usize>,
        Progress { order, rows: results, .. }: &mut Progress,
    ) -> io::Result<()> {
        let Self { spec, executable, .. } = self;
        let pass = &self.plan.passes[pass];
        let operations = pass.operations(&self.program);
        let PassKind::Merger { part, output } = pass.kind else {
            let segments = match pass.kind {
                PassKind::Attention { is_windowed: true } => {
                    order.windows.iter().filter(|own| own.start < rows.end && rows.start < own.end).cloned().collect()
                }
                _ => Vec::from_iter(Some(0..order.places.len())),
            };
            let batch = executable.prepare(&Batch { rows, segments: &segments, ..Batch::default() });
            return executable.run(operations, batch);
        };
        let patches = spec.patches_per_token();
        let width = spec.merger.output_size;
        let all_segments = Vec::from_iter(rows.clone().map(|token| token * patches..(token + 1) * patches));
        let head_rows = executable.limits().head_rows;
        for (segments, tokens) in all_segments.chunks(head_rows).zip(order.tokens[rows].chunks(head_rows)) {
            let batch = executable.prepare(&Batch { rows: 0..tokens.len(), segments, ..Batch::default() });
            executable.run(operations, batch)?;
            for (token, values) in tokens.iter().zip(executable.read_rows(output, 0..tokens.len())?.chunks(width)) {
                results[token * spec.row_len() + part * width..][..width].copy_from_slice(values);
            }
        }
        Ok(())
    }
}

/// Returns the multiply-adds of a language model's layers for one token of a prompt.
fn prefill_work(text: &Program) -> f64 {
    let layers = text.cost().linears.into_iter().filter(|linear| linear.role != Role::Output);
    layers.map(|linear| linear.weights * linear.met as f64).sum::<f64>().max(1.0)
}
