//! The pool of KV blocks. Each is empty, cached or held.

use std::collections::{BTreeMap, HashMap};

use crate::BlockId;

/// Names a full block by its tokens, all tokens before them, and the request's salt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlockHash([u8; 32]);

impl BlockHash {
    /// The parent of a sequence's first block.
    pub fn root(salt: &str) -> Self {
        Self(blake3::derive_key("flowrig prefix cache salt", salt.as_bytes()))
    }

    pub fn child(self, tokens: &[u32]) -> Self {
        // Blocks are of one size, so zeros at the end tell nothing. A simulator's prompts have little else.
        let tokens = &tokens[..tokens.iter().rposition(|&token| token != 0).map_or(0, |last| last + 1)];
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        hasher.update(Vec::from_iter(tokens.iter().map(|token| token.to_le_bytes())).as_flattened());
        Self(hasher.finalize().into())
    }
}

/// A block's contents, and the index of the table whose layers it is for.
pub(crate) type Name = (BlockHash, usize);

/// Why a sequence lets go of a block. Each reason has its own queue for eviction.
#[derive(Clone, Copy, Default)]
pub(crate) enum Release {
    #[default]
    Ended,
    /// A window has moved past it. It serves only a prompt that parts from its sequence just there, and most never do.
    Passed,
}

/// When the pool is full, passed blocks get one part of the cached ones, and the others this many.
const ENDED_PER_PASSED: usize = 3;

#[derive(Clone, Default)]
struct Block {
    holders: usize,
    name: Option<Name>,
    /// Its queue and key in `BlockPool::cached`, while it is there.
    release: Release,
    released_at: u64,
}

pub(crate) struct BlockPool {
    capacity: usize,
    /// The blocks that have ever been used. The rest are empty, and their memory is untouched.
    blocks: Vec<Block>,
    empty: Vec<BlockId>,
    /// Named blocks that nobody holds, in the order of eviction.
    cached: [BTreeMap<u64, BlockId>; 2],
    by_name: HashMap<Name, BlockId>,
    releases: u64,
}

impl BlockPool {
    pub fn new(capacity: usize) -> Self {
        assert!(BlockId::try_from(capacity).is_ok());
        let (cached, by_name) = Default::default();
        Self { capacity, blocks: Vec::new(), empty: Vec::new(), cached, by_name, releases: 0 }
    }

    pub fn held(&self) -> usize {
        self.blocks.len() - self.empty.len() - self.cached.iter().map(BTreeMap::len).sum::<usize>()
    }

    /// How many blocks could be taken, by evicting if need be.
    pub fn available(&self) -> usize {
        self.capacity - self.held()
    }

    pub fn find(&self, name: Name) -> Option<BlockId> {
        self.by_name.get(&name).copied()
    }

    pub fn is_held(&self, id: BlockId) -> bool {
        self.blocks[id as usize].holders > 0
    }

    /// Holds a block that `find` returned.
    pub fn share(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if block.holders == 0 {
            self.cached[block.release as usize].remove(&block.released_at);
        }
        block.holders += 1;
    }

    /// Holds a block for writing. One must be available.
    pub fn take(&mut self) -> BlockId {
        if self.empty.is_empty() && self.blocks.len() < self.capacity {
            self.empty.push(self.blocks.len() as BlockId);
            self.blocks.push(Block::default());
        }
        let [ended, passed] = &mut self.cached;
        let queue = if passed.len() * ENDED_PER_PASSED > ended.len() { passed } else { ended };
        let id = self.empty.pop().or_else(|| Some(queue.pop_first()?.1)).expect("a block is available");
        let block = &mut self.blocks[id as usize];
        if let Some(name) = block.name.take() {
            self.by_name.remove(&name);
        }
        block.holders = 1;
        id
    }

    /// Offers a full block for sharing, unless another already has these contents.
    pub fn name(&mut self, id: BlockId, name: Name) {
        if *self.by_name.entry(name).or_insert(id) == id {
            self.blocks[id as usize].name = Some(name);
        }
    }

    /// The blocks of each queue are evicted in the order of their release.
    pub fn release(&mut self, id: BlockId, release: Release) {
        let block = &mut self.blocks[id as usize];
        block.holders -= 1;
        match (block.holders, block.name) {
            (0, None) => self.empty.push(id),
            (0, Some(_)) => {
                self.releases += 1;
                (block.release, block.released_at) = (release, self.releases);
                self.cached[release as usize].insert(self.releases, id);
            }
            _ => {}
        }
    }

    /// Checks the pool against every entry of every block table.
    pub fn audit(&self, references: impl Iterator<Item = BlockId>) -> Result<(), String> {
        let (mut holders, mut listings) = (vec![0; self.blocks.len()], vec![0; self.blocks.len()]);
        references.for_each(|id| holders[id as usize] += 1);
        self.empty
            .iter()
            .chain(self.cached.iter().flat_map(BTreeMap::values))
            .for_each(|&id| listings[id as usize] += 1);
        for (id, block) in (0..).zip(&self.blocks) {
            let (holders, listings) = (holders[id as usize], listings[id as usize]);
            let is_cached = self.cached[block.release as usize].get(&block.released_at) == Some(&id);
            if holders != block.holders {
                return Err(format!("block {id} counts {} holders, and the tables {holders}", block.holders));
            }
            if listings != usize::from(holders == 0) || is_cached != (holders == 0 && block.name.is_some()) {
                return Err(format!("block {id} is not exactly one of empty, cached and held"));
            }
            if block.name.is_some_and(|name| self.find(name) != Some(id)) {
                return Err(format!("block {id} cannot be found by its name"));
            }
        }
        if self.by_name.len() != self.blocks.iter().filter(|block| block.name.is_some()).count() {
            return Err("a name has outlived its block".into());
        }
        Ok(())
    }
}
