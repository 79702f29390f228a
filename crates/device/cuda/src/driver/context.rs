//! The GPUs that the driver lists, and a context on one of them with the kernels that are loaded into it.

use std::ffi::{CStr, CString};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, ptr};

use super::api::{self, CUdevice_attribute as Attribute, CUfunction_attribute};
use super::watchdog::{Watchdog, check_no_hang};
use super::{check, output};

/// What the driver says of a GPU.
#[derive(Clone, Debug)]
pub struct Properties {
    /// Its number among those that `CUDA_VISIBLE_DEVICES` leaves.
    pub ordinal: usize,
    pub name: String,
    /// The compute capability, such as 90 for Hopper.
    pub capability: usize,
    pub multiprocessors: usize,
    /// The most shared memory that one CTA can have.
    pub shared_bytes: usize,
    pub memory_bytes: usize,
    /// The newest version of CUDA that the driver supports, such as 12040 for 12.4.
    pub driver_version: usize,
}

impl Properties {
    pub fn of_all() -> io::Result<Vec<Self>> {
        api::start()?;
        // SAFETY: The driver is started, and the call writes the count.
        let count = unsafe { output("counting GPUs", |count| api::cuDeviceGetCount(count))? };
        (0..count).map(Self::of).collect()
    }

    /// Names the newest version of CUDA that the driver supports.
    pub(crate) fn driver(&self) -> String {
        format!("CUDA {}.{}", self.driver_version / 1000, self.driver_version % 1000 / 10)
    }

    fn of(ordinal: i32) -> io::Result<Self> {
        const DOING: &str = "describing a GPU";
        let mut name = [0u8; 256];
        // SAFETY: The driver is started, each call writes its one output, and the name's buffer has the given length.
        unsafe {
            let device = output(DOING, |device| api::cuDeviceGet(device, ordinal))?;
            check(DOING, api::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            let get =
                |which| output(DOING, |value| api::cuDeviceGetAttribute(value, which, device)).map(|n| n as usize);
            Ok(Self {
                ordinal: ordinal as usize,
                name: CStr::from_bytes_until_nul(&name).map_err(io::Error::other)?.to_string_lossy().into_owned(),
                capability: 10 * get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                    + get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                shared_bytes: get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
                memory_bytes: output(DOING, |bytes| api::cuDeviceTotalMem_v2(bytes, device))?,
                driver_version: output(DOING, |version| api::cuDriverGetVersion(version))? as usize,
            })
        }
    }
}

/// Polls a function until that says that the GPU is done.
type Waiter = Box<dyn Fn(&mut dyn FnMut() -> io::Result<bool>) -> io::Result<()> + Send + Sync>;

/// A GPU's primary context. Everything that is made in it holds it, so that it is released last.
pub(crate) struct Context {
    device: api::CUdevice,
    raw: api::CUcontext,
    pub(super) watchdog: Watchdog,
    pub(super) waiter: OnceLock<Waiter>,
}

// SAFETY: The driver's API is thread-safe, and a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: See above.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(properties: &Properties) -> io::Result<Arc<Self>> {
        const DOING: &str = "opening the GPU";
        // What has hung on one GPU would probably hang on the next, and keep that busy too.
        check_no_hang(None)?;
        // SAFETY: The properties show that the driver is started, and each call writes its one output.
        unsafe {
            let device = output(DOING, |device| api::cuDeviceGet(device, properties.ordinal as i32))?;
            let raw = output(DOING, |raw| api::cuDevicePrimaryCtxRetain(raw, device))?;
            Ok(Arc::new(Self { device, raw, watchdog: Watchdog::default(), waiter: OnceLock::new() }))
        }
    }

    /// Makes the context current on this thread. Every call that needs one starts with this, since a model is loaded on
    /// other threads than it runs on.
    pub(super) fn enter(&self) -> io::Result<()> {
        check_no_hang(Some(self.device))?;
        // SAFETY: The context is retained.
        check("entering the GPU's context", unsafe { api::cuCtxSetCurrent(self.raw) })
    }

    /// Does the same before a call that may wait for running kernels. While the context is watched, this waits for them
    /// instead, so it must not be called during a capture.
    pub(super) fn enter_idle(&self) -> io::Result<()> {
        self.enter()?;
        self.watchdog.await_idle(self.device)
    }

    /// From now on, a wait for the GPU fails if it takes longer than `timeout`. That costs the overlap of the host's
    /// work with the GPU's, so a served model ends it with `None`.
    pub fn watch(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.enter_idle().map(|()| self.watchdog.set_timeout(timeout))
    }

    /// From now on, `waiter` waits for events in place of the driver, which could not give up on a rank that has died.
    pub fn wait_with(&self, waiter: Waiter) {
        self.waiter.get_or_init(|| waiter);
    }

    /// Returns what tells this GPU from all others, on any host.
    pub fn uuid(&self) -> io::Result<[u8; 16]> {
        // SAFETY: The call writes the 16 bytes.
        unsafe { output("describing a GPU", |uuid| api::cuDeviceGetUuid_v2(uuid, self.device)) }
    }

    pub fn free_bytes(&self) -> io::Result<usize> {
        self.enter_idle()?;
        let mut total = 0;
        // SAFETY: The call writes both outputs.
        unsafe { output("asking for the GPU's free memory", |free| api::cuMemGetInfo_v2(free, &mut total)) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: This balances the call that has retained it.
        _ = check_no_hang(Some(self.device)).map(|()| unsafe { api::cuDevicePrimaryCtxRelease_v2(self.device) });
    }
}

/// A kernel that is loaded, with the size of its CTAs.
pub(crate) struct Function {
    context: Arc<Context>,
    module: api::CUmodule,
    pub(super) raw: api::CUfunction,
    pub(super) threads: usize,
    pub(super) shared_bytes: usize,
}

// SAFETY: The handles belong to the context, and not to a thread.
unsafe impl Send for Function {}

impl Function {
    /// Loads the kernel `name` from machine code that NVRTC has made.
    pub fn load(
        context: &Arc<Context>,
        image: &[u8],
        name: &str,
        threads: usize,
        shared_bytes: usize,
    ) -> io::Result<Self> {
        let doing = &format!("loading the kernel {name}");
        let name = CString::new(name)?;
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let carveout = CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        context.enter_idle()?;
        // SAFETY: The image is a whole file of NVRTC's, and each call writes its one output.
        unsafe {
            let module = output(doing, |module| api::cuModuleLoadData(module, image.as_ptr().cast()))?;
            let mut function =
                Self { context: Arc::clone(context), module, raw: ptr::null_mut(), threads, shared_bytes };
            check(doing, api::cuModuleGetFunction(&mut function.raw, module, name.as_ptr()))?;
            check(doing, api::cuFuncSetAttribute(function.raw, limit, shared_bytes as i32))?;
            // A multiprocessor must drain before it divides its L1 cache anew, so all kernels ask for the same
            // division.
            check(doing, api::cuFuncSetAttribute(function.raw, carveout, 100))?;
            Ok(function)
        }
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: The module is not used again, and the driver waits for its running kernels.
        _ = self.context.enter_idle().map(|()| unsafe { api::cuModuleUnload(self.module) });
    }
}
