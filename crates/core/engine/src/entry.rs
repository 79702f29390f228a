//! What the engine keeps for each request: its reader, and where its guide stands.

use std::sync::Arc;

use flowrig_scheduler::{Event, Mask, Pause, RequestId};

use crate::Guide;
use crate::generation::Outbox;
use crate::guides::{Source, Workers};

pub(crate) enum Guidance {
    Free,
    /// With the output so far. A copy of a guide can be large, so a request gets its own only when it starts.
    Waiting(Arc<dyn Guide>, Vec<u32>),
    /// With the output that it has not seen. It is asked once the guesses for the next step are known.
    Behind(Box<dyn Guide>, Vec<u32>),
    Computing,
    Ready(Box<dyn Guide>, Vec<Mask>),
}

pub(crate) struct Entry {
    pub index: usize,
    pub outbox: Outbox,
    pub guidance: Guidance,
    pub is_reader_behind: bool,
    /// Such a request joins a step only once its mask is there, so that others do not wait for it.
    pub has_slow_masks: bool,
    /// It waits for an earlier request to import the prompt that they share.
    pub is_follower: bool,
    /// How many of the next requests wait for this one.
    pub followers: u64,
}

impl Entry {
    pub fn is_computing(&self) -> bool {
        matches!(self.guidance, Guidance::Computing)
    }

    /// Whether guesses would get their masks.
    pub fn may_guess(&self) -> bool {
        matches!(self.guidance, Guidance::Free | Guidance::Behind(..))
    }

    pub fn pause(&self) -> Option<Pause> {
        let awaits_mask = self.has_slow_masks && self.is_computing();
        (self.is_reader_behind || self.is_follower).then_some(Pause::Indefinite).or(awaits_mask.then_some(Pause::Brief))
    }

    pub fn note(&mut self, id: RequestId, event: &Event, workers: &Workers) {
        self.guidance = match (event, std::mem::replace(&mut self.guidance, Guidance::Computing)) {
            (Event::Started { .. }, Guidance::Waiting(guide, tokens)) => {
                return workers.ask(id, self.generation(id), Source::Shared(guide), tokens, Vec::new());
            }
            (Event::Sampled(token, None), Guidance::Ready(guide, _)) => Guidance::Behind(guide, vec![token.id]),
            (Event::Sampled(token, None), Guidance::Behind(guide, mut tokens)) => {
                tokens.push(token.id);
                Guidance::Behind(guide, tokens)
            }
            (Event::Finished(_), Guidance::Computing) => return workers.cancel(id),
            (_, unchanged) => unchanged,
        };
    }

    /// Does nothing unless the guide is behind.
    pub fn ask_for_masks(&mut self, id: RequestId, guesses: &[u32], workers: &Workers) {
        match std::mem::replace(&mut self.guidance, Guidance::Computing) {
            Guidance::Behind(guide, tokens) => {
                workers.ask(id, self.generation(id), Source::Own(guide), tokens, guesses.to_vec());
            }
            unchanged => self.guidance = unchanged,
        }
    }

    fn generation(&self, id: RequestId) -> u64 {
        id.0 - self.index as u64
    }
}
