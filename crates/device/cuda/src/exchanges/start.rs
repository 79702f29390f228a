//! Decides whether the ranks use NCCL, and checks that it moves bytes as it should. All ranks decide alike.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use flowrig_device::Hosts;
use flowrig_spec::Layout;
use tracing::{info, warn};

use crate::driver::{Address, Buffer, Communicator, Context, Nccl, Pinned, Queue, Transfer, UniqueId};
use crate::stream::Stream;

const SKIP_VARIABLE: &str = "FLOWRIG_SKIP_NCCL";
/// NCCL may take tens of seconds to explore a host with many GPUs.
const TIMEOUT: Duration = Duration::from_secs(180);
/// The check sends each partner this many words, which is enough for NCCL's protocol for large transfers.
const CHECKED_WORDS: usize = 1 << 16;

/// What each rank tells all others.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Offer {
    /// This is zero if the rank cannot use NCCL.
    version: i32,
    gpu: [u8; 16],
    /// Only that of rank 0 is used.
    id: UniqueId,
}

fn share<T: Pod>(hosts: &dyn Hosts, layout: Layout, own: T) -> io::Result<Vec<T>> {
    let all = hosts.share(0..layout.ranks(), bytemuck::bytes_of(&own))?;
    Ok(all.chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect())
}

/// Returns a communicator that has passed its check on all ranks, or else says why there is none.
pub(super) fn connect(stream: &Stream, layout: Layout, hosts: &dyn Hosts) -> io::Result<Option<&'static Communicator>> {
    let rank = hosts.rank();
    let report = |error: &io::Error| warn!("rank {rank}: {error}");
    let stage_rows = |reason: String| {
        if rank == 0 {
            warn!("rows go between GPUs through the hosts' memory, which is slower, since {reason}");
        }
        Ok(None)
    };
    let own = offer(stream, rank).inspect_err(report).ok();
    let all = share(hosts, layout, own.map_or(Offer::zeroed(), |(_, offer)| offer))?;
    if let Some(reason) = obstacle(&all) {
        return stage_rows(reason);
    }
    let (nccl, _) = own.expect("a rank without NCCL is an obstacle");
    let (context, id) = (Arc::clone(&stream.context), all[0].id);
    let joined = within_timeout(move || {
        let communicator = nccl.join(&context, id, rank, layout.ranks())?;
        check(&context, communicator, layout, rank).map(|()| communicator)
    })?;
    let joined = joined.inspect_err(report).ok();
    if let Some(failed) = share(hosts, layout, u8::from(joined.is_some()))?.iter().position(|&passed| passed == 0) {
        return stage_rows(format!("NCCL has failed on rank {failed}; NCCL_DEBUG=INFO may tell why"));
    }
    if rank == 0 {
        info!("rows go from GPU to GPU through {nccl}");
    }
    Ok(joined)
}

fn offer(stream: &Stream, rank: usize) -> io::Result<(&'static Nccl, Offer)> {
    if std::env::var_os(SKIP_VARIABLE).is_some_and(|value| value == "1") {
        return Err(io::Error::other(format!("{SKIP_VARIABLE} is set")));
    }
    let nccl = Nccl::find(stream.gpu.properties.driver_version)?;
    let id = if rank == 0 { nccl.unique_id()? } else { UniqueId::zeroed() };
    Ok((nccl, Offer { version: nccl.version, gpu: stream.context.uuid()?, id }))
}

fn obstacle(all: &[Offer]) -> Option<String> {
    let sharing = all.iter().enumerate().filter(|(_, own)| own.version != 0).find_map(|(rank, own)| {
        let first = all[..rank].iter().position(|other| other.gpu == own.gpu)?;
        Some(format!("ranks {first} and {rank} share a GPU, which NCCL does not allow"))
    });
    let lacking = all.iter().position(|own| own.version == 0).map(|rank| format!("rank {rank} does without NCCL"));
    let differing = all.iter().position(|own| own.version != all[0].version);
    sharing.or(lacking).or(differing.map(|rank| format!("ranks 0 and {rank} have different versions of NCCL")))
}

/// Runs `work` on a thread, since NCCL waits without end for a rank that it cannot reach. The GPU may then be stuck
/// too, so that is an error, and no reason to stage rows.
fn within_timeout<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    let (sender, result) = mpsc::channel();
    std::thread::Builder::new().name("flowrig-nccl".into()).spawn(move || drop(sender.send(work())))?;
    result.recv_timeout(TIMEOUT).map_err(|error| match error {
        RecvTimeoutError::Timeout => io::Error::other(format!(
            "NCCL has not connected the GPUs after {TIMEOUT:?}; NCCL_DEBUG=INFO may tell why, and {SKIP_VARIABLE}=1 \
             sends rows through the hosts instead"
        )),
        RecvTimeoutError::Disconnected => io::Error::other("the start of NCCL has panicked"),
    })
}

/// Exchanges known words with each rank that this one has to do with, in both directions. NCCL also connects two ranks
/// only now, at their first transfer.
fn check(context: &Arc<Context>, communicator: &Communicator, layout: Layout, rank: usize) -> io::Result<()> {
    let ranks = layout.ranks();
    let is_partner = |other: usize| {
        let is_next = |from: usize, to: usize| (from + layout.tensor) % ranks == to;
        other != rank && (other / layout.tensor == rank / layout.tensor || is_next(rank, other) || is_next(other, rank))
    };
    let partners = Vec::from_iter((0..ranks).filter(|&other| is_partner(other)));
    let words = |from: usize, to: usize| {
        let first = (from * ranks + to) * CHECKED_WORDS;
        (first..first + CHECKED_WORDS).map(|index| (index as u32).wrapping_mul(0x9E37_79B9))
    };
    let sent = Buffer::of(context, &Vec::from_iter(partners.iter().flat_map(|&to| words(rank, to))))?;
    let received = Buffer::zeroed(context, sent.bytes)?;
    let copy = Pinned::new(context, sent.bytes)?;
    let queue = Queue::new(context)?;
    let bytes = sent.bytes / partners.len();
    let pair = |(index, &other): (usize, &usize)| {
        let offset = (index * bytes) as Address;
        [
            Transfer::send(other, sent.address + offset, bytes),
            Transfer::receive(other, received.address + offset, bytes),
        ]
    };
    communicator.transfer(&queue, &Vec::from_iter(partners.iter().enumerate().flat_map(pair)))?;
    queue.download(received.address, &copy, 0, copy.bytes)?;
    queue.mark()?.wait()?;
    let mut arrived = vec![0_u32; partners.len() * CHECKED_WORDS];
    copy.read(0, bytemuck::cast_slice_mut(&mut arrived));
    let is_wrong = |&(&from, arrived): &(&usize, &[u32])| !words(from, rank).eq(arrived.iter().copied());
    match partners.iter().zip(arrived.chunks(CHECKED_WORDS)).find(is_wrong) {
        Some((from, _)) => Err(io::Error::other(format!("NCCL has delivered wrong bytes from rank {from}"))),
        None => Ok(()),
    }
}
