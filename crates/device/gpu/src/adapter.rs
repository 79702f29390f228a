//! Finds the machine's GPUs, which wgpu calls adapters, and opens one.

use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

use wgpu::{Backend, Backends, DeviceType};

use crate::features::{Cooperative, FEATURES_VARIABLE, Features, UnknownFeature};
use crate::visible;

/// Without cooperative matrices, a kernel needs at most this much workgroup memory, and this many buffers.
const WORKGROUP_BYTES: u32 = 32 << 10;
pub(crate) const MAX_BINDINGS: usize = 8;
const DEFAULT_MEMORY_SHARE: f64 = 0.9;

/// One GPU as one API reaches it. Each program that is compiled for it opens it anew.
#[derive(Clone, Debug)]
pub struct Adapter {
    inner: wgpu::Adapter,
    /// The features that kernels will use. A caller may turn some off.
    pub features: Features,
    /// The size of the largest buffer that a kernel can bind. Tests lower it.
    pub max_buffer_bytes: usize,
}

/// The kinds of GPU, from the most preferred to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Only this kind has memory of its own. The others use the host's.
    Discrete,
    Apple,
    Integrated,
    Virtual,
    Software,
}

#[derive(Debug, thiserror::Error)]
pub enum NoAdapter {
    #[error(
        "no GPU was found that Vulkan, Metal or DirectX 12 can use; install its driver, and on Linux the Vulkan loader \
         (libvulkan1), or use --device cpu"
    )]
    NoDriver,
    #[error("{0} names no GPU of this machine; give it their numbers, or use --device cpu")]
    Hidden(&'static str),
    #[error(transparent)]
    Features(#[from] UnknownFeature),
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Discrete => "discrete",
            Self::Apple => "Apple",
            Self::Integrated => "integrated",
            Self::Virtual => "virtual",
            Self::Software => "software",
        }
    }
}

impl Adapter {
    /// Returns the usable adapters, the best first, or an error if there are none. An adapter's allocations fail beyond
    /// `memory_share` of the memory that is free, instead of spilling into the host's memory.
    pub fn all(memory_share: Option<f64>) -> Result<Vec<Self>, NoAdapter> {
        let mut settings = wgpu::InstanceDescriptor::new_without_display_handle();
        settings.flags = wgpu::InstanceFlags::empty().with_env();
        settings.backends = Backends::PRIMARY;
        settings.memory_budget_thresholds.for_resource_creation =
            Some((100.0 * memory_share.unwrap_or(DEFAULT_MEMORY_SHARE)).round() as u8);
        let found = pollster::block_on(wgpu::Instance::new(settings).enumerate_adapters(Backends::PRIMARY));
        let can_run_kernels = |adapter: &wgpu::Adapter| {
            adapter.features().contains(wgpu::Features::IMMEDIATES)
                && adapter.limits().max_compute_workgroup_storage_size >= WORKGROUP_BYTES
                && adapter.limits().max_storage_buffers_per_shader_stage >= MAX_BINDINGS as u32
        };
        let (found, hidden_by) = visible::filter(found);
        let mut all = found.into_iter().filter(can_run_kernels).map(Self::new).collect::<Result<Vec<_>, _>>()?;
        all.sort_by_key(|adapter| {
            (adapter.kind(), Features::of(&adapter.inner).cooperative.is_none(), adapter.api() == "Dx12")
        });
        if all.is_empty() { Err(hidden_by.map_or(NoAdapter::NoDriver, NoAdapter::Hidden)) } else { Ok(all) }
    }

    /// Returns `false` if the machine certainly has no GPU. It looks only at device files, since loading drivers is
    /// slow.
    pub fn may_be_installed() -> bool {
        let has_entry = |folder: &str, start: &str| {
            let mut entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
            entries.any(|entry| entry.file_name().to_string_lossy().starts_with(start))
        };
        let nodes = [("/dev", "nvidia"), ("/dev", "dxg"), ("/dev/dri", "renderD")];
        !cfg!(target_os = "linux") || nodes.into_iter().any(|(folder, start)| has_entry(folder, start))
    }

