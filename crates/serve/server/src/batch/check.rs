//! Checks a batch file and counts its tokens, without running it.

use rayon::prelude::*;

use super::{Error, Input, Line};
use crate::{ApiError, ServedModel};

const CHUNK_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Checked {
    pub requests: u64,
    pub bad: u64,
    pub prompt_tokens: u64,
    /// If every choice runs to its limit.
    pub max_output_tokens: u64,
}

/// Tells `report` of each bad line, by its number.
pub fn check(input: &Input, model: &ServedModel, mut report: impl FnMut(u64, &ApiError)) -> Result<Checked, Error> {
    let (mut lines, mut checked) = (input.lines()?.peekable(), Checked::default());
    while lines.peek().is_some() {
        let (mut chunk, mut bytes) = (Vec::new(), 0);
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
    let (route, body) = line.entry().request?;
    route.job(model, body.as_bytes())?.check(model)
}
