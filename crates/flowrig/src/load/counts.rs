//! The file that says how many tokens each expert has had.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flowrig_checkpoint::read_text;
use flowrig_ranks::Count;
use flowrig_spec::{ExpertCounts, ModelSpec};
use serde_json::{Value, json};
use tracing::warn;

const VERSION: u64 = 1;
const INTERVAL: Duration = Duration::from_secs(5);

pub fn read(path: &Path, spec: &ModelSpec) -> Result<ExpertCounts> {
    let (name, remedy) = (path.display(), "record them with --record-expert-counts");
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
    if let Some(layer) = (0..counts.len()).find(|&layer| counts[layer].len() != wanted[layer].len()) {
        let (own, wanted) = (counts[layer].len(), wanted[layer].len());
        bail!("{name}: its layer {layer} has {own} experts, but the model's has {wanted}; {remedy}");
    }
    Ok(counts)
}

/// The counts that a run adds to.
pub struct Record {
    path: PathBuf,
    earlier: ExpertCounts,
}

impl Record {
    /// Refuses a file that holds anything else, or that cannot be written.
    pub fn open(path: &Path, spec: &ModelSpec) -> Result<Self> {
        let zeros = spec.expert_counts();
        ensure!(zeros.iter().any(|layer| !layer.is_empty()), "the model has no experts; drop --record-expert-counts");
        let is_new = path.metadata().map_or(true, |file| file.is_file() && file.len() == 0);
        let earlier =
            if is_new { zeros } else { read(path, spec).context("--record-expert-counts adds to its file")? };
        let record = Self { path: path.canonicalize().unwrap_or_else(|_| path.into()), earlier };
        record.write(&record.earlier).map(|()| record)
    }

    fn write(&self, counts: &ExpertCounts) -> Result<()> {
        let mut partial = self.path.clone().into_os_string();
        partial.push(format!(".{}.partial", std::process::id()));
        std::fs::write(&partial, format!("{}\n", json!({"version": VERSION, "counts": counts})))
            .and_then(|()| std::fs::rename(&partial, &self.path))
            .with_context(|| format!("{}: the expert counts cannot be written", self.path.display()))
    }

    /// `read` gives the counts of this run so far.
    pub fn keep(self, read: impl Fn() -> Vec<Count> + Send + 'static) -> Recorder {
        let (until_dropped, dropped) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            let (mut written, mut is_last) = (self.earlier.clone(), false);
            while !is_last {
                is_last = dropped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout);
                let mut counts = self.earlier.clone();
                for Count { layer, expert, rows } in read() {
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

/// Writes once more when it is dropped.
pub struct Recorder(Option<(Sender<()>, JoinHandle<()>)>);

impl Drop for Recorder {
    fn drop(&mut self) {
        if let Some((until_dropped, thread)) = self.0.take() {
            drop(until_dropped);
            thread.join().ok();
        }
    }
}
