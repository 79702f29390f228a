//! Compiles CUDA C++ to a GPU's own machine code. A driver refuses PTX from a newer toolkit, but takes machine code
//! from any of its own major version or an earlier one.

use std::ffi::{CString, c_char, c_int};
use std::sync::{Mutex, PoisonError};
use std::{fmt, io, ptr};

use cudarc::nvrtc::sys::nvrtcProgram as Handle;
use libloading::Library;

use super::Properties;
use super::libraries::Place;

/// The kernels use instructions that came with this version.
const MIN_VERSION: [c_int; 2] = [12, 1];
/// `mma` takes FP8 from this version on.
const FP8_VERSION: [c_int; 2] = [12, 4];

type Strings = *const *const c_char;
/// These two functions give the size and the bytes of one of a program's results.
type Getter = (unsafe extern "C" fn(Handle, *mut usize) -> c_int, unsafe extern "C" fn(Handle, *mut c_char) -> c_int);

/// One copy of NVRTC, which stays loaded. It displays as its version.
pub struct Compiler {
    version: [c_int; 2],
    /// These are the compute capabilities that it has code for, if it tells them.
    capabilities: Option<Vec<c_int>>,
    create: unsafe extern "C" fn(*mut Handle, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    compile: unsafe extern "C" fn(Handle, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(*mut Handle) -> c_int,
    log: Getter,
    image: Getter,
}

impl fmt::Display for Compiler {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "NVRTC {}.{}", self.version[0], self.version[1])
    }
}

impl Compiler {
    /// Returns the first NVRTC that suits a GPU and its driver. The error says what to install.
    pub(crate) fn for_gpu(gpu: &Properties) -> io::Result<&'static Self> {
        static FOUND: Mutex<Vec<&Compiler>> = Mutex::new(Vec::new());
        let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = found.iter().find(|known| known.obstacle(gpu).is_none()) {
            return Ok(known);
        }
        let mut reason = None;
        for compiler in std::iter::once(Place::unversioned()).chain(Place::versioned()).filter_map(Self::load) {
            let Some(obstacle) = compiler.obstacle(gpu) else {
                let compiler = &*Box::leak(Box::new(compiler));
                found.push(compiler);
                return Ok(compiler);
            };
            reason.get_or_insert(format!("{compiler} {obstacle}"));
        }
        let reason = reason.unwrap_or_else(|| "NVRTC, which compiles the kernels, was not found".into());
        let wheel = if gpu.driver_version < 13000 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
        let advice = format!("run `pip install -U {wheel}`, or set CUDA_HOME to a toolkit that the driver supports");
        Err(io::Error::new(io::ErrorKind::NotFound, format!("{reason}; {advice}")))
    }

    /// Returns the first NVRTC of NVIDIA's own, and not a substitute. It needs no GPU.
    pub fn installed() -> Option<Self> {
        Place::versioned().filter_map(Self::load).find(|compiler| compiler.version >= MIN_VERSION)
    }

    pub(crate) fn knows_fp8(&self) -> bool {
        self.version >= FP8_VERSION
    }

    fn obstacle(&self, gpu: &Properties) -> Option<String> {
        let knows_gpu = self.capabilities.as_ref().is_none_or(|all| all.contains(&(gpu.capability as c_int)));
        if self.version < MIN_VERSION || !knows_gpu {
            return Some(format!("is too old for flowrig's kernels on the {}", gpu.name));
        }
        let is_too_new = self.version[0] as usize > gpu.driver_version / 1000;
        is_too_new.then(|| format!("is too new for the driver, which supports {}", gpu.driver()))
    }

    fn load(place: Place) -> Option<Self> {
        // SAFETY: Loading runs only NVIDIA's own initialisers, and the libraries are never unloaded. The signatures are
        // those in `nvrtc.h`, and each output has the size that NVRTC writes.
        unsafe {
            place.builtins.iter().for_each(|builtins| std::mem::forget(Library::new(builtins)));
            let library = Box::leak(Box::new(Library::new(&place.library).ok()?));
            let [mut major, mut minor] = [0; 2];
            let version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int = *library.get(b"nvrtcVersion").ok()?;
            version(&mut major, &mut minor);
            let capabilities = || {
                let get = |name: &[u8]| library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(name).ok();
                let mut count = 0;
                get(b"nvrtcGetNumSupportedArchs")?(&mut count);
                let mut all = vec![0; count as usize];
                (get(b"nvrtcGetSupportedArchs")?(all.as_mut_ptr()) == 0).then_some(all)
            };
            let getter = |size: &[u8], bytes: &[u8]| Some((*library.get(size).ok()?, *library.get(bytes).ok()?));
            Some(Self {
                version: [major, minor],
                capabilities: capabilities(),
                create: *library.get(b"nvrtcCreateProgram").ok()?,
                compile: *library.get(b"nvrtcCompileProgram").ok()?,
                destroy: *library.get(b"nvrtcDestroyProgram").ok()?,
                log: getter(b"nvrtcGetProgramLogSize", b"nvrtcGetProgramLog")?,
                image: getter(b"nvrtcGetCUBINSize", b"nvrtcGetCUBIN")?,
            })
        }
    }

    /// Returns the machine code of `source`, and the compiler's log. Each header is a name and a text.
    pub(crate) fn compile(
        &self,
        name: &str,
        source: &str,
        headers: &[(&str, &str)],
        options: &[&str],
    ) -> io::Result<(Vec<u8>, String)> {
        let own = Texts::new([source, name])?;
        let names = Texts::new(headers.iter().map(|&(name, _)| name))?;
        let texts = Texts::new(headers.iter().map(|&(_, text)| text))?;
        let options = Texts::new(options.iter().copied())?;
        let mut raw = ptr::null_mut();
        // SAFETY: All strings outlive the call, and both arrays have an entry for each header.
        self.check(unsafe {
            let (texts, names) = (texts.pointers.as_ptr(), names.pointers.as_ptr());
            (self.create)(&mut raw, own.pointers[0], own.pointers[1], headers.len() as c_int, texts, names)
        })?;
        let program = Program { compiler: self, raw };
        // SAFETY: The program is alive, and the array has this length.
        let compiled = unsafe { (self.compile)(raw, options.pointers.len() as c_int, options.pointers.as_ptr()) };
        let log = String::from_utf8_lossy(&program.result(self.log)?).trim_end_matches('\0').to_owned();
        self.check(compiled).map_err(|error| io::Error::other(format!("{error} on {name}:\n{log}")))?;
        Ok((program.result(self.image)?, log))
    }

    fn check(&self, status: c_int) -> io::Result<()> {
        (status == 0).then_some(()).ok_or_else(|| io::Error::other(format!("{self} failed with error {status}")))
    }
}

/// Keeps strings alive, and gives them to C as an array.
struct Texts {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl Texts {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> io::Result<Self> {
        let owned = texts.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned })
    }
}

struct Program<'a> {
    compiler: &'a Compiler,
    raw: Handle,
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: The program is not used again.
        unsafe { (self.compiler.destroy)(&mut self.raw) };
    }
}

impl Program<'_> {
    fn result(&self, (size, read): Getter) -> io::Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: The program is alive, and the pointer is valid.
        self.compiler.check(unsafe { size(self.raw, &mut len) })?;
        let mut bytes = vec![0; len];
        // SAFETY: The buffer has the size that NVRTC has asked for.
        self.compiler.check(unsafe { read(self.raw, bytes.as_mut_ptr().cast()) }).map(|()| bytes)
    }
}
