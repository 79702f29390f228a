//! What ranks tell each other, apart from activations.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_device::ExpertCounter;
use flowrig_runner::{DrafterPass, DrafterSection};
use flowrig_spec::ExpertCounts;
use flowrig_step::{BlockTable, CacheEntry, EncodedCrop, Grid, Preceding, Span, StateView, StateWrite};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::mpi::{Tag, Transfer, World};

/// Ranks refuse to work with another version. The protocol's number changes with any message, and with the order or the
/// contents of transfers.
pub(crate) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 5)");

/// What rank 0 tells the other ranks to do.
#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    Load(Load),
    Forward(Vec<WireSpan>),
    Head(Vec<usize>),
    Drafter(WirePass),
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
    crops: Vec<WireCrop>,
    saved_positions: usize,
    recent_crops: Vec<(usize, [usize; 2])>,
    second_text: Option<usize>,
    tables: Vec<(usize, Vec<u32>)>,
    state_read: Option<u32>,
    state_writes: Vec<(usize, u32)>,
}

impl From<&Span> for WireSpan {
    fn from(span: &Span) -> Self {
        let Span { start, tokens, preceding, tables, state, .. } = span;
        let tables = tables.iter().map(|table| (table.first, table.blocks.clone())).collect();
        let state_writes = state.writes.iter().map(|write| (write.end, write.slot)).collect();
        Self {
            start: *start,
            tokens: tokens.clone(),
            preceding: preceding.0,
            crops: span.crops.iter().map(|crop| WireCrop::new(crop, span)).collect(),
            saved_positions: span.saved_positions,
            recent_crops: span.recent_crops.iter().map(|(start, grid)| (*start, [grid.height, grid.width])).collect(),
            second_text: span.second_text,
            tables,
            state_read: state.read,
            state_writes,
        }
    }
}

impl From<WireSpan> for Span {
    fn from(span: WireSpan) -> Self {
        let placed = |(start, [height, width]): (_, [_; 2])| (start, Grid { height, width });
        let writes = span.state_writes.into_iter().map(|(end, slot)| StateWrite { end, slot }).collect();
        Self {
            start: span.start,
            tokens: span.tokens,
            preceding: Preceding(span.preceding),
            crops: span.crops.into_iter().map(EncodedCrop::from).collect(),
            saved_positions: span.saved_positions,
            recent_crops: span.recent_crops.into_iter().map(placed).collect(),
            second_text: span.second_text,
            tables: span.tables.into_iter().map(|(first, blocks)| BlockTable { first, blocks }).collect(),
            state: StateView { read: span.state_read, writes },
            ..Self::default()
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "DrafterSection")]
enum DrafterSectionNames {
    First,
    Next,
    Head,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct WirePass {
    #[serde(with = "DrafterSectionNames")]
    section: DrafterSection,
    selected: Vec<usize>,
    spans: [Vec<WireSpan>; 2],
}

impl From<&DrafterPass> for WirePass {
    fn from(DrafterPass { section, selected, spans, rotated }: &DrafterPass) -> Self {
        let spans = [spans, rotated].map(|spans| spans.iter().map(WireSpan::from).collect());
        Self { section: *section, selected: selected.clone(), spans }
    }
}

impl From<WirePass> for DrafterPass {
    fn from(WirePass { section, selected, spans }: WirePass) -> Self {
        let [spans, rotated] = spans.map(|spans| spans.into_iter().map(Span::from).collect());
        Self { section, selected, spans, rotated }
    }
}

/// A crop with only the rows that lie in its span.
#[derive(Serialize, Deserialize)]
struct WireCrop {
    start: usize,
    grid: [usize; 2],
    rows: Vec<f32>,
    with_rows: Range<usize>,
}

impl WireCrop {
    fn new(crop: &EncodedCrop, span: &Span) -> Self {
        let with_rows = crop.positions_in(&span.positions());
        let rows = crop.rows_at(with_rows.clone()).to_vec();
        Self { start: crop.start, grid: [crop.grid.height, crop.grid.width], rows, with_rows }
    }
}

impl From<WireCrop> for EncodedCrop {
    fn from(WireCrop { start, grid: [height, width], rows, with_rows }: WireCrop) -> Self {
        Self { start, grid: Grid { height, width }, rows: rows.into(), with_rows }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_travels_with_only_its_own_rows_of_a_crop() {
        let crop = EncodedCrop::new(3, Grid { height: 2, width: 3 }, (0..12_u8).map(f32::from).collect());
        let span = Span { start: 5, tokens: vec![7; 3], crops: vec![crop], saved_positions: 2, ..Span::default() };
        let bytes = postcard::to_stdvec(&WireSpan::from(&span)).unwrap();
        let received = Span::from(postcard::from_bytes::<WireSpan>(&bytes).unwrap());
        assert_eq!(*received.crops[0].rows, [4.0, 5.0, 6.0, 7.0, 8.0, 9.0]);
        assert_eq!(received.crops[0].rows_at(6..8), span.crops[0].rows_at(6..8));
        assert_eq!((received.crops[0].positions(), received.saved_positions), (3..9, 2));
    }
}
