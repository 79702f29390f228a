//! Brings the GPU's counts of each expert's rows to the host's counters, without making a step wait for them.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use flowrig_device::ExpertCounter;

use crate::driver::{Address, Buffer, Event};
use crate::stream::{Readback, Stream};

pub(crate) struct ExpertCounts {
    pub counters: Vec<ExpertCounter>,
    /// If rows are counted at all, the GPU has a count here for each held expert of each mixture, modulo 2^32.
    totals: Option<Buffer>,
    /// The totals as they were when they were last added to the counters.
    reported: Vec<u32>,
    /// These are the copies of the totals that are on their way, each with the event of its arrival.
    requested: VecDeque<(Readback, Arc<Event>)>,
}

fn held_experts(counters: &[ExpertCounter]) -> usize {
    counters.iter().map(|counter| counter.experts.len()).sum()
}

impl ExpertCounts {
    pub(super) fn new(stream: &Stream, counters: Vec<ExpertCounter>, is_wanted: bool) -> io::Result<Self> {
        let reported = vec![0; held_experts(&counters)];
        let totals = (is_wanted && !reported.is_empty()).then(|| Buffer::of(&stream.context, &reported)).transpose()?;
        Ok(Self { counters, totals, reported, requested: VecDeque::new() })
    }

    /// Returns the address of a mixture's totals, or null if rows are not counted.
    pub(super) fn totals(&self, mixture: usize) -> Address {
        let offset = |totals: &Buffer| totals.address + 4 * held_experts(&self.counters[..mixture]) as Address;
        self.totals.as_ref().map_or(0, offset)
    }

    /// Takes back the rows that have been counted before the first request, which were the tuner's.
    pub fn forget(&self, stream: &mut Stream) {
        self.totals.iter().for_each(|totals| stream.write(totals.address, &self.reported));
    }

    /// Asks for the totals. This sends what the stream has recorded, so it belongs after a step's last kernel. Nobody
    /// may wait for a step that has no answers, as on all ranks but the first, so this waits for such a step itself.
    pub fn request(&mut self, stream: &mut Stream, has_answers: bool) -> io::Result<()> {
        if let Some(totals) = &self.totals {
            let readback = stream.request(totals.address, totals.bytes);
            let arrival = stream.flush()?;
            if !has_answers {
                arrival.wait()?;
            }
            self.requested.push_back((readback, arrival));
        }
        self.collect()
    }

    /// Adds the totals that have arrived to the counters. Once a step has been waited for, its own are among them.
    pub fn collect(&mut self) -> io::Result<()> {
        while let Some((readback, arrival)) = self.requested.front()
            && arrival.has_happened()?
        {
            let totals = readback.values();
            let mut start = 0;
            for counter in &self.counters {
                let own = start..start + counter.experts.len();
                start = own.end;
                counter.catch_up(&mut self.reported[own.clone()], &totals[own]);
            }
            self.requested.pop_front();
        }
        Ok(())
    }
}
