//! A CUDA stream as the driver has it, with its events and graphs. [`crate::stream`] decides what goes into it.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, ptr};

use super::api::{self, CUresult, Status};
use super::{Address, Context, Function, Pinned, check, output};

/// Waking a thread takes some tens of microseconds, which matter only after a wait that is shorter than this.
const MAX_SPIN: Duration = Duration::from_millis(10);

pub(crate) struct Queue {
    context: Arc<Context>,
    raw: api::CUstream,
    /// Whether it has waited for an event or had a library's work since its last kernel. CUDA does not say what a
    /// kernel that starts early would wait for then.
    follows_other_work: Cell<bool>,
    /// This counts the events that have been recorded.
    marks: Arc<AtomicU64>,
}

// SAFETY: The handle belongs to the context, and not to a thread.
unsafe impl Send for Queue {}

impl Queue {
    pub fn new(context: &Arc<Context>) -> io::Result<Self> {
        context.enter()?;
        let flags = api::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: The call writes the handle.
        let raw = unsafe { output("making a stream", |raw| api::cuStreamCreate(raw, flags))? };
        context.watchdog.add(raw);
        Ok(Self { context: Arc::clone(context), raw, follows_other_work: Cell::new(false), marks: Arc::default() })
    }

    /// Launches a kernel whose one parameter has the bytes `arguments`. A wrong address in them can fault the GPU, but
    /// cannot reach the host's memory. It may start early, before the kernel before it has ended (programmatic
    /// dependent launch).
    pub fn launch(&self, function: &Function, ctas: usize, arguments: &[u8], may_start_early: bool) -> io::Result<()> {
        self.context.enter()?;
        // SAFETY: All bits zero are a valid attribute.
        let mut overlap: api::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        overlap.id = api::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = api::CUlaunchConfig {
            gridDimX: ctas as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: function.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: function.shared_bytes as u32,
            hStream: self.raw,
            attrs: &mut overlap,
            numAttrs: (!self.follows_other_work.take() && may_start_early).into(),
        };
        let mut parameters = [arguments.as_ptr().cast_mut().cast()];
        // SAFETY: The driver copies the parameter during the call. Each kernel asserts that it has the host's size.
        let result = unsafe { api::cuLaunchKernelEx(&config, function.raw, parameters.as_mut_ptr(), ptr::null_mut()) };
        check("launching a kernel", result)
    }

    pub fn upload(&self, to: Address, from: &Pinned, offset: usize, bytes: usize) -> io::Result<()> {
        self.context.enter()?;
        // SAFETY: The host's range is in bounds, and freeing it waits for the copy. The driver checks the other.
        let result = unsafe { api::cuMemcpyHtoDAsync_v2(to, from.range(offset, bytes).cast(), bytes, self.raw) };
        check("copying to the GPU", result)
    }

    pub fn download(&self, from: Address, to: &Pinned, offset: usize, bytes: usize) -> io::Result<()> {
        self.context.enter()?;
        // SAFETY: The host's range is in bounds, and freeing it waits for the copy. The driver checks the other.
        let result = unsafe { api::cuMemcpyDtoHAsync_v2(to.range(offset, bytes).cast(), from, bytes, self.raw) };
        check("copying from the GPU", result)
    }

    /// Returns an event that happens once everything so far is done.
    pub fn mark(&self) -> io::Result<Event> {
        self.record(self.new_event()?)
    }

    /// Does the same for other queues to wait for. Such an event has no time, which makes it cheaper.
    pub fn signal(&self) -> io::Result<Event> {
        self.record(self.event_with(api::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)?)
    }

    /// Makes all that follows wait for an event of another queue.
    pub fn wait_for(&self, event: &Event) -> io::Result<()> {
        self.context.enter()?;
        self.follows_other_work.set(true);
        // SAFETY: Both handles are alive, and the event may be destroyed before it has happened.
        check("ordering two streams", unsafe { api::cuStreamWaitEvent(self.raw, event.raw, 0) })
    }

    /// Returns the handle for a library to put its work into.
    pub(super) fn for_library(&self) -> io::Result<api::CUstream> {
        self.follows_other_work.set(true);
        self.context.enter().map(|()| self.raw)
    }

    /// Returns an event that has not been recorded yet.
    pub fn new_event(&self) -> io::Result<Event> {
        self.event_with(api::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32)
    }

