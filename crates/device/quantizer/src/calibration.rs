//! The calibration pass: it takes some texts through a model one sublayer at a time, and shows the quantizer what each
//! linear layer is given.
//!
//! It holds the residual stream of every token, and the weights of only one sublayer, in int8. Each sublayer is lowered
//! to a program of its own by the code that lowers the whole model, so the pass computes what serving does.
//!
//! A [`Piece`] is the part of the model that such a program covers, and its [`Taps`] are the buffers that the pass
//! reads afterwards. To *show* a row is to pass it to the caller's `show` function.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_device::{Batch, CacheSettings, Device, Executable, HostInputs, Settings, single_span};
use flowrig_program::{Piece, Program, Taps};
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_spec::Routing;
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
}

/// A piece of the model on the device.
struct Compiled {
    executable: Box<dyn Executable>,
    program: Arc<Program>,
    inputs: HostInputs,
    taps: Taps,
}

/// What a piece's taps held for some rows, one row after the other.
struct Tapped {
    normalised: Vec<f32>,
    inner: Vec<f32>,
    shared_inner: Option<Vec<f32>>,
    residual: Vec<f32>,
}

impl Compiled {
    /// Runs the piece on `tokens` as a sequence of their own, whose residual stream starts as `residual`.
    fn run(&mut self, tokens: &[u32], residual: &[f32]) -> io::Result<Tapped> {
        let Self { executable, program, inputs, taps } = self;
        let spans = [single_span(program, BLOCK_SIZE, 0, tokens)];
        let batch = Batch::of_spans(0, &spans);
        executable.write_rows(taps.residual, batch.rows.clone(), residual);
        executable.write_rows(taps.normalised, batch.rows.clone(), &vec![0.0; residual.len()]);
        inputs.write(executable.as_mut(), &spans)?;
        let prepared = executable.prepare(&batch);
        executable.run(&program.forward, prepared)?;
        let mut read = |buffer| executable.read_rows(buffer, batch.rows.clone());
        let tapped = Tapped {
            normalised: read(taps.normalised)?,
            inner: read(taps.inner)?,
            shared_inner: taps.shared_inner.map(&mut read).transpose()?,
            residual: read(taps.residual)?,
        };
        executable.submit().map(|_| tapped)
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
        let stream = vec![0.0; texts.iter().map(Vec::len).sum::<usize>() * weights.spec.hidden_size];
        let mut pass = Self { device, weights, settings, texts, stream };
        pass.stream = pass.run(Piece::Embeddings, |_, _, _| {})?;
        Ok(pass)
    }

    fn compile(&self, piece: Piece) -> io::Result<Compiled> {
        let (weights, taps) = self.weights.piece(piece);
        let executable = self.device.compile(&weights, &self.settings)?;
        Ok(Compiled { executable, inputs: HostInputs::new(&weights), program: weights.program, taps })
    }

    fn columns_of(&self, tokens: Range<usize>) -> Range<usize> {
        tokens.start * self.weights.spec.hidden_size..tokens.end * self.weights.spec.hidden_size
    }

    /// Runs a piece on all texts, shows each token's `normalised`, `inner` and `shared_inner` taps, and returns the
    /// residual stream after the piece.
    fn run(&self, piece: Piece, mut show: impl FnMut(&[f32], &[f32], Option<&[f32]>)) -> io::Result<Vec<f32>> {
        let mut compiled = self.compile(piece)?;
        let mut after = Vec::with_capacity(self.stream.len());
        for text in &self.texts {
            let residual = &self.stream[after.len()..][self.columns_of(0..text.len())];
            let Tapped { normalised, inner, shared_inner, residual } = compiled.run(text, residual)?;
            for token in 0..text.len() {
                let columns = |rows: &[f32]| token * rows.len() / text.len()..(token + 1) * rows.len() / text.len();
                let shared_inner = shared_inner.as_ref().map(|rows| &rows[columns(rows)]);
                show(&normalised[columns(&normalised)], &inner[columns(&inner)], shared_inner);
            }
            after.extend(residual);
        }
        Ok(after)
    }

    /// Runs a sublayer without experts. For each token, `show` gets the inputs of its first and of its last linear
    /// layer.
    pub fn dense(&mut self, sublayer: usize, mut show: impl FnMut(&[f32], &[f32])) -> io::Result<()> {
        self.run(Piece::Sublayer(sublayer), |first, last, _| show(first, last)).map(|after| self.stream = after)
    }

    /// Runs a sublayer with experts, and shows each token's input to it and to the last layer of its shared expert.
    /// The pass moves on only with [`Self::leave`], so that the experts can then be visited one at a time.
    pub fn route(
        &self,
        sublayer: usize,
        routing: Routing,
        mut show: impl FnMut(&[f32], Option<&[f32]>),
    ) -> io::Result<Mixed> {
        let mut routed = vec![Routed::new(); routing.experts];
        let mut token = 0;
        let after = self.run(Piece::Sublayer(sublayer), |normalised, scores, shared_inner| {
            show(normalised, shared_inner);
            routing.choose(scores).into_iter().for_each(|(expert, weight)| routed[expert].push((token, weight)));
            token += 1;
        })?;
        Ok(Mixed { routed, after })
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
            let inner = compiled.run(&vec![0; tokens.len()], &rows.concat())?.inner;
            inner.chunks(inner.len() / tokens.len()).zip(tokens).for_each(|(row, &(_, weight))| show(row, weight));
        }
        Ok(())
    }

    /// Moves the pass beyond a sublayer with experts, given what [`Self::route`] returned for it.
    pub fn leave(&mut self, mixed: Mixed) {
        self.stream = mixed.after;
    }

    /// After the last sublayer, this shows each token's input to the output layer.
    pub fn finish(self, mut show: impl FnMut(&[f32])) -> io::Result<()> {
        self.run(Piece::FinalNorm, |normalised, _, _| show(normalised)).map(drop)
    }
}

/// The result of a sublayer with experts.
pub struct Mixed {
    /// The tokens of each expert.
    pub routed: Vec<Routed>,
    after: Vec<f32>,
}