    /// Returns the best adapter with and without each optional feature. If there is none, the test is skipped, or fails
    /// in CI.
    #[doc(hidden)]
    pub fn for_tests() -> Vec<Self> {
        let Ok(best) = Self::all(None).map(|mut all| all.remove(0)) else {
            assert!(std::env::var_os("CI").is_none(), "CI needs a Vulkan driver");
            let test = std::thread::current().name().unwrap_or("a test").to_owned();
            // The test harness would capture `eprintln!`.
            writeln!(io::stderr(), "skipped the GPU in {test}: there is no adapter").ok();
            return Vec::new();
        };
        let fewer =
            ["subgroups,integer-dot", "f16", "none"].map(|list| best.features.within(list).expect("they are known"));
        // This variant imitates Apple's GPUs, and those whose subgroups may be narrower than their widest.
        let unlike = |own: Cooperative| Cooperative {
            subgroup_size: (2 * own.subgroup_size).min(64),
            needs_scalars: true,
            ..own
        };
        let unlike = Features { cooperative: best.features.cooperative.map(unlike), ..best.features };
        let mut all = Vec::from_iter([best.features, unlike].into_iter().chain(fewer));
        all.dedup();
        all.into_iter().map(|features| Self { features, ..best.clone() }).collect()
    }

    fn new(inner: wgpu::Adapter) -> Result<Self, UnknownFeature> {
        let limits = inner.limits();
        let offered = Features::of(&inner);
        let max_buffer_bytes =
            limits.max_buffer_size.min(limits.max_storage_buffer_binding_size).min(u32::MAX.into()) as usize;
        let list = std::env::var_os(FEATURES_VARIABLE).filter(|list| !list.is_empty());
        let features = list.map_or(Ok(offered), |list| offered.within(&list.to_string_lossy()))?;
        Ok(Self { features, max_buffer_bytes, inner })
    }

    pub fn kind(&self) -> Kind {
        let info = self.inner.get_info();
        match info.device_type {
            _ if info.backend == Backend::Metal && info.name.starts_with("Apple M") => Kind::Apple,
            DeviceType::DiscreteGpu => Kind::Discrete,
            DeviceType::IntegratedGpu => Kind::Integrated,
            DeviceType::VirtualGpu | DeviceType::Other => Kind::Virtual,
            DeviceType::Cpu => Kind::Software,
        }
    }

    pub fn name(&self) -> String {
        self.inner.get_info().name
    }

    pub fn api(&self) -> String {
        format!("{:?}", self.inner.get_info().backend)
    }

    pub fn driver(&self) -> String {
        let info = self.inner.get_info();
        format!("{} {}", info.driver, info.driver_info).trim().into()
    }

    /// Returns the GPU's name, API, features and driver, which is all that the exact bits of its results depend on.
    pub fn identity(&self) -> String {
        format!("{self}, driver {}", self.driver())
    }

    pub(crate) fn open(&self) -> io::Result<(wgpu::Device, wgpu::Queue)> {
        let mut settings = wgpu::DeviceDescriptor {
            required_features: self.features.required() | (self.inner.features() & wgpu::Features::TIMESTAMP_QUERY),
            required_limits: self.inner.limits(),
            // The allocator then takes memory in smaller pieces, and leaves less of it unused.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        if self.features.cooperative.is_some() {
            // SAFETY: the one experimental feature is used only by this crate's own shaders, in a shape that the
            // adapter lists.
            #[allow(unsafe_code)]
            let token = unsafe { wgpu::ExperimentalFeatures::enabled() };
            settings.experimental_features = token;
        }
        // wgpu panics if a driver lacks a feature that it has listed.
        let opened = catch_unwind(AssertUnwindSafe(|| pollster::block_on(self.inner.request_device(&settings))));
        let lacking = format!("its driver refused a feature; {FEATURES_VARIABLE} can leave some out");
        opened
            .map_or(Err(lacking), |opened| opened.map_err(|error| error.to_string()))
            .map_err(|error| io::Error::other(format!("{self} could not be opened ({error}); use --device cpu")))
    }
}

impl std::fmt::Display for Adapter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} through {}, with {}", self.name(), self.api(), self.features)
    }
}
