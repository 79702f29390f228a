//! Serves the model from this process, on hardware whose limits are measured.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;
use flowrig_cpu::machine;
use flowrig_device::backend::Meter;
use flowrig_protocol::http::{self, Keys};
use flowrig_runtime::backends::DeviceChoice;
use flowrig_runtime::settings::DEFAULT_MAX_NUM_SEQS;
use flowrig_runtime::{ModelFiles, ModelSettings, ModelToLoad, choose_hardware, start_service};
use flowrig_server::ServiceOptions;
use flowrig_server::upstream::Upstream;
use flowrig_weights::Weights;
use tokio::net::TcpSocket;
use tokio::runtime::Runtime;

use super::limit::Costs;
use super::workloads::Workload;
use crate::cli::BenchOptions;

/// All clients connect at once, and one that finds the queue full would try again only a second later.
const BACKLOG: u32 = 1 << 14;

/// What is known of a server only because it runs in this process.
pub struct Local {
    pub meter: Box<dyn Meter>,
    pub costs: Costs,
    /// The memory that was available before the model was loaded.
    pub memory_bytes: usize,
}

/// Returns the settings of the server. Unless a flag says otherwise, a local one runs all clients' requests at once.
pub fn settings(options: &BenchOptions) -> ModelSettings {
    let mut settings = options.model.settings();
    settings.threads = options.replay_threads.or(settings.threads);
    if options.model.max_num_seqs.is_none() && options.url.is_none() {
        let clients = Workload::all(options).map(|workload| workload.clients);
        settings.max_num_seqs = Some(clients.fold(DEFAULT_MAX_NUM_SEQS, usize::max));
    }
    settings
}

/// Starts the server on a free port, and connects to it.
pub fn serve(options: &BenchOptions, runtime: &Runtime) -> Result<(Upstream, Local)> {
    options.model.check()?;
    let settings = settings(options);
    let mut loader = choose_hardware(&settings, None)?;
    let files = ModelFiles::read(&settings)?;
    files.require_logits("`flowrig bench`")?;
    // A catalog's entry must be of the device that the flags name, so there the automatic choice stays with the CPU.
    if options.calibration.catalog.is_none() || !matches!(settings.device, DeviceChoice::Auto) {
        loader = loader.settle(&files)?;
    }
    let (service, local) = start_service(loader, files, None, ServiceOptions::default(), |loader, files| {
        let tensors = files.folder.tensors()?;
        let weights = Weights::find(&files.spec, &tensors)?;
        let model = ModelToLoad::served(&settings, &weights, &files.model);
        let hardware = &*loader.hardware;
        let costs = Costs::new(hardware, &weights, model.weight_format(hardware), model.cache_format(hardware));
        Ok(Local { costs, memory_bytes: machine::available_memory(), meter: loader.hardware.meter()? })
    })?;
    let socket = TcpSocket::new_v4()?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let listener = runtime.block_on(async { socket.listen(BACKLOG) })?;
    let url = format!("http://{}", listener.local_addr()?);
    // The server needs a key, since other users of this machine can reach its port.
    let key = format!("{:x}", rand::random::<u128>());
    let http = http::Options {
        keys: Keys::new(std::slice::from_ref(&key), false),
        sites: http::Sites::default(),
        cors: None,
        tls: Default::default(),
        root_path: Default::default(),
        response_store_bytes: 0,
        drain_timeout: Duration::ZERO,
    };
    runtime.spawn(flowrig_server::serve(listener, service, None, http, futures_util::stream::pending()));
    Ok((runtime.block_on(Upstream::connect(&url, Some(&key), None)).map_err(anyhow::Error::msg)?, local))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::cli::Command;

    #[test]
    fn all_clients_run_at_once_unless_a_flag_limits_them() {
        let running = |flags: &str| match Command::parse_from(format!("flowrig bench model {flags}").split(' ')) {
            Command::Bench(options) => settings(&options).max_num_seqs,
            _ => unreachable!(),
        };
        let flags = ["--workload batch", "--workload saturate,batch:300", "--workload saturate --max-num-seqs 8"];
        assert_eq!(flags.map(running), [256, 1024, 8].map(Some));
    }
}
