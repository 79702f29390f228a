//! From logits to tokens. Plain draws happen on the GPU; for any other query, its row comes back to the host.

use std::io;

use flowrig_cpu::{HostMath, Isa};
use flowrig_model::sampling::{self, PlainDraw};
use flowrig_scheduler::{NotFinite, Query, Token};
use rayon::prelude::*;

use crate::shaders::Kernel;
use crate::{Gpu, Matrix};

impl Gpu {
    pub(crate) fn tokens(
        &mut self,
        logits: &Matrix,
        queries: &[&Query],
        drawable: usize,
    ) -> io::Result<Vec<Result<Token, NotFinite>>> {
        let tokens = &self.scratch.as_ref().expect("the cache comes before the first step").tokens;
        assert!(
            queries.len() <= logits.rows && 4 * queries.len() <= tokens.size() as usize && drawable <= logits.columns
        );
        let (mut draws, mut on_host) = (Vec::new(), Vec::new());
        for (row, query) in queries.iter().enumerate() {
            match PlainDraw::of(query) {
                Some(draw) => {
                    draws.push([row, draw.inverse_temperature.to_bits() as usize, draw.uniform.to_bits() as usize])
                }
                None => on_host.push(row),
            }
        }
        if !draws.is_empty() {
            let arguments = [self.stream.table(draws.concat()), logits.stride() / 4, drawable];
            self.stream.dispatch(
                Kernel::Draw,
                &[&self.stream.tables(), &logits.buffer, tokens],
                &arguments,
                [draws.len(), 1, 1],
            );
        }
        let parts: Vec<_> =
            [(tokens, 0..draws.len())].into_iter().chain(on_host.iter().map(|&row| logits.row(row))).collect();
        let mut words = self.stream.read(&parts)?;
        let (drawn, rows) = words.split_at_mut(draws.len());

        let mut answers = vec![Err(NotFinite); queries.len()];
        for ([row, ..], id) in draws.into_iter().zip(drawn.iter().map(|word| word.to_bits())) {
            answers[row] = if id == u32::MAX { Err(NotFinite) } else { Ok(Token { id, logprobs: None }) };
        }
        let math = HostMath(Isa::available()[0]);
        let answer =
            |(logits, &row): (&mut [f32], &usize)| (row, sampling::answer(&math, logits, queries[row], drawable));
        for (row, token) in rows.par_chunks_exact_mut(logits.columns).zip(&on_host).map(answer).collect::<Vec<_>>() {
            answers[row] = token;
        }
        Ok(answers)
    }
}
