//! A server in this process, on a machine whose limits are measured.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;
use flowrig_cpu::{Cpu, Peaks, machine};
use flowrig_model::Weights;
use flowrig_protocol::http::{self, Keys};
use flowrig_server::ServiceOptions;
use flowrig_server::upstream::Upstream;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use super::gpu::MeasuredGpu;
use super::limit::Costs;
use crate::cli::{BenchOptions, DeviceKind};
use crate::load::{Hardware, Part, SmallFiles, choose_hardware};

/// Far more than the caches that a thread can use.
const READ_BYTES: usize = 1 << 30;
const READ_BYTES_PER_THREAD: usize = 64 << 20;

pub struct Machine {
    cpu: Cpu,
    pub kernels: &'static str,
    pub threads: usize,
    /// Before the model was loaded.
    pub memory_bytes: usize,
    pub costs: Costs,
}

impl Machine {
    pub fn measure(&mut self) -> Result<Peaks> {
        let bytes = READ_BYTES.max(self.threads * READ_BYTES_PER_THREAD).min(machine::available_memory() / 2);
        Ok(self.cpu.measure_peaks(bytes)?)
    }
}

/// With the CPU that it runs on, or else the GPU.
pub fn serve(bench: &BenchOptions, runtime: &Runtime) -> Result<(Upstream, Option<Machine>, Option<MeasuredGpu>)> {
    let options = &bench.model;
    let (mut hardware, files) = (choose_hardware(options, None)?, SmallFiles::read(options)?);
    // A catalog's entry must be of the device that the flags name.
    if bench.calibration.catalog.is_none() || options.device != DeviceKind::Auto {
        hardware = files.settle(hardware, options)?;
    }
    let costs = {
        let tensors = files.folder.tensors()?;
        let weights = Weights::find(&files.spec, &tensors)?;
        let (format, cache) = hardware.formats(options, &Part::served(options, &weights, &files.model));
        Costs::new(&weights, format, cache)
    };
    let (machine, gpu) = match &hardware {
        Hardware::Cpu(cores) => {
            let (isa, threads, memory_bytes) = (cores.isa, cores.threads, machine::available_memory());
            (Some(Machine { cpu: Cpu::new(isa, threads)?, kernels: isa.name(), threads, memory_bytes, costs }), None)
        }
        Hardware::Gpu(card) => (None, Some(MeasuredGpu::new(&card.adapter, costs)?)),
    };
    let service = files.start(&hardware, options, None, ServiceOptions::default())?;
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
    // Others on this machine can reach the port.
    let (url, key) = (format!("http://{}", listener.local_addr()?), format!("{:x}", rand::random::<u128>()));
    let http = http::Options {
        keys: Keys::new(std::slice::from_ref(&key), false),
        sites: http::Sites::default(),
        cors: None,
        response_store_bytes: 0,
        drain_timeout: Duration::ZERO,
    };
    runtime.spawn(flowrig_server::serve(listener, service, None, http, futures_util::stream::pending()));
    Ok((runtime.block_on(Upstream::connect(&url, Some(&key), None)).map_err(anyhow::Error::msg)?, machine, gpu))
}
