//! A quick check of a GPU's kernels, on the model's own first layer and output layer, against the CPU.

use std::sync::Arc;

use anyhow::{Result, ensure};
use flowrig_cpu::{Cpu, HostMath, machine};
use flowrig_gpu::Gpu;
use flowrig_model::{CacheSettings, Decoder, Settings, Weights, sampling};
use flowrig_scheduler::{BlockTable, Draw, Masks, Query, RequestId, Sampling, Span, Step, Token, Want};
use flowrig_spec::ModelSpec;

use super::cores::Cores;
use super::hardware::Loaded;
use super::{Hardware, Part, SmallFiles};
use crate::cli::ModelOptions;

/// Steps of these lengths take different tiles.
const STEPS: [usize; 5] = [1, 5, 22, 28, 40];
const ROWS: usize = 96;
/// They follow so many positions, which puts them into two of attention's splits.
const START: usize = 224;
const BLOCK_SIZE: usize = 16;
const BLOCKS: usize = (START + ROWS) / BLOCK_SIZE;
/// Of a row of logits, relative to its size. Rounding to eight bits gives a few hundredths.
const MAX_ERROR: f32 = 0.1;
/// Rounding may send a row to another expert.
const MAX_STRAY_ROWS: usize = ROWS / 4;

pub(super) struct Trial<'a> {
    files: &'a SmallFiles,
    options: &'a ModelOptions,
    tokens: Vec<u32>,
    expected: Vec<f32>,
}

impl<'a> Trial<'a> {
    pub fn new(files: &'a SmallFiles, options: &'a ModelOptions) -> Result<Self> {
        let tokens =
            (0..START + ROWS).map(|row| (row * row * 31 + row) % files.spec.vocab_size).map(|id| id as u32).collect();
        let trial = Self { files, options, tokens, expected: Vec::new() };
        let cpu = Hardware::Cpu(Cores::choose(options.threads, None)?);
        Ok(Self { expected: trial.logits(&mut *trial.load(&cpu)?)?, ..trial })
    }

    fn logits(&self, model: &mut dyn Loaded) -> std::io::Result<Vec<f32>> {
        model.extend(0, &self.tokens[..START])?;
        model.predict(START, &self.tokens[START..])
    }

    fn load(&self, hardware: &Hardware) -> Result<Box<dyn Loaded>> {
        let SmallFiles { folder, spec, model, .. } = self.files;
        let (short, tensors) = (ModelSpec { layers: spec.layers[..1].to_vec(), ..spec.clone() }, folder.tensors()?);
        let mut weights = Weights::find(spec, &tensors)?;
        weights.spec = &short;
        weights.layers.truncate(1);
        let (weight_format, format) = hardware.formats(self.options, &Part::served(self.options, &weights, model));
        let cache = CacheSettings { format, block_size: BLOCK_SIZE, max_bytes: usize::MAX, max_blocks: BLOCKS };
        let settings = Settings { weight_format, cache, max_step_tokens: ROWS, tokenizer_len: spec.vocab_size };
        Ok(match hardware {
            Hardware::Cpu(cores) => Box::new(Decoder::load(Cpu::new(cores.isa, cores.threads)?, &weights, settings)?),
            Hardware::Gpu(card) => Box::new(Decoder::load(Gpu::new(&card.adapter)?, &weights, settings)?),
        })
    }

    pub fn run(&self, gpu: &Hardware) -> Result<()> {
        let (mut model, vocab_size) = (self.load(gpu)?, self.files.spec.vocab_size);
        let mut logits = self.logits(&mut *model)?;
        let is_close = |(own, expected): &(&[f32], &[f32])| {
            let error: f32 = own.iter().zip(*expected).map(|(own, expected)| (own - expected).powi(2)).sum();
            error <= MAX_ERROR.powi(2) * expected.iter().map(|logit| logit * logit).sum::<f32>()
        };
        let stray = ROWS - logits.chunks(vocab_size).zip(self.expected.chunks(vocab_size)).filter(is_close).count();
        ensure!(stray <= MAX_STRAY_ROWS, "its logits differ from the CPU's in {stray} of {ROWS} rows");

        // What is left in the cache must not matter.
        model.extend(START, &self.tokens[..ROWS])?;
        let mut start = 0;
        for len in STEPS {
            let own = model.predict(START + start, &self.tokens[START + start..][..len])?;
            ensure!(own == logits[start * vocab_size..][..own.len()], "its bits depend on the size of a step");
            start += len;
        }

        let queries = queries();
        let tables = vec![BlockTable { first: 0, blocks: (0..BLOCKS as u32).collect() }];
        let span = Span {
            request: RequestId(0),
            start: START,
            tokens: self.tokens[START..].to_vec(),
            tables,
            queries: queries.clone(),
        };
        model.submit(Step { spans: vec![span], ..Step::default() }).map_err(anyhow::Error::from_boxed)?;
        let (picks, math) =
            (model.wait(Masks::new()).map_err(anyhow::Error::from_boxed)?.picks, HostMath(machine::isa()?));
        let ids =
            |token: Token| (token.id, token.logprobs.map(|own| Vec::from_iter(own.top.into_iter().map(|(id, _)| id))));
        for ((pick, query), row) in picks.into_iter().zip(&queries).zip(logits.chunks_mut(vocab_size)) {
            let expected = sampling::answer(&math, row, query, vocab_size);
            ensure!(
                pick.token.map(ids) == expected.map(ids),
                "it draws other tokens than the CPU from the same logits"
            );
        }
        Ok(())
    }
}

/// For the first rows. Among so few tokens, rounding is unlikely to change a draw.
fn queries() -> Vec<Query> {
    let all = [
        Sampling { temperature: 0.0, ..Sampling::default() },
        Sampling { top_k: 20, top_p: 0.9, ..Sampling::default() },
        Sampling { top_k: 3, logit_bias: Arc::new([(1, 90.0)]), ..Sampling::default() },
    ];
    let query = |(position, sampling)| Query {
        position,
        want: Want::Sample(Draw { sampling: Arc::new(sampling), ..Draw::default() }),
        logprobs: Some(5),
    };
    (START + 1..).zip(all).map(query).collect()
}
