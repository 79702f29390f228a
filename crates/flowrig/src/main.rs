//! The `flowrig` command.

mod chat;
mod cli;
mod hardware;
mod load;
mod serve;
mod sizes;
mod text;

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use cli::Command;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

fn main() -> ExitCode {
    let result = match cli::parse() {
        Command::Serve(options) => start_log(LevelFilter::INFO).and_then(|()| serve::run(&options)),
        Command::Chat(options) => start_log(LevelFilter::WARN).and_then(|()| chat::run(&options)),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // A damaged file may put anything into a message.
            eprintln!("error: {}", format!("{error:#}").replace(char::is_control, " "));
            ExitCode::FAILURE
        }
    }
}

fn start_log(default: LevelFilter) -> Result<()> {
    let level = match std::env::var("FLOWRIG_LOG").unwrap_or_default().as_str() {
        "" => default,
        name => {
            name.parse().map_err(|_| anyhow!("FLOWRIG_LOG is {name:?}; use off, error, warn, info, debug or trace"))?
        }
    };
    // A closed log must not take the server down.
    let log =
        tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr).log_internal_errors(false);
    let only_ours = Targets::new().with_target("flowrig", level);
    tracing_subscriber::registry().with(log.with_ansi(std::io::stderr().is_terminal())).with(only_ours).init();
    Ok(())
}
