//! Checks a batch file and counts its tokens, without running it.

use std::collections::HashMap;

use flowrig_protocol::ApiError;
use rayon::prelude::*;
use serde_json::Value;

use super::line::Entry;
use super::{Endpoint, Error, Input, Line};
use crate::{ServedModel, read_job, read_pooling_job};

const CHUNK_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Checked {
    pub requests: u64,
    pub bad: u64,
    /// So many lines have the `custom_id` of an earlier one. They would run, but their results would be mistaken.
    pub repeated: u64,
    pub prompt_tokens: u64,
    /// The output has this many tokens if every choice runs to its limit.
    pub max_output_tokens: u64,
}

/// Checks every line on all cores, and calls `report` with the number and the problem of each that has one.
pub fn check(input: &Input, model: &ServedModel, mut report: impl FnMut(u64, &str)) -> Result<Checked, Error> {
    let mut lines = input.lines()?.peekable();
    let mut checked = Checked::default();
    let mut first_lines = HashMap::new();
    while lines.peek().is_some() {
        let mut chunk = Vec::new();
        let mut bytes = 0;
        while bytes < CHUNK_BYTES
            && let Some(line) = lines.next().transpose()?
        {
            bytes += line.bytes.len() + size_of::<Line>();
            chunk.push(line);
        }
        let entries = chunk.par_iter().map(Line::entry);
        let outcomes: Vec<_> = entries.map(|entry| (id_hash(&entry), count(entry, model))).collect();
        for (line, (id, counts)) in chunk.iter().zip(outcomes) {
            checked.requests += 1;
            let first = id.map_or(line.number, |id| *first_lines.entry(id).or_insert(line.number));
            if first != line.number {
                checked.repeated += 1;
                report(line.number, &format!("Its `custom_id` is that of line {first}."));
            }
            match counts {
                Ok((prompt, output)) => {
                    checked.prompt_tokens += prompt as u64;
                    checked.max_output_tokens += output as u64;
                }
                Err(error) => {
                    checked.bad += 1;
                    report(line.number, &error.to_string());
                }
            }
        }
    }
    Ok(checked)
}

/// Hashes a line's `custom_id`, however it is escaped, so that long ids take no more memory than short ones.
fn id_hash(entry: &Entry) -> Option<[u8; 16]> {
    let id = entry.custom_id.get().parse().ok().filter(|id: &Value| !id.is_null())?;
    blake3::hash(id.to_string().as_bytes()).as_bytes().first_chunk().copied()
}

fn count(entry: Entry, model: &ServedModel) -> Result<(usize, usize), ApiError> {
    match entry.request? {
        (Endpoint::Generating(route), body) => read_job(route, model, body.as_bytes())?.check(model),
        (Endpoint::Pooling(route), body) => Ok((read_pooling_job(route, model, body.as_bytes())?.check(model)?, 0)),
    }
}
