//! Sets up the log, which goes to standard error, from the environment variables that choose its level and format.

use std::io::IsTerminal;

use anyhow::{Result, anyhow, bail};
use flowrig_protocol::REQUEST_LOG;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Lines beyond this many are dropped, so that a log that nobody reads cannot stall the server.
const BUFFERED_LINES: usize = 8192;

/// Starts the log. Dropping the guard writes the lines that are still buffered.
pub fn start(default: LevelFilter, logs_requests: bool) -> Result<WorkerGuard> {
    let level = match std::env::var("FLOWRIG_LOG").unwrap_or_default().as_str() {
        "" => default,
        name => {
            name.parse().map_err(|_| anyhow!("FLOWRIG_LOG is {name:?}; use off, error, warn, info, debug or trace"))?
        }
    };
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).finish(std::io::stderr());
    let log = tracing_subscriber::fmt::layer().with_target(false).with_writer(writer).log_internal_errors(false);
    let log = match std::env::var("FLOWRIG_LOG_FORMAT").unwrap_or_default().as_str() {
        "" | "text" => log.with_ansi(std::io::stderr().is_terminal()).boxed(),
        "json" => log.json().flatten_event(true).with_span_list(false).boxed(),
        name => bail!("FLOWRIG_LOG_FORMAT is {name:?}; use text or json"),
    };
    let request_level = if logs_requests { level } else { LevelFilter::OFF };
    let only_ours = Targets::new().with_target("flowrig", level).with_target(REQUEST_LOG, request_level);
    tracing_subscriber::registry().with(log).with(only_ours).init();
    Ok(guard)
}
