//! `flowrig perplexity` cuts and scores a text as llama.cpp's tool of that name does.

mod scores;

use std::io::Write;

use anyhow::{Result, anyhow, ensure};
use flowrig_cpu::machine;
use flowrig_runtime::{ModelFiles, choose_hardware};
use flowrig_text::Tokenizer;
use scores::{Prediction, Scores};
use tracing::info;

use super::read_prose;
use crate::cli::PerplexityOptions;

/// The model and its reference each predict this many tokens at a time, which bounds the logits in memory.
const TURN_TOKENS: usize = 64;

pub fn run(options: &PerplexityOptions) -> Result<()> {
    let len = options.chunk_tokens;
    ensure!(options.text.exists(), "{}: not found; give --text a file of text", options.text.display());
    let text = read_prose(&options.text)?;
    options.model.check()?;
    let scored = options.model.settings();
    let reference = options.reference(&scored);

    // All that can be refused is refused before any weights are read.
    let mut opened = Vec::new();
    let mut chunks = Vec::new();
    for settings in [&scored].into_iter().chain(&reference) {
        let name = &settings.model;
        let loader = choose_hardware(settings, None)?;
        let files = ModelFiles::read(settings)?;
        files.require_logits("`flowrig perplexity`")?;
        let limit = files.model.limits.max_model_len;
        ensure!(len <= limit, "--chunk-tokens is {len}, but {name} has a context of {limit}; use at most that");
        let own = cut(&text, &files.model.tokenizer, options)?;
        ensure!(
            opened.is_empty() || own == chunks,
            "the tokenizer of {name} gives other ids than that of {}; use a reference with the same tokenizer",
            scored.model
        );
        files.model.limits.check_tokens(&own.concat()).map_err(|error| anyhow!("{name}: {error}"))?;
        chunks = own;
        opened.push((loader, files));
    }
    let mut sequences = Vec::new();
    let mut names = Vec::new();
    for (loader, files) in opened {
        names.push(&loader.settings.model);
        sequences.push(loader.settle(&files)?.retrying(&files, |loader| loader.load_single_sequence(&files, len))?);
    }

    let isa = machine::isa()?;
    let mut scores = Scores::default();
    for (number, chunk) in (1..).zip(&chunks) {
        sequences.iter_mut().try_for_each(|sequence| sequence.start(&chunk[..len / 2]))?;
        for start in (len / 2..len - 1).step_by(TURN_TOKENS) {
            let tokens = &chunk[start..(len - 1).min(start + TURN_TOKENS)];
            let logits =
                sequences.iter_mut().map(|sequence| sequence.predict(tokens)).collect::<Result<Vec<_>, _>>()?;
            for row in 0..tokens.len() {
                let predictions = logits.iter().zip(&names).map(|(logits, name)| {
                    let vocab_size = logits.len() / tokens.len();
                    Prediction::new(isa, &logits[row * vocab_size..][..vocab_size])
                        .ok_or_else(|| anyhow!("{name}: its logits hold NaN or infinity in chunk {number}"))
                });
                let predictions = predictions.collect::<Result<Vec<_>>>()?;
                scores.add(chunk[start + row + 1], &predictions[0], predictions.get(1));
            }
        }
        info!("chunk {number} of {}: perplexity {:.4} so far", chunks.len(), scores.perplexity());
    }
    let report = if options.json { scores.to_json().to_string() } else { scores.to_string() };
    Ok(writeln!(std::io::stdout(), "{report}")?)
}

/// Cuts `text` into whole chunks. If the tokenizer adds a start token, it replaces the first token of each.
fn cut(text: &str, tokenizer: &Tokenizer, options: &PerplexityOptions) -> Result<Vec<Vec<u32>>> {
    let tokens = tokenizer.encode(text, true)?;
    let len = options.chunk_tokens;
    ensure!(
        tokens.len() >= len,
        "{}: it has {} tokens, but a chunk has {len}; give a longer text, or lower --chunk-tokens",
        options.text.display(),
        tokens.len()
    );
    let marked = tokenizer.encode("a", true)?;
    let plain = tokenizer.encode("a", false)?;
    let start = marked.first().filter(|&first| Some(first) != plain.first());
    let chunks = tokens.chunks_exact(len).take(options.chunks.unwrap_or(usize::MAX));
    Ok(chunks.map(|chunk| [&[*start.unwrap_or(&chunk[0])], &chunk[1..]].concat()).collect())
}
