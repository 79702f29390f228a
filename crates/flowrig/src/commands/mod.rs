//! Starts the log, runs the subcommand that the command line names, and turns its result into an exit status.

mod batch;
mod bench;
mod chat;
mod check;
mod devices;
mod dry_run;
mod listen;
mod log;
mod perplexity;
mod planner;
mod quantize;
mod replace;
mod route;
mod serve;
mod spawn;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::CommandFactory;
use flowrig_checkpoint::read_text;
use flowrig_cpu::machine;
use flowrig_runtime::{Launch, LaunchOptions};
use tokio::runtime::Runtime;
use tracing_subscriber::filter::LevelFilter;

use self::spawn::Plan;
use self::spawn::ranks::AlreadyReported;
use crate::cli::{self, Command, ModelOptions};

/// The compute threads use every core, so each thread for I/O takes time from them.
const CORES_PER_IO_THREAD: usize = 8;
/// The options with which commands other than `serve` run their MPI ranks.
const OFFLINE: LaunchOptions =
    LaunchOptions { step_timeout: Duration::from_secs(3600), drains: false, transfers_kv: false };

/// Runs the whole `flowrig` command. It is not part of the library's API.
pub fn run_command() -> ExitCode {
    let mut launch = Launch::default();
    let result = run(cli::parse(spawn::arguments()), &mut launch);
    if let Err(error) = &result
        && !error.is::<AlreadyReported>()
    {
        writeln!(std::io::stderr(), "error: {}", printable(&format!("{error:#}"))).ok();
    }
    launch.end();
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Reads a text for a model. Line ends are unified, so that its tokens do not depend on the system that saved it.
fn read_prose(path: &Path) -> Result<String> {
    Ok(read_text(path)?.replace("\r\n", "\n").replace('\r', "\n"))
}

fn run(command: Command, launch: &mut Launch) -> Result<()> {
    let level = if matches!(command, Command::Chat(_)) { LevelFilter::WARN } else { LevelFilter::INFO };
    let _log = log::start(level, matches!(command, Command::Serve(_) | Command::Route(_)))?;
    match command {
        Command::Serve(options) => serve::run(&options, launch),
        Command::Route(options) => route::run(&options),
        Command::RunBatch(options) if options.dry_run || options.url.is_some() => batch::run(&options, None),
        Command::RunBatch(options) => {
            run_offline(&options.model, launch, spawn::ranks::run_batch, |launch| batch::run(&options, Some(launch)))
        }
        Command::Chat(options) => {
            run_offline(&options.model, launch, spawn::ranks::chat, |launch| chat::run(&options, launch))
        }
        Command::Bench(options) => bench::run(&options),
        Command::Simulate(options) => planner::simulate::run(&options),
        Command::Plan(options) => planner::plan::run(&options),
        Command::Quantize(options) => quantize::run(&options),
        Command::Perplexity(options) => perplexity::run(&options),
        Command::Devices(options) if options.check => check::run(&options),
        Command::Devices(options) => devices::run(options.json),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "flowrig", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
    }
}

/// Runs `lead` with the model, unless this process has to `start_ranks` that will do so.
fn run_offline(
    options: &ModelOptions,
    launch: &mut Launch,
    start_ranks: fn(&Plan) -> Result<()>,
    lead: impl FnOnce(&Launch) -> Result<()>,
) -> Result<()> {
    let settings = options.settings();
    settings.ranks.require_one_worker()?;
    if spawn::is_needed(&settings)? { start_ranks(&Plan::new(options)?) } else { launch.run(&settings, OFFLINE, lead) }
}

/// Blanks out control characters, since a damaged file may put anything into a message.
fn printable(message: &str) -> String {
    message.replace(char::is_control, " ")
}

/// Returns how many grammars and large request bodies of one API key may be processed at once. That is half of Tokio's
/// blocking threads.
fn compilers_per_key() -> usize {
    machine::threads().max(2)
}

/// Starts Tokio for a process whose cores are busy with a model.
fn network_runtime() -> Result<Runtime> {
    runtime_with(machine::threads().div_ceil(CORES_PER_IO_THREAD))
}

fn runtime_with(threads: usize) -> Result<Runtime> {
    // The usual soft limit of 1,024 files would also be the limit on connections.
    rlimit::increase_nofile_limit(1 << 20).ok();
    Ok(tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .max_blocking_threads(2 * compilers_per_key())
        .enable_all()
        .build()?)
}
