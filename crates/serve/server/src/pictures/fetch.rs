//! Gets the files of a job's pictures from their URLs. No thread waits for them, so a slow host delays nobody else.

use std::sync::atomic::AtomicBool;

use flowrig_protocol::ApiError;
use flowrig_protocol::admission::Usage;
use futures_util::{StreamExt, stream};

use super::{GivenPictures, Source, bad_picture};
use crate::{Job, Service};

const CONCURRENT_FETCHES: usize = 4;
/// One request may have this much fetched.
const MAX_FETCHED_BYTES: usize = 256 << 20;

impl GivenPictures {
    fn held_bytes(&self) -> usize {
        let len = |source: &Source| match source {
            Source::Url(url) => url.len(),
            Source::File(file) => file.len(),
        };
        self.sources.iter().map(len).sum()
    }

    /// Turns each URL into its file, and calls `count` with the length of each.
    async fn fetch(&mut self, mut count: impl FnMut(usize) -> Result<(), ApiError>) -> Result<(), ApiError> {
        let mut fetches = Vec::new();
        for (index, source) in self.sources.iter().enumerate() {
            if let Source::Url(url) = source {
                let (url, pictures) = (url.clone(), self.pictures.clone());
                fetches.push(async move { (index, flowrig_media::fetch(&url, pictures.sources()).await) });
            }
        }
        let mut files = stream::iter(fetches).buffered(CONCURRENT_FETCHES);
        let mut bytes = 0;
        while let Some((index, file)) = files.next().await {
            let file = file.map_err(|problem| bad_picture(self.field, index, problem))?;
            bytes += file.len();
            if bytes > MAX_FETCHED_BYTES {
                let problem = format!("has URLs of pictures that come to over {} MiB", MAX_FETCHED_BYTES >> 20);
                return Err(ApiError::bad_field(self.field, problem));
            }
            count(file.len())?;
            self.sources[index] = Source::File(file);
        }
        Ok(())
    }

    /// Fetches any files that are still missing, for a caller that may block.
    pub(super) fn into_files(mut self) -> Result<Vec<Vec<u8>>, ApiError> {
        if self.sources.iter().any(|source| matches!(source, Source::Url(_))) {
            // The caller may be on a thread of its own runtime, where no other can run.
            let fetch = || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
                runtime.map_err(ApiError::internal)?.block_on(self.fetch(|_| Ok(())))
            };
            std::thread::scope(|scope| scope.spawn(fetch).join()).map_err(|_| ApiError::panicked())??;
        }
        let file = |source| if let Source::File(file) = source { Some(file) } else { None };
        Ok(self.sources.into_iter().filter_map(file).collect())
    }
}

impl Service {
    /// Fetches a job's pictures, if it has any, and then hands it to `work` on a background thread. A job with pictures
    /// has a place in the queue while it waits, so that their memory counts.
    pub(crate) async fn when_fetched<T: Send + 'static>(
        &self,
        client: u32,
        mut job: Job,
        work: impl FnOnce(Job, &AtomicBool) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let mut waiting = None;
        if let Some(unplaced) = &mut job.pictures {
            let usage = Usage { choices: 1, bytes: job.settings_bytes + unplaced.given.held_bytes() };
            let permit = waiting.insert(self.admission.admit(client, usage)?);
            unplaced.given.fetch(|bytes| permit.grow(bytes)).await?;
        }
        let work = move |is_cancelled: &AtomicBool| {
            drop(waiting);
            work(job, is_cancelled)
        };
        self.background.run(client, work).await
    }
}
