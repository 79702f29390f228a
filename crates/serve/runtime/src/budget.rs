//! Divides one device's memory between the KV caches of the models that share it. This is arithmetic on sizes, so it
//! needs neither weights nor an open device.

use anyhow::{Result, bail};
use flowrig_device::backend::{Memory, show_bytes};

/// The size of a draft model's cache on an accelerator with its own memory, unless the settings give a size. It is
/// fixed because such a device reveals its free memory only by refusing an allocation. The draft model is loaded first,
/// and the served model takes all that is left.
pub(crate) const DRAFT_CACHE_BYTES: usize = 2 << 30;

pub(crate) struct Budget {
    pub memory: Memory,
    /// This much of the host's memory is available to the process.
    pub host_bytes: usize,
    /// The weights of all the models take this much.
    pub weight_bytes: usize,
    /// This is the size of all caches together, if the settings give one.
    pub cache_bytes: Option<usize>,
}

impl Budget {
    /// Returns the most memory for each model's cache, given how many values each caches for a token. The served model
    /// comes last. If the weights do not fit, the error advises `smaller_weights`.
    pub fn divide(&self, values_per_token: &[usize], smaller_weights: &str) -> Result<Vec<usize>> {
        let total = match (self.memory, self.cache_bytes) {
            (Memory::Host, _) => self.in_host_memory(usize::MAX, smaller_weights)?,
            (Memory::Shared { default_cache_limit }, _) => self.in_host_memory(default_cache_limit, smaller_weights)?,
            (Memory::Own, Some(bytes)) => bytes,
            (Memory::Own, None) => {
                let drafts = values_per_token.iter().skip(1).map(|_| DRAFT_CACHE_BYTES);
                return Ok(drafts.chain([usize::MAX]).collect());
            }
        };
        // Shares in this proportion give all caches about the same number of tokens. A pipeline's stage without
        // attention still needs room for states.
        let shares = values_per_token.iter().map(|&values| values.max(1) as u128);
        let sum: u128 = shares.clone().sum();
        Ok(shares.map(|share| (total as u128 * share / sum) as usize).collect())
    }

    /// Returns the size of all caches in host memory, and refuses one that does not fit beside the weights. A cache
    /// takes its pages only as it fills, so one that is too large would get the process killed hours later.
    fn in_host_memory(&self, default_limit: usize, smaller_weights: &str) -> Result<usize> {
        let Some(left) = self.host_bytes.checked_sub(self.weight_bytes) else {
            bail!(
                "the weights need {}, but only {} of memory is available; use {smaller_weights}",
                show_bytes(self.weight_bytes),
                show_bytes(self.host_bytes)
            );
        };
        match self.cache_bytes {
            Some(bytes) if bytes > left => bail!(
                "--kv-cache-memory-bytes (or VLLM_CPU_KVCACHE_SPACE) is {}, but the weights leave only {}; lower it",
                show_bytes(bytes),
                show_bytes(left)
            ),
            bytes => Ok(bytes.unwrap_or(default_limit.min(left / 2))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draft_and_a_served_model_share_what_the_weights_leave() {
        let divide = |memory, cache_bytes| {
            Budget { memory, host_bytes: 1000, weight_bytes: 200, cache_bytes }.divide(&[1, 3], "less").ok()
        };
        let shared = Memory::Shared { default_cache_limit: 40 };
        assert_eq!(divide(Memory::Host, None), Some(vec![100, 300]));
        assert_eq!(divide(shared, None), Some(vec![10, 30]));
        assert_eq!(divide(shared, Some(800)), Some(vec![200, 600]));
        assert_eq!(divide(shared, Some(801)), None);
        assert_eq!(divide(Memory::Own, Some(4000)), Some(vec![1000, 3000]));
        assert_eq!(divide(Memory::Own, None), Some(vec![DRAFT_CACHE_BYTES, usize::MAX]));
    }
}
