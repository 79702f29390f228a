//! Records kernels in order, submits them, and reads results back. It is the only module that talks to the driver.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use wgpu::{Buffer, BufferUsages};

use crate::shaders::Kernel;
use crate::{Adapter, Cooperative};

const ARGUMENT_WORDS: usize = 8;
/// Handing over a step in parts lets the GPU run one while the driver translates the next. One submission for the
/// whole step made a small model 1.6 times slower.
const KERNELS_PER_SUBMISSION: usize = 48;

pub(crate) struct Stream {
    device: wgpu::Device,
    queue: wgpu::Queue,
    pub cooperative: Option<Cooperative>,
    pub max_buffer_bytes: usize,
    /// The first error of the device. After it, nothing that comes back is trusted.
    failure: Arc<OnceLock<String>>,
    pipelines: HashMap<Kernel, (wgpu::ComputePipeline, wgpu::BindGroupLayout)>,
    bind_groups: HashMap<((u32, u32), Vec<Buffer>), wgpu::BindGroup>,
    recorded: Vec<Dispatch>,
    /// The lists of integers that this step's kernels read.
    tables: Buffer,
    table_words: Vec<u32>,
    readback: Buffer,
}

struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    buffers: wgpu::BindGroup,
    arguments: [u32; ARGUMENT_WORDS],
    workgroups: [u32; 3],
}

const STORAGE: BufferUsages = BufferUsages::STORAGE.union(BufferUsages::COPY_DST).union(BufferUsages::COPY_SRC);
const READBACK: BufferUsages = BufferUsages::MAP_READ.union(BufferUsages::COPY_DST);

fn create_buffer(device: &wgpu::Device, bytes: usize, usage: BufferUsages) -> Buffer {
    let size = bytes.max(1).next_multiple_of(16) as u64;
    device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
}

impl Stream {
    pub fn new(adapter: &Adapter) -> io::Result<Self> {
        let ((device, queue), failure) = (adapter.open()?, Arc::<OnceLock<String>>::default());
        let (on_error, on_loss) = (Arc::clone(&failure), Arc::clone(&failure));
        device.on_uncaptured_error(Arc::new(move |error| _ = on_error.set(error.to_string())));
        device.set_device_lost_callback(move |_, reason| _ = on_loss.set(format!("the device was lost ({reason})")));
        Ok(Self {
            cooperative: adapter.cooperative,
            max_buffer_bytes: adapter.max_buffer_bytes,
            failure,
            pipelines: HashMap::new(),
            bind_groups: HashMap::new(),
            recorded: Vec::new(),
            tables: create_buffer(&device, 0, STORAGE),
            table_words: Vec::new(),
            readback: create_buffer(&device, 0, READBACK),
            device,
            queue,
        })
    }

