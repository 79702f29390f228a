//! A *snapshot*, in the hub's sense: one commit of a model, and its folder in the cache.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::mpsc;

use indicatif::MultiProgress;
use rayon::prelude::*;

use super::cache::Cache;
use super::client::{Client, Listing};
use super::download::download;
use super::retry::{Failure, NETWORK_REMEDY, RetryPolicy};
use super::{Hub, environment};
use crate::Error;

/// Several files are downloaded at once, because one connection seldom fills a data centre's link.
const PARALLEL_DOWNLOADS: usize = 8;

pub(crate) struct Snapshot {
    pub(super) id: String,
    revision: String,
    pub(super) client: Client,
    pub(super) cache: Cache,
    pub(super) listing: Listing,
    pub(super) retries: RetryPolicy,
}

impl Snapshot {
    /// Asks the hub which commit `revision` stands for. If the cache `has_copy`, little time is spent on a failing hub.
    pub(super) fn latest(hub: &Hub, id: &str, revision: &str, cache: Cache, has_copy: bool) -> Result<Self, Failure> {
        let client = Client::new(id, hub.token.text())?;
        let (listing, retries) = match has_copy {
            true => (quick_listing(client.clone(), revision.into())?, RetryPolicy::UPDATE),
            false => (RetryPolicy::REQUIRED.run(id, || client.listing(revision))?, RetryPolicy::REQUIRED),
        };
        Ok(Self { id: id.into(), revision: revision.into(), client, cache, listing, retries })
    }

    pub(super) fn path(&self) -> PathBuf {
        self.cache.snapshot(&self.listing.commit)
    }

    pub fn has(&self, name: &str) -> bool {
        self.listing.files.contains(name)
    }

    /// Downloads the weights, which come last, and then records the commit for starts without a network.
    pub fn complete(&self, weights: &BTreeSet<String>) -> Result<(), Error> {
        self.download(weights.iter().map(String::as_str))?;
        if let Err(error) = self.cache.record(&self.revision, &self.listing.commit) {
            tracing::warn!("could not record the commit of {} ({error}), so the next start needs the hub too", self.id);
        }
        Ok(())
    }

    /// Downloads those of the files that the cache lacks.
    pub(super) fn download<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<(), Error> {
        let mut names = Vec::from_iter(names);
        if let Some(name) = names.iter().find(|name| name.split('/').any(|part| ["", ".", ".."].contains(&part))) {
            return Err(Error::new(&self.id, format!("{name:?} is not a file inside it"), "use another model"));
        }
        names.retain(|name| !self.path().join(name).exists());
        if names.is_empty() {
            return Ok(());
        }
        let threads = rayon::ThreadPoolBuilder::new().num_threads(names.len().min(PARALLEL_DOWNLOADS)).build();
        let threads = threads.map_err(|error| Error::new(&self.id, error, "allow the process more threads"))?;
        let bars = MultiProgress::new();
        threads.install(|| names.iter().par_bridge().try_for_each(|name| download(self, name, &bars)))
    }
}

/// Asks for the listing once, with a short timeout. It needs a thread, since a hung name lookup cannot be interrupted.
fn quick_listing(client: Client, revision: String) -> Result<Listing, Failure> {
    let timeout = environment::update_timeout();
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || drop(sender.send(client.listing(&revision))));
    let late = |_| Failure::permanent(format!("the hub did not answer in {timeout:?}"), NETWORK_REMEDY);
    receiver.recv_timeout(timeout).map_err(late)?
}
