//! Compiled kernels, and the sets of buffers that they are bound to. Each is made once and kept.

use std::collections::HashMap;

use wgpu::{BindGroup, BindGroupLayout, Buffer, ComputePipeline};

use super::connection::Connection;
use crate::adapter::MAX_BINDINGS;
use crate::kernel::Kernel;

const ARGUMENT_WORDS: usize = 20;

#[derive(Default)]
pub(super) struct Pipelines {
    compiled: HashMap<Kernel, (ComputePipeline, BindGroupLayout)>,
    /// The key is the number of buffers that are only read, and all the buffers. Kernels that agree on those share a
    /// group.
    bind_groups: HashMap<(u32, [Option<Buffer>; MAX_BINDINGS]), BindGroup>,
}

/// One launch of a kernel.
pub(super) struct Dispatch {
    pub kernel: Kernel,
    pipeline: ComputePipeline,
    buffers: BindGroup,
    arguments: [u32; ARGUMENT_WORDS],
    grid: [u32; 3],
}

impl Dispatch {
    pub fn encode(&self, pass: &mut wgpu::ComputePass) {
        let [x, y, z] = self.grid;
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.buffers, &[]);
        pass.set_immediates(0, bytemuck::bytes_of(&self.arguments));
        pass.dispatch_workgroups(x, y, z);
    }
}

impl Pipelines {
    pub fn compile(&mut self, connection: &Connection, kernel: Kernel) {
        self.compiled.entry(kernel).or_insert_with(|| create_pipeline(connection, kernel));
    }

    pub fn bind(
        &mut self,
        connection: &Connection,
        kernel: Kernel,
        buffers: &[&Buffer],
        words: &[usize],
        grid: [usize; 3],
    ) -> Dispatch {
        let (pipeline, layout) = self.compiled.entry(kernel).or_insert_with(|| create_pipeline(connection, kernel));
        let key = (kernel.bindings().0, std::array::from_fn(|index| buffers.get(index).copied().cloned()));
        let bind_group = self.bind_groups.entry(key).or_insert_with(|| {
            let entry =
                |(binding, buffer)| wgpu::BindGroupEntry { binding, resource: Buffer::as_entire_binding(buffer) };
            let entries = Vec::from_iter((0..).zip(buffers.iter().copied()).map(entry));
            connection.count_object();
            connection.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
        });
        let arguments = std::array::from_fn(|index| words.get(index).map_or(0, |&word| word as u32));
        let grid = grid.map(|count| count as u32);
        Dispatch { kernel, pipeline: pipeline.clone(), buffers: bind_group.clone(), arguments, grid }
    }

    /// A bind group keeps its buffers alive, so this must be called when one of them is replaced.
    pub fn forget_bind_groups(&mut self) {
        self.bind_groups.clear();
    }
}

fn create_pipeline(connection: &Connection, kernel: Kernel) -> (ComputePipeline, BindGroupLayout) {
    connection.count_object();
    let Connection { ref device, features, .. } = *connection;
    let label = format!("{kernel:?}");
    let (reads, writes) = kernel.bindings();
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
