//! `flowrig perplexity`, which cuts and scores a text as llama.cpp's tool of that name does.

mod scores;

use std::io::Write;

use anyhow::{Error, Result, anyhow, ensure};
use flowrig_cpu::machine;
use flowrig_text::Tokenizer;
use scores::{Prediction, Scores};
use tracing::info;

use super::read_prose;
use crate::cli::PerplexityOptions;
use crate::load::{SmallFiles, choose_hardware};

/// The models take turns after this many tokens, which bounds the logits in memory.
const TURN_TOKENS: usize = 64;

pub fn run(options: &PerplexityOptions) -> Result<()> {
    let (path, len) = (options.text.display(), options.chunk_tokens);
    ensure!(options.text.exists(), "{path}: not found; give --text a file of text");
    let (text, reference) = (read_prose(&options.text)?, options.reference().map_err(Error::msg)?);

    // All that can be refused is refused before any weights are read.
    let (mut sources, mut devices, mut chunks) = (Vec::new(), Vec::new(), Vec::new());
    for model in [&options.model].into_iter().chain(&reference) {
        let (name, hardware, files) = (model.name(), choose_hardware(model, None)?, SmallFiles::read(model)?);
        let limit = files.model.limits.max_model_len;
        ensure!(len <= limit, "--chunk-tokens is {len}, but {name} has a context of {limit}; use at most that");
        let own = cut(&text, &files.model.tokenizer, options)?;
        ensure!(
            sources.is_empty() || own == chunks,
            "the tokenizer of {name} gives other ids than that of {}; use a reference with the same tokenizer",
            options.model.name()
        );
        files.model.limits.check_tokens(&own.concat()).map_err(|error| anyhow!("{name}: {error}"))?;
        chunks = own;
        sources.push((model, files));
        devices.push(hardware);
    }
    let loaded = sources
        .iter()
        .zip(devices)
        .map(|((model, files), hardware)| files.load_alone(&files.settle(hardware, model)?, model, len));
    let mut models = loaded.collect::<Result<Vec<_>>>()?;

    let (isa, mut scores) = (machine::isa()?, Scores::default());
    for (number, chunk) in (1..).zip(&chunks) {
        models.iter_mut().try_for_each(|model| model.extend(0, &chunk[..len / 2]))?;
        for start in (len / 2..len - 1).step_by(TURN_TOKENS) {
            let tokens = &chunk[start..(len - 1).min(start + TURN_TOKENS)];
            let logits = models.iter_mut().map(|model| model.predict(start, tokens)).collect::<Result<Vec<_>, _>>()?;
            for row in 0..tokens.len() {
                let predictions = logits.iter().zip(&sources).map(|(logits, (model, files))| {
                    let (name, width) = (model.name(), files.model.limits.vocab_size);
                    Prediction::new(isa, &logits[row * width..][..width])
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

/// The whole chunks of `text`. If the tokenizer adds a start token, it replaces the first token of each.
fn cut(text: &str, tokenizer: &Tokenizer, options: &PerplexityOptions) -> Result<Vec<Vec<u32>>> {
    let (tokens, len) = (tokenizer.encode(text, true)?, options.chunk_tokens);
    ensure!(
        tokens.len() >= len,
        "{}: it has {} tokens, but a chunk has {len}; give a longer text, or lower --chunk-tokens",
        options.text.display(),
        tokens.len()
    );
    let (marked, plain) = (tokenizer.encode("a", true)?, tokenizer.encode("a", false)?);
    let start = marked.first().filter(|&first| Some(first) != plain.first());
    let chunks = tokens.chunks_exact(len).take(options.chunks.unwrap_or(usize::MAX));
    Ok(chunks.map(|chunk| [&[*start.unwrap_or(&chunk[0])], &chunk[1..]].concat()).collect())
}
