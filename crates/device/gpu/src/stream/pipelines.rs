//! Compiled kernels, and the sets of buffers that they are bound to. Each is made once.

use std::collections::HashMap;

use wgpu::Buffer;

use super::{Counts, Stream};
use crate::Features;
use crate::kernel::Kernel;

pub(super) const ARGUMENT_WORDS: usize = 16;
const MAX_BINDINGS: usize = 8;

#[derive(Default)]
pub(super) struct Pipelines {
    compiled: HashMap<Kernel, (wgpu::ComputePipeline, wgpu::BindGroupLayout)>,
    /// By how many buffers are only read, and the buffers.
    pub bind_groups: HashMap<(u32, [Option<Buffer>; MAX_BINDINGS]), wgpu::BindGroup>,
}

impl Stream {
    /// Compiles a kernel now, so that no step has to.
    pub fn prepare(&mut self, kernel: Kernel) {
        self.pipelines.compiled.entry(kernel).or_insert_with(|| {
            Counts::add(&self.counts.objects, 1);
            compile(&self.device, kernel, self.features)
        });
    }

    pub(super) fn bind(&mut self, kernel: Kernel, buffers: &[&Buffer]) -> (wgpu::ComputePipeline, wgpu::BindGroup) {
        self.prepare(kernel);
        let (pipeline, layout) = &self.pipelines.compiled[&kernel];
        let key = (kernel.bindings().0, std::array::from_fn(|index| buffers.get(index).copied().cloned()));
        let bind_group = self.pipelines.bind_groups.entry(key).or_insert_with(|| {
            let entry =
                |(binding, buffer)| wgpu::BindGroupEntry { binding, resource: Buffer::as_entire_binding(buffer) };
            let entries = Vec::from_iter((0..).zip(buffers.iter().copied()).map(entry));
            Counts::add(&self.counts.objects, 1);
            self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
        });
        (pipeline.clone(), bind_group.clone())
    }
}

fn compile(
    device: &wgpu::Device,
    kernel: Kernel,
    features: Features,
) -> (wgpu::ComputePipeline, wgpu::BindGroupLayout) {
    let (label, (reads, writes)) = (format!("{kernel:?}"), kernel.bindings());
    let entry = |binding| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only: binding < reads },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    };
    let entries: Vec<_> = (0..reads + writes).map(entry).collect();
    let buffers = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
    let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label: None,
        bind_group_layouts: &[Some(&buffers)],
        immediate_size: 4 * ARGUMENT_WORDS as u32,
    });
    let shader = wgpu::ShaderModuleDescriptor {
        label: Some(&label),
        source: wgpu::ShaderSource::Wgsl(kernel.source(features).into()),
    };
    // SAFETY: the shaders are this crate's own. Their loops end, their divisors are not zero, and each operation checks
    // its sizes and indices before it records a kernel. The inserted checks would keep loops from being unrolled.
    #[allow(unsafe_code)]
    let module = unsafe { device.create_shader_module_trusted(shader, wgpu::ShaderRuntimeChecks::unchecked()) };
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some(&label),
        layout: Some(&layout),
        module: &module,
        entry_point: None,
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    });
    (pipeline, buffers)
}
