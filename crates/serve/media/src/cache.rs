//! The crops of the pictures seen last, so that each turn of a conversation does not decode and resize them again.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use flowrig_step::Crop;

use crate::Result;

const MAX_BYTES: usize = 256 << 20;
/// This keeps the search for a key short.
const MAX_PICTURES: usize = 1024;
/// At most this many pictures are decoded at once, which bounds the memory that they take.
const TURNS: usize = 8;

type Key = [u8; 32];
type Crops = Vec<Arc<Crop>>;

#[derive(Default)]
pub(crate) struct CropCache {
    /// The one that was used last is at the front.
    entries: Mutex<VecDeque<(Key, Crops)>>,
    /// A key always waits for the same turn, so requests that bring one picture at the same time decode it once.
    turns: [Mutex<()>; TURNS],
}

impl CropCache {
    pub fn get_or_make(&self, key: Key, make: impl FnOnce() -> Result<Crops>) -> Result<Crops> {
        if let Some(crops) = self.get(key) {
            return Ok(crops);
        }
        let _turn = self.turns[usize::from(key[0]) % TURNS].lock().unwrap_or_else(PoisonError::into_inner);
        self.get(key).map_or_else(|| make().inspect(|crops| self.insert(key, crops.clone())), Ok)
    }

    fn get(&self, key: Key) -> Option<Crops> {
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let index = entries.iter().position(|entry| entry.0 == key)?;
        let (_, crops) = entries.remove(index)?;
        entries.push_front((key, crops.clone()));
        Some(crops)
    }

    fn insert(&self, key: Key, crops: Crops) {
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        entries.push_front((key, crops));
        entries.truncate(MAX_PICTURES);
        let mut bytes = 0;
        entries.retain(|(_, crops)| {
            bytes += crops.iter().map(|crop| crop.pixels.len()).sum::<usize>();
            bytes <= MAX_BYTES
        });
    }
}
