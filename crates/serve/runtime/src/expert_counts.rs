//! Reads and updates the file that says how many tokens have been routed to each expert. Expert parallelism uses these
//! counts to place the experts on ranks.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flowrig_checkpoint::read_text;
use flowrig_ranks::ExpertCount;
use flowrig_spec::{ExpertCounts, ModelSpec};
use serde_json::{Value, json};
use tracing::warn;

const VERSION: u64 = 1;
const WRITE_INTERVAL: Duration = Duration::from_secs(5);

/// Reads the counts, and checks that they have the shape of the model.
pub(crate) fn read(path: &Path, spec: &ModelSpec) -> Result<ExpertCounts> {
    let name = path.display();
    let remedy = "record them with --record-expert-counts";
    ensure!(path.exists(), "{name}: not found; {remedy}");
    let file: Value =
        read_text(path)?.parse().map_err(|error| anyhow!("{name}: it is not JSON ({error}); {remedy}"))?;
    if file["version"].as_u64().is_some_and(|version| version > VERSION) {
        bail!("{name}: a later flowrig has written it; use that, or {remedy}");
    }
    let counts: ExpertCounts = serde_json::from_value(file["counts"].clone()).map_err(|error| {
        anyhow!("{name}: `counts` is not a list of whole numbers for each layer ({error}); {remedy}")
    })?;
    let wanted = spec.expert_counts();
    ensure!(
        counts.len() == wanted.len(),
        "{name}: it has {} layers, but the model has {}; {remedy}",
        counts.len(),
        wanted.len()
    );
    for (layer, (own, wanted)) in counts.iter().map(Vec::len).zip(wanted.iter().map(Vec::len)).enumerate() {
        ensure!(own == wanted, "{name}: its layer {layer} has {own} experts, but the model's has {wanted}; {remedy}");
    }
    Ok(counts)
}

/// The file of `--record-expert-counts`, with the counts of earlier runs, which this run adds to.
pub(crate) struct CountsFile {
    path: PathBuf,
    earlier: ExpertCounts,
}

impl CountsFile {
    /// Opens or creates the file. It fails if the file holds anything but this model's counts, or cannot be written.
    pub fn open(path: &Path, spec: &ModelSpec) -> Result<Self> {
        let zeros = spec.expert_counts();
        ensure!(zeros.iter().any(|layer| !layer.is_empty()), "the model has no experts; drop --record-expert-counts");
        let is_new = path.metadata().map_or(true, |file| file.is_file() && file.len() == 0);
        let earlier =
            if is_new { zeros } else { read(path, spec).context("--record-expert-counts adds to its file")? };
        let file = Self { path: path.canonicalize().unwrap_or_else(|_| path.into()), earlier };
        file.write(&file.earlier).map(|()| file)
    }

    fn write(&self, counts: &ExpertCounts) -> Result<()> {
        let mut partial = self.path.clone().into_os_string();
        partial.push(format!(".{}.partial", std::process::id()));
        std::fs::write(&partial, format!("{}\n", json!({"version": VERSION, "counts": counts})))
            .and_then(|()| std::fs::rename(&partial, &self.path))
            .with_context(|| format!("{}: the expert counts cannot be written", self.path.display()))
    }

    /// Starts a thread that calls `read` for this run's counts so far, and rewrites the file when they have changed.
    pub fn keep_updated(self, read: impl Fn() -> Vec<ExpertCount> + Send + 'static) -> Recorder {
        let (until_dropped, dropped) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            let mut written = self.earlier.clone();
            let mut is_last = false;
            while !is_last {
                is_last = dropped.recv_timeout(WRITE_INTERVAL) != Err(RecvTimeoutError::Timeout);
                let mut counts = self.earlier.clone();
                for ExpertCount { layer, expert, rows } in read() {
                    counts[layer][expert] = counts[layer][expert].saturating_add(rows);
                }
                if counts != written {
                    self.write(&counts).map_or_else(|error| warn!("{error:#}"), |()| written = counts);
                }
            }
        });
        Recorder(Some((until_dropped, thread)))
    }
}

/// A handle to the thread that updates the file. Dropping it makes the thread write the file a last time, and waits for
/// that.
pub(crate) struct Recorder(Option<(Sender<()>, JoinHandle<()>)>);

impl Drop for Recorder {
    fn drop(&mut self) {
        if let Some((until_dropped, thread)) = self.0.take() {
            drop(until_dropped);
            thread.join().ok();
        }
    }
}
