//! The calibration pass: it takes some texts through a model one sublayer at a time, and shows the quantizer what each
//! linear layer is given.
//!
//! It holds the residual stream of every token, and the weights of only one sublayer, in int8. Each sublayer is lowered
//! to a program of its own by the code that lowers the whole model, so the pass computes what serving does.
//!
//! A [`Piece`] is the part of the model that such a program covers, and its [`Taps`] are the values that the pass
//! reads meanwhile. To *show* a row is to pass it to the caller's `show` function.

use std::collections::HashMap;
use std::io;
use std::ops::Range;

use flowrig_device::{Batch, CacheSettings, Device, Executable, HostInputs, Settings, single_span};
use flowrig_program::{Piece, Prelude, Taps};
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_weights::Weights;

const BLOCK_SIZE: usize = 16;

/// The tokens that were routed to one expert, each by its number among all texts, with the weight that it gave the
/// expert.
pub type Routed = Vec<(usize, f32)>;

pub struct CalibrationPass<'a> {
    device: &'a dyn Device,
    weights: &'a Weights<'a>,
    settings: Settings,
    texts: Vec<Vec<u32>>,
    /// For each token, this is the residual stream before the next sublayer.
    stream: Vec<f32>,
    /// The stream as it was before earlier sublayers, for as long as a [`Prelude`] will take it.
    earlier: HashMap<usize, Vec<f32>>,
}

/// A piece of the model on the device.
struct Compiled<'a> {
    executable: Box<dyn Executable>,
    weights: Weights<'a>,
    inputs: HostInputs,
    taps: Taps,
}

/// What a piece has left for some tokens, one row after the other.
struct Outputs {
    /// These are the router's, if the piece has one.
    scores: Vec<f32>,
    residual: Vec<f32>,
}

impl Compiled<'_> {
    /// Runs the piece on `tokens` as a sequence of their own, whose residual stream starts as `residual`. It shows each
    /// row of each of the input taps, with the tap's number. A prelude takes the `earlier` stream.
    fn run(
        &mut self,
        tokens: &[u32],
        [earlier, residual]: [&[f32]; 2],
        mut show: impl FnMut(usize, &[f32]),
    ) -> io::Result<Outputs> {
        let Self { executable, weights, inputs, taps } = self;
        let program = &weights.program;
        let spans = [single_span(program, BLOCK_SIZE, 0, tokens)];
        let batch = Batch::of_spans(0, &spans);
        inputs.write(executable.as_mut(), &spans)?;
        let prepared = executable.prepare(&batch);
        let first = taps.prelude.map_or(0, |prelude| prelude.operations);
        if first > 0 {
            executable.write_rows(taps.residual, batch.rows.clone(), earlier);
            executable.run(&program.forward[..first], prepared)?;
        }
        executable.write_rows(taps.residual, batch.rows.clone(), residual);
        let mut scores = Vec::new();
        for done in first..=program.forward.len() {
            for (number, tap) in taps.inputs.iter().enumerate().filter(|(_, tap)| tap.after == done) {
                let mut rows = executable.read_rows(tap.buffer, batch.rows.clone())?;
                if let Some(norm) = tap.norm {
                    normalise(&mut rows, &weights.gains(norm)?, program.norms[norm].epsilon);
                }
                rows.chunks(program.buffers[tap.buffer].columns).for_each(|row| show(number, row));
            }
            if let Some(tap) = taps.scores.as_ref().filter(|tap| tap.after == done) {
                scores = executable.read_rows(tap.buffer, batch.rows.clone())?;
            }
            if let Some(operation) = program.forward.get(done) {
                executable.run(std::slice::from_ref(operation), prepared)?;
            }
        }
        let residual = executable.read_rows(taps.residual, batch.rows.clone())?;
        executable.submit().map(|_| Outputs { scores, residual })
    }

    /// Returns the tokens of each of the piece's experts, given the router's scores of all tokens.
    fn route(&self, scores: &[f32]) -> io::Result<Vec<Routed>> {
        let program = &self.weights.program;
        let Some((mixture, tap)) = program.mixtures.last().zip(self.taps.scores.as_ref()) else {
            return Ok(Vec::new());
        };
        let vectors = self.weights.vectors()?;
        let mut routed = vec![Routed::new(); mixture.routing.experts];
        for (token, scores) in scores.chunks(program.buffers[tap.buffer].columns).enumerate() {
            for (expert, weight) in mixture.choose(scores, &vectors) {
                routed[expert].push((token, weight));
            }
        }
        Ok(routed)
    }
}

fn normalise(rows: &mut [f32], gains: &[f32], epsilon: f32) {
    for row in rows.chunks_mut(gains.len()) {
        let squares: f64 = row.iter().map(|&value| f64::from(value).powi(2)).sum();
        let scale = ((squares / row.len() as f64) as f32 + epsilon).sqrt().recip();
        row.iter_mut().zip(gains).for_each(|(value, gain)| *value *= scale * gain);
    }
}

