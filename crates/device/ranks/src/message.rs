//! What ranks tell each other, apart from activations.

use std::io;
use std::sync::Arc;

use flowrig_scheduler::{BlockTable, RequestId, Span};
use flowrig_spec::ExpertCounts;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::World;
use crate::mpi::{Tag, Transfer};

/// Its number changes with any message, and with the order or the contents of transfers.
pub(crate) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 1)");

/// From rank 0.
#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    Load(Load),
    Forward(Vec<Rows>),
    Logits(Vec<usize>),
    Stop,
}

/// What a rank needs beyond its own flags.
#[derive(Clone, Serialize, Deserialize)]
pub struct Load {
    /// Of the model's files.
    pub fingerprint: String,
    pub max_len: usize,
    /// What experts are placed by.
    pub counts: Option<ExpertCounts>,
    pub wants_counts: bool,
}

/// A span without its queries, which only rank 0 answers.
#[derive(Serialize, Deserialize)]
pub(crate) struct Rows {
    start: usize,
    tokens: Vec<u32>,
    tables: Vec<(usize, Vec<u32>)>,
}

impl From<&Span> for Rows {
    fn from(Span { start, tokens, tables, .. }: &Span) -> Self {
        let tables = tables.iter().map(|table| (table.first, table.blocks.clone())).collect();
        Self { start: *start, tokens: tokens.clone(), tables }
    }
}

impl From<Rows> for Span {
    fn from(Rows { start, tokens, tables }: Rows) -> Self {
        let tables = tables.into_iter().map(|(first, blocks)| BlockTable { first, blocks }).collect();
        Self { request: RequestId(0), start, tokens, tables, queries: Vec::new() }
    }
}

/// The rows that have gone to one expert.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Count {
    pub layer: usize,
    pub expert: usize,
    pub rows: u64,
}

/// Sends without waiting for those who are busy.
pub(crate) struct Outbox {
    world: Arc<World>,
    tag: Tag,
    open: Vec<Transfer<Vec<u8>>>,
}

impl Outbox {
    pub fn new(world: &Arc<World>, tag: Tag) -> Self {
        Self { world: Arc::clone(world), tag, open: Vec::new() }
    }

    pub fn send(&mut self, ranks: impl IntoIterator<Item = usize>, message: &impl Serialize) -> io::Result<()> {
        // An error has failed the world, and so comes back.
        self.open.retain_mut(|transfer| !transfer.is_done().unwrap_or(false));
        let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let (len, mut transfer) = (bytes.len(), Transfer::new(&self.world, self.tag, bytes));
        ranks.into_iter().try_for_each(|rank| transfer.send(rank, Some(0..len)))?;
        self.open.push(transfer);
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.open.drain(..).try_for_each(|transfer| transfer.finish().map(drop))
    }
}

/// With its sender.
pub(crate) fn try_receive<T: DeserializeOwned>(
    world: &Arc<World>,
    from: Option<usize>,
    tag: Tag,
) -> io::Result<Option<(usize, T)>> {
    let Some((from, len)) = world.probe(from, tag)? else { return Ok(None) };
    let mut transfer = Transfer::new(world, tag, vec![0_u8; len]);
    transfer.receive(from, Some(0..len))?;
    Ok(Some((from, postcard::from_bytes(&transfer.finish()?).map_err(io::Error::other)?)))
}

/// Waits for as long as the sender lives.
pub(crate) fn receive<T: DeserializeOwned>(world: &Arc<World>, from: usize, tag: Tag) -> io::Result<T> {
    Ok(world.wait(|_| try_receive(world, Some(from), tag))?.1)
}

/// Gives every rank the values of all, in their order. They go through rank 0, so that no others have to connect.
pub(crate) fn share<T: Serialize + DeserializeOwned>(world: &Arc<World>, own: T) -> io::Result<Vec<T>> {
    let mut outbox = Outbox::new(world, Tag::Agreement);
    let all = if world.rank == 0 {
        let others = world.others().map(|rank| receive(world, rank, Tag::Agreement));
        let all = std::iter::once(Ok(own)).chain(others).collect::<io::Result<Vec<T>>>()?;
        outbox.send(world.others(), &all)?;
        all
    } else {
        outbox.send([0], &own)?;
        receive(world, 0, Tag::Agreement)?
    };
    outbox.flush().map(|()| all)
}
