//! A table of the workers that recent prompt prefixes were sent to, and of how much traffic each prefix has had. It is
//! only a hint, and may be lost. A *block* here is a hashed run of a [`Prompt`], not a block of the KV cache.

use std::collections::HashMap;

use super::Prompt;

/// The table keeps two generations of this many blocks, about 25 MB in all, and forgets the older when the younger is
/// full.
const GENERATION_BLOCKS: usize = 400_000;

#[derive(Clone, Copy, Default)]
pub(crate) struct Prefix {
    /// These are the last two workers that got the prefix, each by its *incarnation*: a number that changes whenever
    /// the worker loses its cache.
    pub holders: [Option<u32>; 2],
    /// This counts the prompts that diverged from earlier ones right after this prefix. The turns of one conversation
    /// only extend each other, so they do not count.
    pub branches: u8,
    /// This is set once a prompt has gone on beyond the prefix.
    has_continuation: bool,
    recent_uses: f32,
    last_request: u32,
}

impl Prefix {
    /// Returns how many of about the last `window` requests began with the prefix. `request` is the present one's
    /// number.
    pub fn recent_uses(&self, request: u32, window: f64) -> f64 {
        f64::from(self.recent_uses) * (-f64::from(request.wrapping_sub(self.last_request)) / window).exp()
    }
}

#[derive(Default)]
pub(crate) struct Prefixes {
    young: HashMap<u64, Prefix>,
    old: HashMap<u64, Prefix>,
}

impl Prefixes {
    /// Returns a record for each of the prompt's first blocks, as far as they are known.
    pub fn find(&self, prompt: &Prompt) -> Vec<Prefix> {
        let record = |hash| self.young.get(hash).or_else(|| self.old.get(hash)).copied();
        prompt.blocks.iter().map_while(|block| record(&block.hash)).collect()
    }

    /// Records that the prompt was sent to the worker `holder`. `known` is what `find` has returned for it. A prompt
    /// with no new block may be a short turn of one conversation, so it counts as a branch only if `is_in_crowd` says
    /// that its worker has other requests.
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
            let branches = index + 1 == known.len() && if goes_on { prefix.has_continuation } else { is_in_crowd };
            let prefix = Prefix {
                has_continuation: prefix.has_continuation || goes_on,
                holders: [Some(holder), other],
                branches: prefix.branches.saturating_add(u8::from(branches)),
                recent_uses: prefix.recent_uses(request, window) as f32 + 1.0,
                last_request: request,
            };
            self.young.insert(block.hash, prefix);
        }
    }
}
