//! A quick check of an accelerator and its driver against the CPU, on an excerpt of the model that has every kind
//! of its operations.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use flowrig_cpu::{Cpu, Fp8Cpu, HostMath, machine};
use flowrig_device::backend::Hardware;
use flowrig_device::{CacheSettings, Device, Settings, sampling};
use flowrig_interpreter::fp8;
use flowrig_quant::{CacheFormat, WeightFormat};
use flowrig_runner::{Runner, SingleSequence};
use flowrig_step::{Draw, Query, Sampling, Token, Want};
use flowrig_weights::{Fp8Scaling, Weights};
use tracing::warn;

use crate::files::ModelFiles;
use crate::model::ModelToLoad;
use crate::pooling_trial::{self, LENGTHS};
use crate::settings::{BLOCK_MULTIPLE, ModelSettings};
use crate::tower_trial;

/// The logits of this many rows (token positions) are compared.
const ROWS: usize = 96;
/// The rows are also computed in steps of these lengths, for which kernels take different tiles. The short ones
/// come last, where the context is long enough for decode to split it.
const STEPS: [usize; 5] = [40, 28, 22, 5, 1];
/// The rows follow a prefix of this length, which puts them into two of the parts that a GPU splits attention into.
const PREFIX: usize = 224;
/// This bounds the error of a row of logits, relative to its norm. Rounding to eight bits gives a few hundredths.
/// So does FP8, although the CPU rounds alike, since the least difference sends some inputs to other codes.
pub(crate) const MAX_ERROR: f32 = 0.1;
/// This many rows may exceed that bound, since rounding can send a row to another expert.
const MAX_STRAY_ROWS: usize = ROWS / 4;
/// Every indexer gets this budget in place of its own. All compared rows are then sparse, and see so many positions
/// that a near tie, which swaps one of them, hardly moves the logits.
const SELECTED_POSITIONS: usize = 192;
/// The CPU takes only about this many tokens of the vocabulary, whose tables are most of an excerpt's weights.
const COMPARED_TOKENS: usize = 4096;

/// How some hardware rounds.
#[derive(Clone, Copy, PartialEq)]
struct Formats {
    weights: Option<WeightFormat>,
    cache: CacheFormat,
    has_fp8_inputs: bool,
}

/// Tries hardware, and keeps the CPU's results for the next hardware that has the same formats.
#[derive(Default)]
pub(crate) struct Trial {
    reference: Option<(Formats, Vec<f32>)>,
}

impl Trial {
    /// Returns the first of these configurations that passes, or the reason of the last. It logs the other reasons.
    pub fn first_passing(
        &mut self,
        configurations: Vec<Box<dyn Hardware>>,
        files: &ModelFiles,
        settings: &ModelSettings,
    ) -> Result<Box<dyn Hardware>> {
        let tensors = files.folder.tensors()?;
        let whole = Weights::find(&files.spec, &tensors)?;
        let model = ModelToLoad::served(settings, &whole, &files.model);
        let inputs = Inputs::new(files.spec.vocab_size);
        let tower_spec = files.tower.as_ref().map(|tower| tower.spec.excerpt());
        let tower = files.tower.as_ref().zip(tower_spec.as_ref());
        let tower =
            tower.and_then(|(own, spec)| own.find_part(spec, tower_trial::GRID.tokens(), &tensors, &whole).ok());
        let mut configurations = configurations.into_iter().peekable();
        loop {
            let hardware = configurations.next().expect("hardware that is tried has a configuration");
            let formats = Formats {
                weights: model.weight_format(&*hardware),
                cache: model.cache_format(&*hardware),
                has_fp8_inputs: model.layer_formats(&*hardware).contains(&Fp8Scaling::FORMAT),
            };
            let expected = match self.reference.take().filter(|(own, _)| *own == formats) {
                Some((_, logits)) => logits,
                None => inputs.on_cpu(&whole, formats, settings).context("the CPU cannot check the GPU")?,
            };
            let excerpt = whole.excerpt(None).with_index_budget(SELECTED_POSITIONS);
            let runner = hardware.open().map_err(Into::into).and_then(|device| load(&*device, &excerpt, formats));
            let checked = runner.and_then(|runner| match files.spec.pooler {
                Some(_) => pooling_trial::check(runner, &files.spec, &expected),
                None => inputs.check(SingleSequence::new(runner), &expected),
            });
            let checked = checked.and_then(|()| {
                tower.iter().try_for_each(|tower| {
                    tower_trial::check(tower, &*hardware, settings, formats.weights, formats.cache)
                })
            });
            self.reference = Some((formats, expected));
            match checked.with_context(|| format!("{hardware} fails its check")) {
                Err(reason) if configurations.peek().is_some() && !is_hang(&reason) => warn!("{reason:#}"),
                checked => return checked.map(|()| hardware),
            }
        }
    }
}

/// Says whether a device has failed since a kernel did not end. Its GPU is then busy for as long as the process lives.
pub(crate) fn is_hang(error: &anyhow::Error) -> bool {
    error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>()).any(|own| own.kind() == io::ErrorKind::TimedOut)
}

