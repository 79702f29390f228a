//! Gets the files of a job's pictures from their URLs. No thread waits for them, so a slow host delays nobody else.

use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, PoisonError};

use flowrig_media::fetch_all;
use flowrig_protocol::ApiError;
use flowrig_protocol::admission::{Permit, Usage};

use super::{GivenPictures, Source, bad_picture};
use crate::{Job, Service};

impl Source {
    fn url(&self) -> Option<&str> {
        if let Self::Url(url) = self { Some(url) } else { None }
    }
}

impl GivenPictures {
    fn held_bytes(&self) -> usize {
        let len = |source: &Source| match source {
            Source::Url(url) => url.len(),
            Source::File(file) => file.len(),
        };
        self.sources.iter().map(len).sum()
    }

    /// Turns each URL into its file. The bytes count toward any `permit` as they arrive.
    async fn fetch(&mut self, permit: Option<&mut Permit>) -> Result<(), ApiError> {
        let urls = Vec::from_iter(self.sources.iter().filter_map(Source::url));
        // The permit gives way to its error once the queue has no room.
        let permit = Mutex::new(permit.map(Ok));
        let may_hold = |bytes| {
            let mut permit = permit.lock().unwrap_or_else(PoisonError::into_inner);
            *permit = permit.take().map(|permit: Result<&mut Permit, ApiError>| {
                permit.and_then(|permit| permit.grow(bytes).map(|()| permit))
            });
            !matches!(*permit, Some(Err(_)))
        };
        let files = fetch_all(&urls, self.pictures.sources(), &may_hold).await;
        permit.into_inner().unwrap_or_else(PoisonError::into_inner).transpose()?;
        let files = files.map_err(|problem| bad_picture(self.field, problem))?;
        let missing = self.sources.iter_mut().filter(|source| source.url().is_some());
        missing.zip(files).for_each(|(source, file)| *source = Source::File(file));
        Ok(())
    }

    /// Fetches any files that are still missing, for a caller that may block.
    pub(super) fn into_files(mut self) -> Result<Vec<Vec<u8>>, ApiError> {
        if self.sources.iter().any(|source| source.url().is_some()) {
            // The caller may be on a thread of its own runtime, where no other can run.
            let fetch = || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
                runtime.map_err(ApiError::internal)?.block_on(self.fetch(None))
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
            unplaced.given.fetch(Some(permit)).await?;
        }
        let work = move |is_cancelled: &AtomicBool| {
            drop(waiting);
            work(job, is_cancelled)
        };
        self.background.run(client, work).await
    }
}
