//! Finds GPUs, and opens one.

use std::io::{self, Write};

use wgpu::{Backend, Backends, CooperativeScalarType, DeviceType, Features};

use crate::Cooperative;

/// The largest tile of cooperative matrices needs this much workgroup memory, and the other kernels that much.
const COOPERATIVE_WORKGROUP_BYTES_PER_SIDE: usize = 3 << 10;
const PLAIN_WORKGROUP_BYTES: u32 = 32 << 10;
/// Allocations fail beyond this share of the GPU's memory, instead of spilling into the host's.
const MEMORY_PERCENT: u8 = 90;

#[derive(Clone, Debug)]
pub struct Adapter {
    inner: wgpu::Adapter,
    /// May be set to `None`.
    pub cooperative: Option<Cooperative>,
    /// May be lowered.
    pub max_buffer_bytes: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("no GPU was found that Vulkan, Metal or DirectX 12 can use; install its driver, or use --device cpu")]
pub struct NoAdapter;

impl Adapter {
    /// Best first.
    pub fn all() -> Vec<Self> {
        let mut settings = wgpu::InstanceDescriptor::new_without_display_handle();
        settings.flags = wgpu::InstanceFlags::empty().with_env();
        settings.memory_budget_thresholds.for_resource_creation = Some(MEMORY_PERCENT);
        let found = pollster::block_on(wgpu::Instance::new(settings).enumerate_adapters(Backends::PRIMARY));
        let is_able = |adapter: &wgpu::Adapter| {
            adapter.features().contains(Features::IMMEDIATES)
                && adapter.limits().max_compute_workgroup_storage_size >= PLAIN_WORKGROUP_BYTES
        };
        let mut all: Vec<_> = found.into_iter().filter(is_able).map(Self::new).collect();
        let order = [
            DeviceType::DiscreteGpu,
            DeviceType::IntegratedGpu,
            DeviceType::VirtualGpu,
            DeviceType::Other,
            DeviceType::Cpu,
        ];
        all.sort_by_key(|adapter| {
            (order.iter().position(|&kind| kind == adapter.inner.get_info().device_type), adapter.cooperative.is_none())
        });
        all
    }

    pub fn best() -> Result<Self, NoAdapter> {
        Self::all().into_iter().next().ok_or(NoAdapter)
    }

    /// The best adapter with and without its optional features. With none, a test is skipped, except in CI.
    #[doc(hidden)]
    pub fn for_tests() -> Vec<Self> {
        let Ok(best) = Self::best() else {
            assert!(std::env::var_os("CI").is_none(), "CI needs a Vulkan driver");
            // Straight to the stream, which the test harness does not capture.
            writeln!(
                io::stderr(),
                "skipped the GPU in {}: there is no adapter",
                std::thread::current().name().unwrap_or("a test")
            )
            .ok();
            return Vec::new();
        };
        let plain = best.cooperative.map(|_| Self { cooperative: None, ..best.clone() });
        [best].into_iter().chain(plain).collect()
    }

    fn new(inner: wgpu::Adapter) -> Self {
        let limits = inner.limits();
        let max_buffer_bytes =
            limits.max_buffer_size.min(limits.max_storage_buffer_binding_size).min(u32::MAX.into()) as usize;
        Self { cooperative: cooperative(&inner), max_buffer_bytes, inner }
    }

    /// Whether its memory is its own, and not the host's.
    pub fn is_discrete(&self) -> bool {
        self.inner.get_info().device_type == DeviceType::DiscreteGpu
    }

    pub(crate) fn open(&self) -> io::Result<(wgpu::Device, wgpu::Queue)> {
        let mut settings = wgpu::DeviceDescriptor {
            required_features: Features::IMMEDIATES,
            required_limits: self.inner.limits(),
            ..Default::default()
        };
        if self.cooperative.is_some() {
            settings.required_features |= COOPERATIVE_FEATURES;
            // SAFETY: the one experimental feature is used only by this crate's own shaders, in a shape that the
            // adapter lists.
            #[allow(unsafe_code)]
            let token = unsafe { wgpu::ExperimentalFeatures::enabled() };
            settings.experimental_features = token;
        }
        pollster::block_on(self.inner.request_device(&settings))
            .map_err(|error| io::Error::other(format!("{self} could not be opened ({error}); use --device cpu")))
    }
}

const COOPERATIVE_FEATURES: Features =
    Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16).union(Features::SUBGROUP);

/// The kernels count strides in vectors, as only Vulkan does, and must know the size of a subgroup.
fn cooperative(adapter: &wgpu::Adapter) -> Option<Cooperative> {
    let (info, workgroup_bytes) = (adapter.get_info(), adapter.limits().max_compute_workgroup_storage_size as usize);
    let is_usable = info.backend == Backend::Vulkan
        && adapter.features().contains(COOPERATIVE_FEATURES)
        && info.subgroup_min_size == info.subgroup_max_size;
    let shapes = adapter.cooperative_matrix_properties().into_iter().filter(|shape| {
        (shape.ab_type, shape.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
            && [shape.n_size, shape.k_size] == [shape.m_size; 2]
            && !shape.saturating_accumulation
    });
    let side = shapes
        .map(|shape| shape.m_size as usize)
        .filter(|side| side * COOPERATIVE_WORKGROUP_BYTES_PER_SIDE <= workgroup_bytes)
        .max()?;
    is_usable.then_some(Cooperative { side, subgroup_size: info.subgroup_min_size as usize })
}

impl std::fmt::Display for Adapter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let info = self.inner.get_info();
        write!(f, "{} through {:?}", info.name, info.backend)?;
        self.cooperative
            .map_or(Ok(()), |Cooperative { side, .. }| write!(f, ", with {side}x{side} cooperative matrices"))
    }
}