    pub fn check(&self) -> io::Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(io::Error::other(format!("the GPU has failed: {failure}"))))
    }

    /// Filled with zeros.
    pub fn buffer(&self, bytes: usize) -> io::Result<Buffer> {
        if bytes > self.max_buffer_bytes {
            let limit = self.max_buffer_bytes;
            return Err(io::Error::other(format!(
                "this GPU binds at most {limit} bytes at once, not {bytes}; lower --max-num-batched-tokens"
            )));
        }
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let buffer = create_buffer(&self.device, bytes, STORAGE);
        match pollster::block_on(scope.pop()) {
            Some(_) => Err(io::Error::new(
                io::ErrorKind::OutOfMemory,
                "the GPU's memory is full; use --quantization int8 or a smaller model",
            )),
            None => self.check().map(|()| buffer),
        }
    }

    /// Waits for the copy, so that its staging memory is freed.
    pub fn upload(&mut self, bytes: &[u8]) -> io::Result<Buffer> {
        let buffer = self.buffer(bytes.len())?;
        self.write(&buffer, 0, bytes);
        self.read(&[]).map(|_| buffer)
    }

    /// Comes after the kernels recorded so far.
    pub fn write(&mut self, buffer: &Buffer, offset: usize, bytes: &[u8]) {
        if !self.recorded.is_empty() {
            self.submit(&[]);
        }
        self.queue.write_buffer(buffer, offset as u64, bytes);
    }

    /// Appends to the tables, and returns the index of the first word. They last until the step ends.
    pub fn table(&mut self, words: impl IntoIterator<Item = usize>) -> usize {
        let start = self.table_words.len();
        self.table_words.extend(words.into_iter().map(|word| word as u32));
        let (bytes, mut unsent) = (size_of_val(&self.table_words[..]), start);
        if bytes as u64 > self.tables.size() {
            (self.tables, unsent) = (create_buffer(&self.device, 4 * bytes, STORAGE), 0);
            self.bind_groups.clear();
        }
        self.queue.write_buffer(&self.tables, 4 * unsent as u64, bytemuck::cast_slice(&self.table_words[unsent..]));
        start
    }

    pub fn tables(&self) -> Buffer {
        self.tables.clone()
    }

    /// Compiles a kernel now, so that no step has to.
    pub fn prepare(&mut self, kernel: Kernel) {
        self.pipelines.entry(kernel).or_insert_with(|| compile(&self.device, kernel, self.cooperative));
    }

    pub fn dispatch(&mut self, kernel: Kernel, buffers: &[&Buffer], words: &[usize], workgroups: [usize; 3]) {
        self.prepare(kernel);
        let (pipeline, layout) = &self.pipelines[&kernel];
        let key = (kernel.bindings(), buffers.iter().copied().cloned().collect());
        let bind_group = self.bind_groups.entry(key).or_insert_with(|| {
            let entry = |(binding, buffer): (u32, _)| wgpu::BindGroupEntry {
                binding,
                resource: Buffer::as_entire_binding(buffer),
            };
            let entries: Vec<_> = (0..).zip(buffers.iter().copied()).map(entry).collect();
            self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
        });
        self.recorded.push(Dispatch {
            pipeline: pipeline.clone(),
            buffers: bind_group.clone(),
            arguments: std::array::from_fn(|index| words.get(index).map_or(0, |&word| word as u32)),
            workgroups: workgroups.map(|count| count as u32),
        });
        if self.recorded.len() == KERNELS_PER_SUBMISSION {
            self.submit(&[]);
        }
    }

    fn submit(&mut self, copies: &[(&Buffer, Range<usize>)]) {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for Dispatch { pipeline, buffers, arguments, workgroups: [x, y, z] } in self.recorded.drain(..) {
            pass.set_pipeline(&pipeline);
            pass.set_bind_group(0, &buffers, &[]);
            pass.set_immediates(0, bytemuck::bytes_of(&arguments));
            pass.dispatch_workgroups(x, y, z);
        }
        drop(pass);
        let mut offset = 0;
        for (buffer, words) in copies.iter().filter(|(_, words)| !words.is_empty()) {
            encoder.copy_buffer_to_buffer(
                buffer,
                4 * words.start as u64,
                &self.readback,
                offset,
                4 * words.len() as u64,
            );
            offset += 4 * words.len() as u64;
        }
        self.queue.submit([encoder.finish()]);
    }

    /// Hands over what is left of a step, without waiting for it.
    pub fn end_step(&mut self) -> io::Result<()> {
        if !self.recorded.is_empty() {
            self.submit(&[]);
        }
        self.table_words.clear();
        self.check()
    }

    /// Waits for all kernels, and returns these words one after the other.
    pub fn read(&mut self, parts: &[(&Buffer, Range<usize>)]) -> io::Result<Vec<f32>> {
        let len: usize = parts.iter().map(|(_, words)| words.len()).sum();
        if 4 * len as u64 > self.readback.size() {
            self.readback = create_buffer(
                &self.device,
                (4 * len).next_power_of_two().min(self.max_buffer_bytes.max(4 * len)),
                READBACK,
            );
        }
        self.submit(parts);
        let slice = self.readback.slice(..4 * len.max(1) as u64);
        slice.map_async(wgpu::MapMode::Read, drop);
        let waited = self.device.poll(wgpu::PollType::wait_indefinitely());
        self.check().and(waited.map_err(io::Error::other))?;
        let words = bytemuck::pod_collect_to_vec(&slice.get_mapped_range().map_err(io::Error::other)?[..4 * len]);
        self.readback.unmap();
        Ok(words)
    }
}

fn compile(
    device: &wgpu::Device,
    kernel: Kernel,
    cooperative: Option<Cooperative>,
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
        source: wgpu::ShaderSource::Wgsl(kernel.source(cooperative).into()),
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
