//! The texts that a model is calibrated on, which come from a file or from the model itself.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use flowrig_runtime::{ModelSettings, ModelToLoad, Progress, choose_hardware};
use flowrig_scheduler::{Event, Finish, Request, Sampling};
use flowrig_server::ServedModel;
use flowrig_text::Conversation;
use flowrig_weights::Weights;
use serde_json::json;
use tracing::warn;

use crate::commands::read_prose;

const TEXT_TOKENS: usize = 512;
/// Few tokens have more bytes than this, so a piece of a file with this many bytes for each token fills a text.
const BYTES_PER_TOKEN: usize = 8;
/// Of this many sampled texts, one is a conversation.
const CHAT_PERIOD: usize = 3;

fn text_len(model: &ServedModel, tokens: usize) -> usize {
    TEXT_TOKENS.min(model.limits.max_model_len).min(tokens)
}

/// Cuts texts that total `tokens` tokens out of a file. If it is longer than needed, they are spread evenly over it.
pub fn read(path: &Path, model: &ServedModel, tokens: usize) -> Result<Vec<Vec<u32>>> {
    let text = read_prose(path)?;
    let len = text_len(model, tokens);
    ensure!(!text.trim().is_empty(), "{path:?} has no text; give --calibration another file, or leave it out");
    let count = tokens.div_ceil(len);
    let texts: Vec<Vec<u32>> = if text.len() > tokens * BYTES_PER_TOKEN {
        let piece = |index: usize| {
            let rest = &text[text.floor_char_boundary(text.len() / count * index)..];
            let ids = model.tokenizer.encode(&rest[..rest.floor_char_boundary(len * BYTES_PER_TOKEN)], true)?;
            Ok(ids[..len.min(ids.len())].to_vec())
        };
        (0..count).map(piece).collect::<Result<_>>()?
    } else {
        let start = model.tokenizer.encode("", true)?;
        let ids = model.tokenizer.encode(&text, false)?;
        let pieces = Vec::from_iter(ids.chunks(len.saturating_sub(start.len()).max(1)));
        let taken = count.min(pieces.len());
        (0..taken).map(|index| [&start, pieces[index * pieces.len() / taken]].concat()).collect()
    };
    texts.iter().try_for_each(|text| model.limits.check_tokens(text))?;
    let found: usize = texts.iter().map(Vec::len).sum();
    ensure!(found > 0, "{path:?} gives no tokens; give --calibration another file, or leave it out");
    if 2 * found < tokens {
        warn!("{path:?} gives only {found} of {tokens} tokens, which makes the model less accurate");
    }
    Ok(texts.into_iter().filter(|text| !text.is_empty()).collect())
}

/// Has the model write texts that total `tokens` tokens. Each starts with a different word, by itself or as a user's
/// message. The same model gives the same texts.
pub fn sample(
    settings: &ModelSettings,
    weights: &Weights,
    model: &ServedModel,
    tokens: usize,
) -> Result<Vec<Vec<u32>>> {
    let tokenizer = &model.tokenizer;
    let len = text_len(model, tokens);
    let count = tokens.div_ceil(len);
    let ids = 0..tokenizer.id_count().min(model.limits.vocab_size) as u32;
    let is_word = |word: &String| word.starts_with(char::is_uppercase) && word.chars().all(char::is_alphabetic);
    // A vocabulary lists its common words first.
    let names = ids.filter(|&id| !tokenizer.is_special(id)).map(|id| tokenizer.decode(&[id]).trim().to_owned());
    let words = Vec::from_iter(names.filter(|word| word.len() > 2 && is_word(word)).take(8 * count));
    let prompt = |index: usize| {
        let word = words.get(index * words.len() / count).map_or("The", String::as_str);
        let asking = Conversation {
            messages: vec![json!({"role": "user", "content": word})],
            continues: true,
            ..Default::default()
        };
        let chat = model
            .dialect
            .as_ref()
            .ok()
            .filter(|_| index.is_multiple_of(CHAT_PERIOD))
            .and_then(|dialect| dialect.render(asking).ok());
        let mut ids = tokenizer.encode(chat.as_deref().unwrap_or(word), chat.is_none())?;
        ids.truncate(len);
        Ok(ids)
    };
    let mut texts = (0..count).map(prompt).collect::<Result<Vec<_>>>()?;
    let request = |(seed, prompt): (u64, &Vec<u32>)| Request {
        prompt: prompt.clone(),
        max_tokens: len - prompt.len(),
        sampling: Arc::new(Sampling { seed, ..Sampling::default() }),
        ..Request::default()
    };
    let requests = Vec::from_iter((0..).zip(&texts).map(request));
    let served = ModelToLoad { max_len: len, ..ModelToLoad::served(settings, weights, model) };
    let (engine, _) = choose_hardware(settings, None)?.start_engine(served, tokenizer)?;
    let mut progress = Progress::new("tokens sampled", requests.iter().map(|request| request.max_tokens).sum());
    let mut generation = engine.submit(requests, None)?;
    while let Some(report) = pollster::block_on(generation.next())? {
        match report.event {
            Event::Sampled(token, _) => {
                texts[report.index].push(token.id);
                progress.advance();
            }
            Event::Finished(Finish::NotFinite) => bail!("the model's output is not finite; check its files"),
            _ => {}
        }
    }
    Ok(texts)
}
