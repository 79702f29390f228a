//! Downloads one file from the hub into the cache. It resumes broken transfers, and checks the hash at the end.

use std::fs::{self, File};
use std::io::{self, Read, Write};

use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tracing::{info, warn};

use super::cache::{Blob, unstorable};
use super::checksum::matches_etag;
use super::client::{FileMetadata, Part, broken_body};
use super::retry::{Failure, NETWORK_REMEDY};
use super::snapshot::Snapshot;
use crate::Error;

/// A file that fails its check is downloaded again from its start, which is too costly to repeat often.
const MAX_DAMAGED_COPIES: usize = 3;
/// The hub's storage refuses to send more than 50 GB in one response.
const MAX_RESPONSE_BYTES: u64 = 32 << 30;

pub(super) fn download(snapshot: &Snapshot, name: &str, bars: &MultiProgress) -> Result<(), Error> {
    let Snapshot { client, cache, listing, retries, .. } = snapshot;
    let subject = &format!("{}/{name}", snapshot.id);
    let run = || {
        let metadata = &retries.run(subject, || client.metadata(&listing.commit, name))?;
        let blob = cache.lock_blob(&metadata.etag, || info!("waiting for another process that downloads {subject}"));
        let blob = &blob.map_err(unstorable)?;
        // Another process may have finished the file while this one waited, or an earlier commit may have had it too.
        if snapshot.path().join(name).exists() {
            return Ok(());
        }
        if !blob.path.metadata().is_ok_and(|stored| metadata.has_size(stored.len())) {
            let file = File::options().create(true).append(true).open(&blob.incomplete).map_err(unstorable)?;
            let bar = bars.add(progress_bar(name, metadata.size));
            Download { snapshot, name, subject, metadata, file, bar }.finish(blob)?;
        }
        cache.link(&listing.commit, name, blob).map_err(unstorable)
    };
    run().map_err(|failure: Failure| failure.about(subject))
}

fn progress_bar(name: &str, size: Option<u64>) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    let bar = size.map_or_else(ProgressBar::no_length, ProgressBar::new);
    let bar = bar.with_style(style.expect("the template is valid"));
    bar.with_message(name.to_owned()).with_finish(ProgressFinish::AndClear)
}

impl FileMetadata {
    fn has_size(&self, size: u64) -> bool {
        self.size.is_none_or(|own| own == size)
    }
}

struct Download<'a> {
    snapshot: &'a Snapshot,
    name: &'a str,
    subject: &'a str,
    metadata: &'a FileMetadata,
    /// The bytes that have arrived so far. The file is kept after a failure, so that a later process can resume.
    file: File,
    bar: ProgressBar,
}

impl Download<'_> {
    fn finish(&self, blob: &Blob) -> Result<(), Failure> {
        const DAMAGED: &str = "what arrived does not have the hash and size that the hub gives for it";
        // The progress bar shows only on a terminal, so the download is logged too.
        let size = self.metadata.size.map_or("unknown size".into(), |size| HumanBytes(size).to_string());
        match self.received()? {
            0 => self.bar.suspend(|| info!("downloading {} ({size})", self.name)),
            received => self.bar.suspend(|| info!("resuming {} ({size}) after {}", self.name, HumanBytes(received))),
        }
        for _ in 0..MAX_DAMAGED_COPIES {
            while !self.snapshot.retries.run(self.subject, || self.advance())? {}
            if self.metadata.has_size(self.received()?)
                && matches_etag(&blob.incomplete, &self.metadata.etag).map_err(unstorable)?
            {
                // Without the sync, a power cut could leave a blob that has its name but not its contents.
                return self
                    .file
                    .sync_all()
                    .and_then(|()| fs::rename(&blob.incomplete, &blob.path))
                    .map_err(unstorable);
            }
            warn!("{}: {DAMAGED}, so it is discarded", self.subject);
            self.file.set_len(0).map_err(unstorable)?;
        }
        fs::remove_file(&blob.incomplete).map_err(unstorable)?;
        Err(Failure::permanent(format!("{DAMAGED}, in each of {MAX_DAMAGED_COPIES} tries"), NETWORK_REMEDY))
    }

    fn received(&self) -> Result<u64, Failure> {
        Ok(self.file.metadata().map_err(unstorable)?.len())
    }

    /// Makes one request, and returns whether the file has reached its end. A request that breaks off after it has
    /// added bytes is no failure, so a large file arrives over a connection that is cut any number of times.
    fn advance(&self) -> Result<bool, Failure> {
        let before = self.received()?;
        match self.request_from(before) {
            Err(failure) if failure.retry_after.is_some() && self.received()? > before => {
                warn!("{}: {}; resuming", self.subject, failure.problem);
                Ok(false)
            }
            result => result,
        }
    }

    fn request_from(&self, start: u64) -> Result<bool, Failure> {
        let size = self.metadata.size;
        if size.is_some_and(|size| start >= size) {
            return Ok(true);
        }
        let is_too_long = size.is_some_and(|size| size - start > MAX_RESPONSE_BYTES);
        let range = start..if is_too_long { start + MAX_RESPONSE_BYTES } else { u64::MAX };
        let range = Some(range).filter(|_| start > 0 || is_too_long);
        let Some(part) = self.snapshot.client.part(&self.snapshot.listing.commit, self.name, range)? else {
            return Ok(true);
        };
        self.append(part, start)?;
        match (size, self.received()?) {
            (Some(_), received) if received == start => Err(Failure::transient("the hub's answer ended early")),
            (size, received) => Ok(size.is_none_or(|size| received >= size)),
        }
    }

    fn append(&self, Part { mut body, start, file_size }: Part, received: u64) -> Result<(), Failure> {
        if let Some((sent, size)) = file_size.zip(self.metadata.size).filter(|(sent, size)| sent != size) {
            return Err(Failure::transient(format!("the hub sent a file of {sent} bytes instead of {size}")));
        }
        // A server that ignores `Range` sends the start of the file again.
        let repeated = received.checked_sub(start);
        let repeated = repeated.ok_or_else(|| Failure::transient("the hub sent the wrong part of the file"))?;
        io::copy(&mut body.by_ref().take(repeated), &mut io::sink()).map_err(|error| broken_body(&error))?;

        self.bar.set_position(received);
        self.bar.reset_eta();
        let mut rest = body.take(self.metadata.size.map_or(u64::MAX, |size| size - received));
        let mut buffer = vec![0; 1 << 20];
        // `io::copy` would not tell a full disk from a broken connection.
        while let count @ 1.. = rest.read(&mut buffer).map_err(|error| broken_body(&error))? {
            (&self.file).write_all(&buffer[..count]).map_err(unstorable)?;
            self.bar.inc(count as u64);
        }
        Ok(())
    }
}
