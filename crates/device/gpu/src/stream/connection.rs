//! An open GPU. It makes buffers, and turns the failures that wgpu reports through callbacks or panics into errors.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use wgpu::{Buffer, BufferUsages};

use crate::adapter::Adapter;
use crate::features::Features;

pub(super) const STORAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_DST).union(BufferUsages::COPY_SRC);
/// After an error, the driver gets this long to report that the device was lost.
const LOSS_TIMEOUT: Duration = Duration::from_secs(1);

/// What has been asked of the driver since the GPU was opened. Tests use it to check that a steady step stays cheap.
#[derive(Debug, Default)]
pub struct Counts {
    pub submissions: AtomicUsize,
    /// The number of buffers, pipelines and bind groups that were made.
    pub objects: AtomicUsize,
    pub bytes_read: AtomicUsize,
    /// The number of waits for the last step that had been submitted, after which the GPU has nothing to do.
    pub draining_waits: AtomicUsize,
}

pub(crate) struct Connection {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub features: Features,
    pub max_buffer_bytes: usize,
    pub counts: Arc<Counts>,
    /// This holds the first error of the device. After it, nothing runs, and nothing that comes back is trusted.
    failure: Arc<OnceLock<String>>,
    /// This holds the driver's message if the device was lost, which is then reported instead of `failure`.
    loss: Arc<OnceLock<String>>,
}

impl Connection {
    pub fn open(adapter: &Adapter) -> io::Result<Self> {
        let (device, queue) = adapter.open()?;
        let [failure, loss] = <[Arc<OnceLock<String>>; 2]>::default();
        let on_error = Arc::clone(&failure);
        device.on_uncaptured_error(Arc::new(move |error| _ = on_error.set(error.to_string())));
        let on_loss = [&loss, &failure].map(Arc::clone);
        device.set_device_lost_callback(move |reason, message| {
            let text = format!("the device was lost ({})", format!("{reason:?} {message}").trim());
            on_loss.iter().for_each(|cell| _ = cell.set(text.clone()));
        });
        let Adapter { features, max_buffer_bytes, .. } = *adapter;
        Ok(Self { device, queue, features, max_buffer_bytes, counts: Arc::default(), failure, loss })
    }

    pub fn fail(&self, reason: impl ToString) {
        self.failure.set(reason.to_string()).ok();
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    /// Returns an error if the device has ever failed.
    pub fn check(&self) -> io::Result<()> {
        let Some(failure) = self.failure.get() else { return Ok(()) };
        // Only a poll reports a loss, which may be the cause of an earlier error.
        self.poll(None, Some(LOSS_TIMEOUT)).ok();
        let cause = self.loss.get().unwrap_or(failure);
        Err(io::Error::other(format!("the GPU has failed: {cause}; check its driver's log, or use --device cpu")))
    }

    /// Waits for one submission, or else for all. wgpu panics if the device is lost meanwhile.
    pub fn poll(&self, index: Option<wgpu::SubmissionIndex>, timeout: Option<Duration>) -> Result<(), String> {
        let poll = || self.device.poll(wgpu::PollType::Wait { submission_index: index, timeout });
        let polled = catch_unwind(AssertUnwindSafe(poll)).map_err(|_| "the device was lost")?;
        polled.map(drop).map_err(|error| error.to_string())
    }

    pub fn count_object(&self) {
        self.counts.objects.fetch_add(1, Relaxed);
    }

    /// Makes a buffer that the device cannot do without. If there is no memory for it, the device has failed.
    pub fn essential_buffer(&self, bytes: usize, usage: BufferUsages) -> Buffer {
        self.count_object();
        let size = bytes.max(1).next_multiple_of(16) as u64;
        self.device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
    }

    /// Makes a buffer of zeros for kernels. If there is no memory for it, the device can still be used.
    pub fn buffer(&self, bytes: usize) -> io::Result<Buffer> {
        let limit = self.max_buffer_bytes;
        if bytes > limit {
            return Err(io::Error::other(format!(
                "this GPU binds at most {limit} bytes at once, not {bytes}; lower --max-num-batched-tokens"
            )));
        }
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let buffer = self.essential_buffer(bytes, STORAGE);
        match pollster::block_on(scope.pop()) {
            Some(_) => Err(io::Error::new(io::ErrorKind::OutOfMemory, "the GPU's memory is full")),
            None => self.check().map(|()| buffer),
        }
    }
}
