//! Where recent prefixes have gone, and how much traffic each has had. It is only a hint, and may be lost.

use std::collections::HashMap;

use super::Prompt;

/// The table keeps two generations of this many blocks, which is about 25 MB.
const GENERATION_BLOCKS: usize = 400_000;

#[derive(Clone, Copy, Default)]
pub(crate) struct Prefix {
    /// The lives of the last two workers that got it.
    pub holders: [Option<u32>; 2],
    /// How many prompts have parted from the others here. The turns of one conversation never do.
    pub branches: u8,
    has_sequel: bool,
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

    /// `known` is what `find` has given. A prompt with no new block may be a short turn, or one of a crowd of like ones.
    pub fn record(
        &mut self,
        prompt: &Prompt,
        known: &[Prefix],
        is_in_crowd: bool,
        holder: u32,
        request: u32,
        window: f64,
    ) {
        if self.young.len() >= GENERATION_BLOCKS {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        for (index, block) in prompt.blocks.iter().enumerate() {
            let prefix = known.get(index).copied().unwrap_or_default();
            let other = prefix.holders.into_iter().flatten().find(|&other| other != holder);
            let goes_on = index + 1 < prompt.blocks.len();
            let branches = index + 1 == known.len() && if goes_on { prefix.has_sequel } else { is_in_crowd };
            let prefix = Prefix {
                has_sequel: prefix.has_sequel || goes_on,
                holders: [Some(holder), other],
                branches: prefix.branches.saturating_add(u8::from(branches)),
                passes: prefix.passes(request, window) as f32 + 1.0,
                last_request: request,
            };
            self.young.insert(block.hash, prefix);
        }
    }
}