fn load(device: &dyn Device, weights: &Weights, formats: Formats) -> Result<Runner> {
    let (lengths, max_step_tokens) = match weights.spec.pooler {
        Some(_) => (&LENGTHS[..], LENGTHS.iter().sum()),
        None => (&[PREFIX + ROWS][..], ROWS),
    };
    let settings = Settings {
        weight_format: formats.weights,
        cache: CacheSettings {
            format: formats.cache,
            block_size: BLOCK_MULTIPLE,
            max_bytes: usize::MAX,
            max_blocks: lengths.iter().map(|len| len.div_ceil(BLOCK_MULTIPLE)).sum(),
            max_sequences: lengths.len(),
        },
        max_step_tokens,
        tokenizer_len: weights.program.vocab_size,
        counts_experts: false,
        tunes: false,
    };
    Ok(Runner::load(device, weights, &settings, None)?)
}

/// The tokens that a trial runs.
struct Inputs {
    vocab_size: usize,
    /// These are the ids whose logits are compared. They are spread over the whole vocabulary.
    compared: Vec<usize>,
    /// The token at each position is the one with this index in `compared`.
    indices: Vec<u32>,
}

impl Inputs {
    fn new(vocab_size: usize) -> Self {
        // An odd stride meets every place in a tile.
        let stride = (vocab_size / COMPARED_TOKENS).max(2) | 1;
        let compared = Vec::from_iter((0..vocab_size).rev().step_by(stride).rev());
        let index = |position: usize| ((position * position * 31 + position) % compared.len()) as u32;
        Self { vocab_size, indices: (0..PREFIX + ROWS).map(index).collect(), compared }
    }

    fn tokens(&self) -> Vec<u32> {
        self.indices.iter().map(|&index| self.compared[index as usize] as u32).collect()
    }

    /// Keeps the compared ids of each row of logits.
    fn compared_rows(&self, logits: &[f32]) -> impl Iterator<Item = Vec<f32>> {
        logits.chunks(self.vocab_size).map(|row| self.compared.iter().map(|&id| row[id]).collect())
    }

    /// Returns the logits of the compared ids, or the pooled vectors, from a CPU that rounds as `formats` say.
    fn on_cpu(&self, whole: &Weights, formats: Formats, settings: &ModelSettings) -> Result<Vec<f32>> {
        let cpu = Cpu::new(machine::isa()?, settings.threads.unwrap_or_else(machine::threads))?;
        let cpu: Box<dyn Device> =
            if formats.has_fp8_inputs { Box::new(Fp8Cpu { cpu, round: fp8::round_inputs }) } else { Box::new(cpu) };
        if whole.spec.pooler.is_some() {
            let excerpt = whole.excerpt(None).with_index_budget(SELECTED_POSITIONS);
            return pooling_trial::vectors(load(&*cpu, &excerpt, formats)?, whole.spec);
        }
        // A table on disk is looked up by a token's id, or by a hash of ids, so the tokens must then keep theirs.
        let keeps_ids = !whole.program.disk_tables.is_empty();
        let excerpt = whole.excerpt((!keeps_ids).then_some(&self.compared)).with_index_budget(SELECTED_POSITIONS);
        let tokens = if keeps_ids { self.tokens() } else { self.indices.clone() };
        let mut sequence = SingleSequence::new(load(&*cpu, &excerpt, formats)?);
        sequence.start(&tokens[..PREFIX])?;
        let logits = sequence.predict(&tokens[PREFIX..])?;
        Ok(if keeps_ids { self.compared_rows(&logits).flatten().collect() } else { logits })
    }

    fn check(&self, mut sequence: SingleSequence, expected: &[f32]) -> Result<()> {
        let vocab_size = self.vocab_size;
        let all_tokens = self.tokens();
        let (prefix, tokens) = all_tokens.split_at(PREFIX);
        sequence.start(prefix)?;
        let logits = sequence.predict(tokens)?;
        let pairs = self.compared_rows(&logits).zip(expected.chunks(self.compared.len()));
        let stray = pairs.filter(|(own, expected)| !is_close(own, expected)).count();
        ensure!(stray <= MAX_STRAY_ROWS, "its logits differ from the CPU's in {stray} of {ROWS} rows");

        // The same rows must have the same bits in smaller steps. First, stale keys and values are left in the cache
        // after the prefix, since those must not affect the result either.
        sequence.start(&[prefix, &prefix[..ROWS]].concat())?;
        sequence.start(prefix)?;
        let mut start = 0;
        for len in STEPS {
            let own = sequence.predict(&tokens[start..][..len])?;
            ensure!(own == logits[start * vocab_size..][..own.len()], "its bits depend on the size of a step");
            start += len;
        }

        let queries = queries();
        sequence.start(prefix)?;
        let answers = sequence.sample(tokens, &queries)?;
        let math = HostMath(machine::isa()?);
        let ids =
            |token: Token| (token.id, token.logprobs.map(|own| Vec::from_iter(own.top.into_iter().map(|(id, _)| id))));
        for ((answer, query), row) in answers.into_iter().zip(&queries).zip(logits.chunks(vocab_size)) {
            let expected = sampling::answer(&math, row, query, vocab_size);
            ensure!(answer.map(ids) == expected.map(ids), "it draws other tokens than the CPU from the same logits");
        }
        Ok(())
    }
}

pub(crate) fn is_close(own: &[f32], expected: &[f32]) -> bool {
    let error: f32 = own.iter().zip(expected).map(|(own, expected)| (own - expected).powi(2)).sum();
    error <= MAX_ERROR.powi(2) * expected.iter().map(|logit| logit * logit).sum::<f32>()
}

/// Returns a query for each of the first rows. Each samples among few tokens, so rounding is unlikely to change the
/// token that is drawn.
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
    (PREFIX + 1..).zip(all).map(query).collect()
}
