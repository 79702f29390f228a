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

use cli::Command;
use tracing_subscriber::EnvFilter;

fn main() -> ExitCode {
    let result = match cli::parse() {
        Command::Serve(options) => {
            start_log("info");
            serve::run(&options)
        }
        Command::Chat(options) => {
            start_log("warn");
            chat::run(&options)
        }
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

fn start_log(level: &str) {
    let filter = EnvFilter::try_from_env("FLOWRIG_LOG").unwrap_or_else(|_| format!("error,flowrig={level}").into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(std::io::stderr);
    // A closed log must not take the server down.
    log.with_ansi(std::io::stderr().is_terminal()).log_internal_errors(false).init();
}