    fn event_with(&self, flags: u32) -> io::Result<Event> {
        self.context.enter()?;
        // SAFETY: The call writes the handle.
        let raw = unsafe { output("making an event", |raw| api::cuEventCreate(raw, flags))? };
        Ok(Event { context: Arc::clone(&self.context), raw, marks: Arc::clone(&self.marks), number: 0 })
    }

    pub fn record(&self, mut event: Event) -> io::Result<Event> {
        self.context.enter()?;
        event.number = self.marks.fetch_add(1, Relaxed) + 1;
        // SAFETY: Both handles are alive.
        check("recording an event", unsafe { api::cuEventRecord(event.raw, self.raw) }).map(|()| event)
    }

    /// Turns the kernels that `launch` launches into a graph, without running them. Other queues take part from their
    /// first wait for this one, and this one must wait for them in the end.
    pub fn capture(&self, launch: impl FnOnce() -> io::Result<()>) -> io::Result<Graph> {
        const DOING: &str = "building a CUDA graph";
        self.context.enter()?;
        let mode = api::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: Each call writes its one output, and the executable graph does not refer to the captured one.
        unsafe {
            check(DOING, api::cuStreamBeginCapture_v2(self.raw, mode))?;
            let launched = launch();
            let captured = output(DOING, |graph| api::cuStreamEndCapture(self.raw, graph))?;
            let raw = launched.and_then(|()| output(DOING, |raw| api::cuGraphInstantiateWithFlags(raw, captured, 0)));
            api::cuGraphDestroy(captured);
            Ok(Graph { context: Arc::clone(&self.context), raw: raw? })
        }
    }

    pub fn launch_graph(&self, graph: &Graph) -> io::Result<()> {
        self.context.enter()?;
        // SAFETY: Both handles are alive.
        check("launching a CUDA graph", unsafe { api::cuGraphLaunch(graph.raw, self.raw) })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let entered = self.context.enter_idle();
        self.context.watchdog.remove(self.raw);
        // SAFETY: The stream is not used again.
        _ = entered.map(|()| unsafe {
            api::cuStreamSynchronize(self.raw);
            api::cuStreamDestroy_v2(self.raw)
        });
    }
}

pub(crate) struct Event {
    context: Arc<Context>,
    raw: api::CUevent,
    /// This is the queue's count of events, and its value after this one was recorded.
    marks: Arc<AtomicU64>,
    number: u64,
}

// SAFETY: The handle belongs to the context, and the driver's API is thread-safe.
unsafe impl Send for Event {}
// SAFETY: See above.
unsafe impl Sync for Event {}

impl Event {
    pub fn has_happened(&self) -> io::Result<bool> {
        self.context.enter()?;
        // SAFETY: The handle is alive.
        match unsafe { api::cuEventQuery(self.raw) } {
            status if status == CUresult::CUDA_ERROR_NOT_READY as Status => Ok(false),
            result => check("the GPU's work", result).map(|()| true),
        }
    }

    /// Waits for the event. The thread sleeps while the GPU has more work behind it. Otherwise the GPU would be idle
    /// until the thread has woken, so it polls at first.
    pub fn wait(&self) -> io::Result<()> {
        if let Some(wait) = self.context.waiter.get() {
            return wait(&mut || self.has_happened());
        }
        let start = Instant::now();
        while self.marks.load(Relaxed) == self.number && start.elapsed() < MAX_SPIN {
            if self.has_happened()? {
                return Ok(());
            }
            std::thread::yield_now();
        }
        self.context.enter_idle()?;
        // SAFETY: The handle is alive.
        check("the GPU's work", unsafe { api::cuEventSynchronize(self.raw) })
    }

    /// Waits for this event, and returns how long after `earlier` it happened.
    pub fn seconds_since(&self, earlier: &Self) -> io::Result<f64> {
        self.wait()?;
        // SAFETY: Both handles are alive, and the call writes the time.
        let milliseconds =
            unsafe { output("timing the GPU", |time| api::cuEventElapsedTime(time, earlier.raw, self.raw)) };
        Ok(f64::from(milliseconds?) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: The event is not used again.
        _ = self.context.enter().map(|()| unsafe { api::cuEventDestroy_v2(self.raw) });
    }
}

pub(crate) struct Graph {
    context: Arc<Context>,
    raw: api::CUgraphExec,
}

// SAFETY: The handle belongs to the context, and not to a thread.
unsafe impl Send for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: The graph is not launched again, and the driver frees a running one once it has ended.
        _ = self.context.enter_idle().map(|()| unsafe { api::cuGraphExecDestroy(self.raw) });
    }
}
