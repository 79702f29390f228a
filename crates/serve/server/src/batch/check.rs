//! Checks a batch file and counts its tokens, without running it.

use flowrig_protocol::ApiError;
use rayon::prelude::*;

use super::{Endpoint, Error, Input, Line};
use crate::{ServedModel, read_job, read_pooling_job};

const CHUNK_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Checked {
    pub requests: u64,
    pub bad: u64,
    pub prompt_tokens: u64,
    /// The output has this many tokens if every choice runs to its limit.
    pub max_output_tokens: u64,
}

/// Checks every line on all cores, and calls `report` with the number and the error of each bad one.
pub fn check(input: &Input, model: &ServedModel, mut report: impl FnMut(u64, &ApiError)) -> Result<Checked, Error> {
    let mut lines = input.lines()?.peekable();
    let mut checked = Checked::default();
    while lines.peek().is_some() {
        let mut chunk = Vec::new();
        let mut bytes = 0;
        while bytes < CHUNK_BYTES
            && let Some(line) = lines.next().transpose()?
        {
            bytes += line.bytes.len() + size_of::<Line>();
            chunk.push(line);
        }
        for (line, counts) in chunk.iter().zip(chunk.par_iter().map(|line| count(line, model)).collect::<Vec<_>>()) {
            checked.requests += 1;
            match counts {
                Ok((prompt, output)) => {
                    checked.prompt_tokens += prompt as u64;
                    checked.max_output_tokens += output as u64;
                }
                Err(error) => {
                    checked.bad += 1;
                    report(line.number, &error);
                }
            }
        }
    }
    Ok(checked)
}

fn count(line: &Line, model: &ServedModel) -> Result<(usize, usize), ApiError> {
    match line.entry().request? {
        (Endpoint::Generating(route), body) => read_job(route, model, body.as_bytes())?.check(model),
        (Endpoint::Pooling(route), body) => Ok((read_pooling_job(route, model, body.as_bytes())?.check(model)?, 0)),
    }
}
