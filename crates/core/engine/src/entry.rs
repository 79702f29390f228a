//! What the engine keeps for each request: the channel to its reader (the caller that receives its events), and the
//! state of its [`Guide`], the grammar that constrains its output.

use std::sync::Arc;

use flowrig_scheduler::{Event, Mask, Pause, RequestId};
use flowrig_speculation::DraftsAllowed;

use crate::command::Outbox;
use crate::guides::{Guide, GuideHandle, MaskThreads};

pub(crate) enum Guidance {
    /// The request has no guide, or its guide has ended.
    Unguided,
    /// The request has not started. The tokens are output that it has already produced on another worker. A copy of a
    /// guide can be large, so the request gets its own only when it starts.
    NotStarted(Arc<dyn Guide>, Vec<u32>),
    /// The guide has not yet seen these output tokens. It is asked for masks once the next step's draft tokens are
    /// known.
    Behind(Box<dyn Guide>, Vec<u32>),
    /// A mask thread has the guide.
    Computing,
    Ready(Box<dyn Guide>, Vec<Mask>),
}

pub(crate) struct Entry {
    /// The request's index among those that were submitted together.
    pub index: usize,
    pub prompt_len: usize,
    pub outbox: Outbox,
    pub guidance: Guidance,
    pub is_reader_behind: bool,
    /// A request with slow masks joins a step only once its mask is there, so that others do not wait for it.
    pub has_slow_masks: bool,
    /// Whether the request waits for an earlier one to import the prompt that they share.
    pub is_follower: bool,
    /// The number of following requests that wait for this one's import.
    pub followers: u64,
}

impl Entry {
    pub fn awaits_masks(&self) -> bool {
        matches!(self.guidance, Guidance::Computing)
    }

    /// A request may have draft tokens if it needs no masks, or has not yet asked for them.
    pub fn drafts_allowed(&self) -> DraftsAllowed {
        match self.guidance {
            Guidance::Unguided => DraftsAllowed::Any,
            Guidance::Behind(..) => DraftsAllowed::Known,
            Guidance::NotStarted(..) | Guidance::Computing | Guidance::Ready(..) => DraftsAllowed::None,
        }
    }

    pub fn pause(&self) -> Option<Pause> {
        if self.is_reader_behind || self.is_follower {
            Some(Pause::Indefinite)
        } else {
            (self.has_slow_masks && self.awaits_masks()).then_some(Pause::Brief)
        }
    }

    /// Moves the guidance on after one of the request's events.
    pub fn observe(&mut self, id: RequestId, event: &Event, threads: &MaskThreads) {
        self.guidance = match (event, std::mem::replace(&mut self.guidance, Guidance::Computing)) {
            (Event::Started { .. }, Guidance::NotStarted(guide, tokens)) => {
                return threads.ask(id, self.generation(id), GuideHandle::Shared(guide), tokens, Vec::new());
            }
            (Event::Sampled(token, None), Guidance::Ready(guide, _)) => Guidance::Behind(guide, vec![token.id]),
            (Event::Sampled(token, None), Guidance::Behind(guide, mut tokens)) => {
                tokens.push(token.id);
                Guidance::Behind(guide, tokens)
            }
            (Event::Finished(_), Guidance::Computing) => return threads.cancel(id),
            (_, unchanged) => unchanged,
        };
    }

    /// Asks for the masks of the next token and of those after each draft token. Does nothing unless the guide is
    /// behind.
    pub fn ask_for_masks(&mut self, id: RequestId, drafts: &[u32], threads: &MaskThreads) {
        match std::mem::replace(&mut self.guidance, Guidance::Computing) {
            Guidance::Behind(guide, tokens) => {
                threads.ask(id, self.generation(id), GuideHandle::Own(guide), tokens, drafts.to_vec());
            }
            unchanged => self.guidance = unchanged,
        }
    }

    /// Returns the first id of the requests that were submitted together with this one.
    fn generation(&self, id: RequestId) -> u64 {
        id.0 - self.index as u64
    }
}
