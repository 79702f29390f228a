//! Runs a command on ranks of its own, and stands in for them: signals and input go to them, and their result is this
//! process's.

use std::fmt;
use std::io::{self, IsTerminal};
use std::process::{Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures_util::StreamExt;
use tracing::info;

use super::Plan;
use super::child::{Child, POLL};
use crate::commands::listen::stop_signals;

/// The launcher may pass on rank 0's report that it is ready this much later than its line in the log.
const REPORT_DELAY: Duration = Duration::from_millis(500);

/// The ranks have failed, and there is nothing to add to what they have said.
#[derive(Debug)]
pub struct AlreadyReported;

impl fmt::Display for AlreadyReported {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("the ranks have failed")
    }
}

impl std::error::Error for AlreadyReported {}

/// Runs a server, and passes each stop signal on to it. One that is still loading has nothing to drain.
pub fn serve(plan: &Plan) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut signals = stop_signals()?;
        let (mut child, ready) = Child::spawn_server(&mut command(plan)?)?;
        let mut is_ready = false;
        loop {
            if let Some(status) = child.process.try_wait()? {
                return result_of(status);
            }
            if tokio::time::timeout(POLL, signals.next()).await.is_ok() {
                is_ready = is_ready || ready.recv_timeout(REPORT_DELAY).is_ok();
                ensure!(is_ready, "a signal has stopped the ranks before they were ready");
                child.ask_to_stop();
            }
        }
    })
}

/// Runs a batch job. A signal ends this process as it would end a single one, and the ranks with it.
pub fn run_batch(plan: &Plan) -> Result<()> {
    let mut child = Child::spawn(&mut command(plan)?)?;
    result_of(child.process.wait()?)
}

/// Runs a chat. Its input is copied, since only the foreground's process group may read a terminal.
pub fn chat(plan: &Plan) -> Result<()> {
    if io::stdin().is_terminal() {
        eprintln!("A chat on ranks shows no prompt. Type a message, or press Ctrl-D to leave.");
    }
    let mut child = Child::spawn(command(plan)?.stdin(Stdio::piped()))?;
    if let Some(mut input) = child.process.stdin.take() {
        thread::spawn(move || io::copy(&mut io::stdin(), &mut input));
    }
    result_of(child.process.wait()?)
}

fn command(plan: &Plan) -> Result<Command> {
    if let Some((mpiexec, count)) = &plan.rerun.ranks {
        info!("starting {count} ranks with {}", mpiexec.display());
    }
    plan.rerun.command()
}

fn result_of(status: ExitStatus) -> Result<()> {
    match status.code() {
        Some(0) => Ok(()),
        Some(1) => bail!(AlreadyReported),
        _ => bail!("a rank or its launcher has died: mpiexec has ended with {status}"),
    }
}
