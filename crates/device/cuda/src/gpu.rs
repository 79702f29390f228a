//! One of NVIDIA's GPUs, with the choices that flowrig has made for it.

use std::time::Duration;
use std::{fmt, io};

use crate::disk_cache::DiskCache;
use crate::driver::{Compiler, Properties};
use crate::nano_batches::NanoBatches;

/// Ampere has brought bf16 and asynchronous copies.
const MIN_CAPABILITY: usize = 80;
/// Ada has brought FP8 tensor cores.
const FP8_CAPABILITY: usize = 89;
const MIN_DRIVER: usize = 12000;
/// CUDA graphs keep programmatic dependent launches from this version on.
const OVERLAPPING_DRIVER: usize = 12030;
/// The work of a check or of the tuner takes milliseconds, so this leaves room for a GPU that others share.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) const TIMEOUT_VARIABLE: &str = "FLOWRIG_CUDA_TIMEOUT";
pub(crate) const PORTABLE_ADVICE: &str = "on Hopper, a new start with FLOWRIG_CUDA_PORTABLE=1 may avoid that";

fn read_timeout() -> io::Result<Duration> {
    let Some(text) = std::env::var_os(TIMEOUT_VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_TIMEOUT);
    };
    let seconds = text.to_str().and_then(|text| text.parse().ok()).filter(|&seconds| seconds > 0.0);
    let invalid = || io::Error::other(format!("{TIMEOUT_VARIABLE} must be a positive number of seconds, not {text:?}"));
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(invalid)
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub properties: Properties,
    /// Whether kernels use Hopper's bulk copies, warpgroup products and overlapping launches.
    pub is_hopper: bool,
    /// Whether products may use FP8 tensor cores. Without this and `is_hopper`, kernels use only what every GPU since
    /// Ampere has.
    pub has_fp8: bool,
    /// Whether loading a model times the tiles of its products, and compiles all kernels before the first step.
    pub tunes: bool,
    pub nano_batches: NanoBatches,
    /// A model and its cache may take this share of the memory that is free before it is loaded.
    pub memory_share: f64,
    pub cache: DiskCache,
    /// While a model is checked or loaded, a kernel counts as hung once the host has waited this long for the GPU.
    pub timeout: Option<Duration>,
}

impl Gpu {
    pub fn all() -> io::Result<Vec<Self>> {
        let is_set = |variable| std::env::var_os(variable).is_some_and(|value| value == "1");
        let all = Properties::of_all()?;
        let timeout = Some(read_timeout()?);
        let tunes = !is_set("FLOWRIG_SKIP_TUNING");
        let nano_batches = NanoBatches::of_environment(tunes)?;
        let gpu = |properties: Properties| Self {
            is_hopper: properties.capability == 90 && !is_set("FLOWRIG_CUDA_PORTABLE"),
            has_fp8: properties.capability >= FP8_CAPABILITY && !is_set("FLOWRIG_CUDA_PORTABLE"),
            tunes,
            nano_batches,
            memory_share: 0.9,
            cache: DiskCache::of_user(),
            timeout,
            properties,
        };
        Ok(all.into_iter().map(gpu).collect())
    }

    /// Returns the compiler of this GPU's kernels, or says why flowrig cannot use the GPU.
    pub(crate) fn compiler(&self) -> io::Result<&'static Compiler> {
        let Properties { name, capability, driver_version, .. } = &self.properties;
        let reason = if *capability < MIN_CAPABILITY {
            let (major, minor) = (capability / 10, capability % 10);
            format!(
                "the {name} has compute capability {major}.{minor}, but flowrig's CUDA kernels need Ampere (8.0) or \
                 later; use --device gpu"
            )
        } else if *driver_version < MIN_DRIVER {
            format!("NVIDIA's driver supports only {}; install version 525 or later", self.properties.driver())
        } else {
            return Compiler::for_gpu(&self.properties);
        };
        Err(io::Error::new(io::ErrorKind::Unsupported, reason))
    }

    /// Returns all that the bits of results depend on. The driver is no part of it, since it gets machine code.
    pub fn identity(&self) -> io::Result<String> {
        // Only on Hopper does the architecture's name tell that `FLOWRIG_CUDA_PORTABLE` is set.
        let leaves_out_fp8 = self.properties.capability >= FP8_CAPABILITY && !self.has_fp8;
        Ok(format!("{self}, {}{}", self.compiler()?, if leaves_out_fp8 { ", without FP8" } else { "" }))
    }

    /// Returns NVRTC's name for the machine code that runs here.
    pub(crate) fn architecture(&self) -> String {
        format!("sm_{}{}", self.properties.capability, if self.is_hopper { "a" } else { "" })
    }

    pub(crate) fn overlaps_kernels(&self) -> bool {
        self.is_hopper && self.properties.driver_version >= OVERLAPPING_DRIVER
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Properties { name, multiprocessors, .. } = &self.properties;
        write!(formatter, "{name} through CUDA, with {multiprocessors} multiprocessors as {}", self.architecture())
    }
}
