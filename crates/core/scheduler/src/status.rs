//! The life of a sequence, as one state machine.
//!
//! ```text
//!               Defer                Start                PlanSample             RunAhead
//!   Deferred <--------> Queued ------------> Computing <------------> Sampling <----------> Ahead
//!               Recall    ^                    ^   |    Sample, Retract           Sample, FallBack
//!                SetPause |          EndImport |   | BeginImport
//!                         v                    |   v
//!                       Paused               Importing
//!
//!   [--------- waiting ---------]   [------------------------- running -------------------------]
//! ```
//!
//! A sequence starts out queued. `Evict` leads from any running status back to waiting, and a sequence may end in any
//! status. Only a running sequence holds blocks and states. Preemption does not touch the steps in flight, so a sample
//! may still arrive for a sequence that is no longer `Sampling`. A sequence that pools goes from `Computing` to
//! `Pooling`, one more way to wait, as soon as its last span is planned.

use crate::AWAITED;
use crate::transfer::Inbox;

/// How a request is left out of steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// The request keeps its place and its cache entries.
    Brief,
    /// The request keeps them only until another needs them.
    Indefinite,
}

#[derive(Debug)]
pub(crate) enum Status {
    Waiting(Wait),
    /// A pause keeps the sequence out of new steps, while those in flight still move its activity on.
    Running(Activity, Option<Pause>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// The sequence starts when its turn comes and it fits.
    Queued,
    /// The sequence would import its prompt, and waits outside the queue until fewer others do. The same goes
    /// for one that would only wait behind others for the image encoder.
    Deferred,
    /// The sequence waits outside the queue until it is resumed.
    Paused,
    /// A step in flight gives the sequence's vector, so it needs neither a place nor cache entries any more.
    Pooling,
}

#[derive(Debug)]
pub(crate) enum Activity {
    /// Steps compute the sequence's known tokens, and export them if the request asks for that.
    Computing,
    /// Steps write what another worker has computed, as it arrives in the inbox.
    Importing(Box<Inbox>),
    /// All known tokens are computed, and a step in flight samples the next and verifies these draft tokens.
    Sampling { drafts: Vec<u32> },
    /// The next token is still being sampled, but counts as known, so that the following step can have its row.
    Ahead,
}

#[derive(Debug)]
pub(crate) enum Transition {
    Defer,
    Recall,
    SetPause(Option<Pause>),
    Start,
    /// The sequence gives up its cache entries and its place.
    Evict,
    BeginImport(Box<Inbox>),
    EndImport,
    PlanSample,
    PlanPooling,
    AddDraft(u32),
    /// The values of awaited draft tokens have arrived.
    RevealDrafts(Vec<u32>),
    /// A sampled token has arrived that equals the first draft token, so the sample after that one counts too.
    AcceptDraft,
    /// Any other sampled token has arrived.
    Sample,
    /// The sample in flight is thrown away, and a later step repeats it.
    Retract,
    RunAhead,
    /// The step that runs ahead had no room for this sequence.
    FallBack,
}

impl Status {
    /// Makes a transition. This is the only place where a status changes.
    #[inline(always)]
    pub fn change(&mut self, transition: Transition) {
        use Activity::*;
        use Status::*;
        use Transition::*;
        use Wait::*;
        match (&mut *self, transition) {
            (Waiting(Pooling), SetPause(_)) => {}
            (Waiting(Queued), Defer) => *self = Waiting(Deferred),
            (Waiting(Deferred), Recall) | (Waiting(Paused), SetPause(None)) => *self = Waiting(Queued),
            (Waiting(_), SetPause(Some(_))) => *self = Waiting(Paused),
            (Waiting(Queued), Start) => *self = Running(Computing, None),
            (Waiting(_), SetPause(None) | Sample | Retract) => {}

            (Running(_, pause), SetPause(new)) => *pause = new,
            (Running(_, None), Evict) => *self = Waiting(Queued),
            (Running(_, Some(_)), Evict) => *self = Waiting(Paused),

            (Running(Computing, _), PlanPooling) => *self = Waiting(Pooling),

            (Running(activity @ Computing, _), BeginImport(inbox)) => *activity = Importing(inbox),
            (Running(activity @ Importing(_), _), EndImport) => *activity = Computing,

            (Running(activity @ Computing, _), PlanSample) => *activity = Sampling { drafts: Vec::new() },
            (Running(Sampling { drafts }, _), AddDraft(token)) => drafts.push(token),
            (Running(Sampling { drafts }, _), RevealDrafts(values)) => *drafts = values,
            (Running(Sampling { drafts }, _), AcceptDraft) => _ = drafts.remove(0),
            (Running(activity @ (Computing | Sampling { .. }), _), Sample | Retract) => *activity = Computing,

            (Running(activity @ Sampling { .. }, None), RunAhead) => *activity = Ahead,
            (Running(Ahead, _), PlanSample) => {}
            (Running(activity @ Ahead, _), Sample | FallBack) => *activity = Sampling { drafts: Vec::new() },

            (status, transition) => unreachable!("there is no transition {transition:?} from {status:?}"),
        }
    }

    /// Returns why the sequence waits, or `None` if it is running.
    pub fn wait(&self) -> Option<Wait> {
        if let Self::Waiting(wait) = self { Some(*wait) } else { None }
    }

    pub fn pause(&self) -> Option<Pause> {
        match self {
            Self::Waiting(wait) => (*wait == Wait::Paused).then_some(Pause::Indefinite),
            Self::Running(_, pause) => *pause,
        }
    }

    pub fn is_sampling(&self) -> bool {
        matches!(self, Self::Running(Activity::Sampling { .. }, _))
    }

    pub fn is_ahead(&self) -> bool {
        matches!(self, Self::Running(Activity::Ahead, _))
    }

    pub fn inbox(&self) -> Option<&Inbox> {
        if let Self::Running(Activity::Importing(inbox), _) = self { Some(inbox) } else { None }
    }

    pub fn inbox_mut(&mut self) -> Option<&mut Inbox> {
        if let Self::Running(Activity::Importing(inbox), _) = self { Some(inbox) } else { None }
    }

    /// Returns the tokens that follow the known ones in a span, but have not been confirmed by a sample.
    pub fn unconfirmed(&self) -> &[u32] {
        match self {
            Self::Running(Activity::Sampling { drafts }, _) => drafts,
            Self::Running(Activity::Ahead, _) => &[AWAITED],
            _ => &[],
        }
    }
}
