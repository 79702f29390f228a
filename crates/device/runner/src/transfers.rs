//! Writes a step's imports into the caches, and reads its exports from them.
//!
//! With a learned drafter, a block's bytes are followed by the number of its rows that the drafter has filled.

use std::io;

use flowrig_step::{CacheEntry, Capacity, Export, Import, Outcome};

use crate::executor::StepExecutor;

const COUNT_BYTES: usize = size_of::<u32>();

impl StepExecutor {
    /// Returns the runner's capacity, with blocks of the size in which they travel.
    pub(crate) fn transfer_capacity(&self) -> Capacity {
        let own = self.runner.capacity.clone();
        Capacity { block_bytes: own.block_bytes + self.drafting.as_ref().map_or(0, |_| COUNT_BYTES), ..own }
    }

    pub(crate) fn import(&mut self, Import { entry, bytes }: &Import) -> io::Result<()> {
        let (CacheEntry::Block(block), Some(drafting)) = (*entry, &mut self.drafting) else {
            return self.runner.write_cache(*entry, bytes);
        };
        let (bytes, count) = bytes.split_last_chunk().expect("the scheduler imports whole blocks");
        *drafting.filled.of_block(block) = u32::from_le_bytes(*count);
        self.runner.write_cache(*entry, bytes)
    }

    pub(crate) fn export(&mut self, exports: &[Export], outcome: &mut Outcome) -> io::Result<()> {
        for Export { request, entries } in exports {
            let mut bytes = self.runner.read_cache(entries)?;
            if let Some(drafting) = &mut self.drafting {
                let Capacity { block_bytes, state_bytes, .. } = self.runner.capacity;
                let mut rest = &bytes[..];
                let mut counted = Vec::with_capacity(bytes.len() + COUNT_BYTES * entries.len());
                for &entry in entries {
                    let (len, count) = match entry {
                        CacheEntry::Block(block) => (block_bytes, Some(*drafting.filled.of_block(block))),
                        CacheEntry::State(_) => (state_bytes, None),
                    };
                    counted.extend(rest.split_off(..len).expect("each entry has its size"));
                    counted.extend(count.into_iter().flat_map(u32::to_le_bytes));
                }
                bytes = counted;
            }
            outcome.exports.push((*request, bytes.into()));
        }
        Ok(())
    }
}
