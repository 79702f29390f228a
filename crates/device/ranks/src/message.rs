//! What ranks tell each other, apart from activations.

use std::io;
use std::sync::Arc;

use flowrig_device::ExpertCounter;
use flowrig_spec::ExpertCounts;
use flowrig_step::{BlockTable, CacheEntry, Preceding, Span, StateView, StateWrite};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::mpi::{Tag, Transfer, World};

/// Ranks refuse to work with another version. The protocol's number changes with any message, and with the order or the
/// contents of transfers.
pub(crate) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 3)");

/// What rank 0 tells the other ranks to do.
#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    Load(Load),
    Forward(Vec<WireSpan>),
    Head(Vec<usize>),
    /// The rank sends back its bytes of these entries.
    ReadCache(Vec<WireEntry>),
    WriteCache(WireEntry, Vec<u8>),
    Stop,
}

/// What a rank needs for loading its shard, beyond its own flags.
#[derive(Clone, Serialize, Deserialize)]
pub struct Load {
    /// This identifies the model's files, so that a rank with other files can refuse.
    pub fingerprint: String,
    pub max_len: usize,
    /// With expert parallelism, these recorded counts of rows decide which rank holds each expert.
    pub counts: Option<ExpertCounts>,
    /// Whether the rank reports its experts' counts with each heartbeat.
    pub wants_counts: bool,
}

/// A span without its queries, which only rank 0 answers.
#[derive(Serialize, Deserialize)]
pub(crate) struct WireSpan {
    start: usize,
    tokens: Vec<u32>,
    preceding: [u32; Preceding::LEN],
    tables: Vec<(usize, Vec<u32>)>,
    state_read: Option<u32>,
    state_writes: Vec<(usize, u32)>,
}

impl From<&Span> for WireSpan {
    fn from(Span { start, tokens, preceding, tables, state, .. }: &Span) -> Self {
        let tables = tables.iter().map(|table| (table.first, table.blocks.clone())).collect();
        let state_writes = state.writes.iter().map(|write| (write.end, write.slot)).collect();
        Self {
            start: *start,
            tokens: tokens.clone(),
            preceding: preceding.0,
            tables,
            state_read: state.read,
            state_writes,
        }
    }
}

impl From<WireSpan> for Span {
    fn from(WireSpan { start, tokens, preceding, tables, state_read: read, state_writes }: WireSpan) -> Self {
        let tables = tables.into_iter().map(|(first, blocks)| BlockTable { first, blocks }).collect();
        let writes = state_writes.into_iter().map(|(end, slot)| StateWrite { end, slot }).collect();
        let state = StateView { read, writes };
        Self { start, tokens, preceding: Preceding(preceding), tables, state, ..Self::default() }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "CacheEntry")]
enum CacheEntryFields {
    Block(u32),
    State(u32),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct WireEntry(#[serde(with = "CacheEntryFields")] pub CacheEntry);

/// The number of rows that have gone to one expert.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ExpertCount {
    pub layer: usize,
    pub expert: usize,
    pub rows: u64,
}

impl ExpertCount {
    pub fn of(counter: &ExpertCounter) -> impl Iterator<Item = Self> {
        counter.read().map(|(expert, rows)| Self { layer: counter.layer, expert, rows })
    }
}

/// Sends messages without waiting for ranks that are busy.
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
        // An error here has marked the `World` as failed, so the next wait reports it.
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

/// Returns a message with its sender, if one has arrived.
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

/// Waits for a message for as long as its sender lives.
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