impl<'a> CalibrationPass<'a> {
    /// Embeds the texts, none of which may be empty.
    pub fn new(device: &'a dyn Device, weights: &'a Weights<'a>, texts: Vec<Vec<u32>>) -> io::Result<Self> {
        let longest = texts.iter().map(Vec::len).max().unwrap_or(1);
        let cache = CacheSettings {
            format: FloatFormat::Bf16.into(),
            block_size: BLOCK_SIZE,
            max_bytes: usize::MAX,
            max_blocks: longest.div_ceil(BLOCK_SIZE),
            max_sequences: 1,
        };
        let weight_format = Some(WeightFormat::Int8);
        let settings = Settings {
            weight_format,
            cache,
            max_step_tokens: longest,
            tokenizer_len: 0,
            counts_experts: false,
            tunes: false,
        };
        let stream = vec![0.0; texts.iter().map(Vec::len).sum::<usize>() * weights.spec.residual_size()];
        let mut pass = Self { device, weights, settings, texts, stream, earlier: HashMap::new() };
        pass.stream = pass.run(Piece::Embeddings, |_, _| {})?.after;
        Ok(pass)
    }

    fn compile(&self, piece: Piece) -> io::Result<Compiled<'a>> {
        let (weights, taps) = self.weights.piece(piece);
        let executable = self.device.compile(&weights, &self.settings)?;
        Ok(Compiled { executable, inputs: HostInputs::new(&weights), weights, taps })
    }

    fn columns_of(&self, tokens: Range<usize>) -> Range<usize> {
        let size = self.weights.spec.residual_size();
        tokens.start * size..tokens.end * size
    }

    /// Runs a piece on all texts.
    fn run(&self, piece: Piece, mut show: impl FnMut(usize, &[f32])) -> io::Result<Visit> {
        let mut compiled = self.compile(piece)?;
        let mut after = Vec::with_capacity(self.stream.len());
        let mut scores = Vec::new();
        let earlier = compiled.taps.prelude.map_or(&self.stream, |prelude| &self.earlier[&prelude.sublayer]);
        for text in &self.texts {
            let streams = [earlier, &self.stream].map(|stream| &stream[after.len()..][self.columns_of(0..text.len())]);
            let outputs = compiled.run(text, streams, &mut show)?;
            after.extend(outputs.residual);
            scores.extend(outputs.scores);
        }
        Ok(Visit { routed: compiled.route(&scores)?, after, sublayer: 0 })
    }

    /// Runs a sublayer, and shows each token's row of each of its [`Taps::inputs`], with that tap's number. The pass
    /// moves on only with [`Self::leave`], so that any experts can first be visited one at a time.
    pub fn visit(&self, sublayer: usize, show: impl FnMut(usize, &[f32])) -> io::Result<Visit> {
        Ok(Visit { sublayer, ..self.run(Piece::WithPrelude(sublayer), show)? })
    }

    /// Shows the input of an expert's second layer for each of the tokens that were routed there, with the token's
    /// weight.
    pub fn expert(
        &self,
        sublayer: usize,
        expert: usize,
        routed: &Routed,
        mut show: impl FnMut(&[f32], f32),
    ) -> io::Result<()> {
        let mut compiled = self.compile(Piece::Expert { sublayer, expert })?;
        for tokens in routed.chunks(self.settings.max_step_tokens) {
            let rows = Vec::from_iter(tokens.iter().map(|&(token, _)| &self.stream[self.columns_of(token..token + 1)]));
            let mut weights = tokens.iter().map(|&(_, weight)| weight);
            compiled.run(&vec![0; tokens.len()], [&[], &rows.concat()], |_, row| {
                show(row, weights.next().expect("an expert has one tap"));
            })?;
        }
        Ok(())
    }

    /// Moves the pass beyond the sublayer that it has visited.
    pub fn leave(&mut self, visit: Visit) {
        let spec = self.weights.spec;
        self.earlier.insert(visit.sublayer, std::mem::replace(&mut self.stream, visit.after));
        let later = visit.sublayer + 1..spec.sublayers.len();
        self.earlier.retain(|&source, _| later.clone().any(|own| Prelude::source(spec, own) == Some(source)));
    }

    /// After the last sublayer, this shows each token's input to the output layer.
    pub fn finish(self, mut show: impl FnMut(&[f32])) -> io::Result<()> {
        self.run(Piece::FinalNorm, |_, row| show(row)).map(drop)
    }
}

/// The result of a sublayer.
pub struct Visit {
    /// The tokens of each expert. It is empty if there are no experts.
    pub routed: Vec<Routed>,
    after: Vec<f32>,
    sublayer: usize,
}
