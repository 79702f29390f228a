//! Where recent prefixes have gone, and how much traffic each has had. It is only a hint, and may be lost.

use std::collections::HashMap;

use crate::Prompt;

/// The table keeps two generations of this many blocks, which is about 25 MB.
const GENERATION_BLOCKS: usize = 400_000;

#[derive(Clone, Copy, Default)]
pub(crate) struct Prefix {
    /// The lives of the last two workers that got it.
    pub holders: [Option<u32>; 2],
    /// How many prompts had just this much in common with earlier ones. Each turn of a conversation goes beyond the
    /// last, so only a prefix that is truly shared has several.
    pub branches: u8,
    passes: f32,
    last_request: u32,
}

impl Prefix {
    /// How many of about the last `window` requests began with it.
    pub fn passes(&self, request: u32, window: f64) -> f64 {
        f64::from(self.passes) * (-f64::from(request.wrapping_sub(self.last_request)) / window).exp()
    }
}

#[derive(Default)]
pub(crate) struct Prefixes {
    young: HashMap<u64, Prefix>,
    old: HashMap<u64, Prefix>,
}

impl Prefixes {
    /// One for each of the prompt's first blocks, as far as they are known.
    pub fn find(&self, prompt: &Prompt) -> Vec<Prefix> {
        prompt
            .blocks
            .iter()
            .map_while(|block| self.young.get(&block.hash).or(self.old.get(&block.hash)))
            .copied()
            .collect()
    }

    /// `known` is what `find` has given.
    pub fn record(&mut self, prompt: &Prompt, known: &[Prefix], holder: u32, request: u32, window: f64) {
        if self.young.len() >= GENERATION_BLOCKS {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        for (index, block) in prompt.blocks.iter().enumerate() {
            let prefix = known.get(index).copied().unwrap_or_default();
            let other = prefix.holders.into_iter().flatten().find(|&other| other != holder);
            let prefix = Prefix {
                holders: [Some(holder), other],
                branches: prefix.branches.saturating_add(u8::from(index + 1 == known.len())),
                passes: prefix.passes(request, window) as f32 + 1.0,
                last_request: request,
            };
            self.young.insert(block.hash, prefix);
        }
    }
}
