//! MPI as a device with a [`flowrig_device::Link`] needs it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_device::Hosts;

use crate::mpi::{Tag, Transfer, World};

pub(crate) struct MpiHosts(pub Arc<World>);

impl Hosts for MpiHosts {
    fn rank(&self) -> usize {
        self.0.rank
    }

    fn share(&self, ranks: Range<usize>, own: &[u8]) -> io::Result<Vec<u8>> {
        let place = |rank: usize| (rank - ranks.start) * own.len()..(rank - ranks.start + 1) * own.len();
        let mut transfer = Transfer::new(&self.0, Tag::Link, own.repeat(ranks.len()));
        for rank in ranks.clone().filter(|&rank| rank != self.0.rank) {
            transfer.send(rank, [place(self.0.rank)])?;
            transfer.receive(rank, [place(rank)])?;
        }
        transfer.finish()
    }

    fn wait(&self, is_done: &mut dyn FnMut() -> io::Result<bool>) -> io::Result<()> {
        // The device does not tell whether it waits for another rank.
        let awaited = format!("{} or one that its device waits for", self.0.rank);
        self.0.wait_in_step(|| {
            // The probe moves long commands along, which the other ranks need before they can do their part.
            self.0.probe(None, Tag::Link)?;
            Ok((!is_done()?).then_some(&awaited))
        })
    }
}
