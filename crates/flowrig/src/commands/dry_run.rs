//! `flowrig serve --dry-run` says whether a server would start, and how its model fits.

use std::io::Write;

use anyhow::{Result, ensure};
use flowrig_runtime::dry_run::{check_memory, read_files};
use flowrig_runtime::preflight::launched_ranks;
use flowrig_runtime::{ModelSettings, choose_hardware};

use super::listen::site_rules;
use super::spawn::{self, Plan};
use crate::cli::ServeOptions;

pub fn run(options: &ServeOptions, mut settings: ModelSettings) -> Result<()> {
    ensure!(
        launched_ranks().is_none_or(|count| count == 1),
        "--dry-run checks all ranks as if they ran on this host; run it without a launcher"
    );
    site_rules(&options.listen)?;
    options.listen.tls.load()?;
    options.model.check()?;
    settings.hub.skips_weights = true;
    let files = match spawn::is_needed(&settings)? {
        true => Plan::with_files(&mut settings, read_files)?.1,
        // As in a real start, a missing driver is reported before anything is downloaded.
        false => choose_hardware(&settings, Some(&Default::default())).and_then(|_| read_files(&settings))?,
    };
    if options.role.is_some() {
        files.require_logits("split serving")?;
    }
    let mut stdout = std::io::stdout();
    for line in check_memory(&settings, &files)? {
        writeln!(stdout, "{line}")?;
    }
    let workers = settings.ranks.data_parallel_size;
    let copies = if workers > 1 { format!(", as {workers} such workers") } else { String::new() };
    Ok(writeln!(stdout, "{:?} would start{copies}", settings.model)?)
}
