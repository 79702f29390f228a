//! `--data-parallel-size` runs a router on the user's port, and its workers on loopback.
//!
//! A worker has the user's flags, and so the same API keys. It takes a free port, and names it on its standard output
//! once it is ready.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use flowrig_cpu::machine;
use flowrig_router::Router;
use flowrig_runtime::settings::WorkerShare;
use futures_util::{StreamExt, stream};
use tokio::sync::Notify;
use tracing::{error, info};

use super::Plan;
use super::child::{Child, POLL, is_child};
use crate::cli::{ListenOptions, RouteOptions};
use crate::commands::listen::{Port, stop_signals};
use crate::commands::{network_runtime, route};

/// This holds a worker's index, the number of workers, and the bytes of memory for each.
const SHARE_VARIABLE: &str = "FLOWRIG_WORKER_SHARE";
/// Workers have no requests left when they are told to stop, so one that takes longer than this is killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns this process's share of the machine, if it is a worker or one of a worker's ranks.
pub fn own_share() -> Option<WorkerShare> {
    let text = std::env::var(SHARE_VARIABLE).ok().filter(|_| is_child())?;
    let mut numbers = text.split(' ').map_while(|number| number.parse().ok());
    Some(WorkerShare { index: numbers.next()?, count: numbers.next()?, memory: numbers.next()? })
}

struct Worker {
    share: WorkerShare,
    child: Child,
    reports: Receiver<u16>,
    /// This is `None` until the worker is ready.
    port: Option<u16>,
}

impl Worker {
    fn start(plan: &Plan, share: WorkerShare, port: u16) -> Result<Self> {
        let mut rerun = plan.rerun.clone();
        rerun.flags.extend(["--host=127.0.0.1".into(), format!("--port={port}")]);
        let mut command = rerun.command()?;
        command.env(SHARE_VARIABLE, format!("{} {} {}", share.index, share.count, share.memory));
        let (child, reports) = Child::spawn_server(&mut command)?;
        info!("worker {} is process {}", share.index, child.process.id());
        Ok(Self { share, child, reports, port: None })
    }

    /// Notes whether the worker is ready, and starts it again if it has died. One that dies before it is ready would
    /// only do so again, so that is an error.
    fn tend(&mut self, plan: &Plan) -> Result<()> {
        let index = self.share.index;
        if let Ok(port) = self.reports.try_recv() {
            info!("worker {index} listens on 127.0.0.1:{port}");
            self.port = Some(port);
        }
        let Some(status) = self.child.process.try_wait()? else { return Ok(()) };
        let Some(port) = self.port else { bail!("worker {index} has ended before it was ready, with {status}") };
        error!("worker {index} has ended with {status}; the others take its requests while it starts again");
        *self = Self::start(plan, self.share, port)?;
        Ok(())
    }
}

/// Starts the workers, and routes requests to them until a stop signal comes or one cannot be started again.
pub fn serve(plan: &Plan, listen: &ListenOptions, port: Port) -> Result<()> {
    // Memory is divided before any worker loads, so that a late or restarted one gets no less.
    let memory = machine::available_memory() / plan.workers;
    let start = |index| Worker::start(plan, WorkerShare { index, count: plan.workers, memory }, 0);
    let mut workers = (0..plan.workers).map(start).collect::<Result<Vec<_>>>()?;
    let ports = loop {
        workers.iter_mut().try_for_each(|worker| worker.tend(plan))?;
        match workers.iter().map(|worker| worker.port).collect::<Option<Vec<_>>>() {
            Some(ports) => break ports,
            None => std::thread::sleep(POLL),
        }
    };
    let options = RouteOptions::for_workers(ports.iter().map(|port| format!("http://127.0.0.1:{port}")))?;
    let routing = route::routing(&options, listen)?;
    let runtime = network_runtime()?;
    let result = runtime.block_on(async {
        let router = Router::start(routing).await.map_err(anyhow::Error::msg)?;
        let failure = Notify::new();
        let signals = Box::pin(stream::select(stop_signals()?, stream::once(failure.notified())));
        let mut own_signals = stop_signals()?;
        let (listener, http) = port.listen()?;
        let tending = async {
            // Once the router drains, a worker that ends stays down.
            while tokio::time::timeout(POLL, own_signals.next()).await.is_err() {
                workers.iter_mut().try_for_each(|worker| worker.tend(plan)).inspect_err(|_| failure.notify_one())?;
            }
            Ok(())
        };
        tokio::join!(flowrig_router::serve(listener, router, http, signals), tending).1
    });
    runtime.shutdown_background();
    stop(workers);
    result
}

/// Stops the workers that are ready, and kills the others.
fn stop(mut workers: Vec<Worker>) {
    workers.retain(|worker| worker.port.is_some());
    workers.iter_mut().for_each(|worker| worker.child.ask_to_stop());
    let deadline = Instant::now() + STOP_TIMEOUT;
    while !workers.is_empty() && Instant::now() < deadline {
        std::thread::sleep(POLL);
        workers.retain_mut(|worker| matches!(worker.child.process.try_wait(), Ok(None)));
    }
}
