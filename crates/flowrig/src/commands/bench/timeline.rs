//! Writes `--trace-out`, a timeline in the Trace Event Format, which Perfetto and Chrome open.

use std::fs::File;
use std::io::{BufWriter, Result, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use flowrig_profile::{Phase, Record};
use serde_json::{Value, json};

use super::drive::Run;

/// Shorter phases are left out. They are the great majority, and would make the file too large to open.
const MIN_DURATION: Duration = Duration::from_micros(10);
const WORKLOAD_TRACK: usize = 1;
const ENGINE_TRACK: usize = 2;
const FIRST_CLIENT_TRACK: usize = 3;

pub struct Timeline {
    file: BufWriter<File>,
    zero: Instant,
    clients: usize,
}

impl Timeline {
    pub fn create(path: &Path) -> Result<Self> {
        let mut timeline = Self { file: BufWriter::new(File::create(path)?), zero: Instant::now(), clients: 0 };
        let process = json!({"name": "process_name", "ph": "M", "pid": 1, "args": {"name": "flowrig bench"}});
        write!(timeline.file, "{{\"traceEvents\":[\n{process}")?;
        timeline.name_track(WORKLOAD_TRACK, "workload")?;
        timeline.name_track(ENGINE_TRACK, "engine")?;
        Ok(timeline)
    }

    pub fn add(&mut self, name: &str, run: &Run, records: &[Record]) -> Result<()> {
        self.slice(WORKLOAD_TRACK, name, run.start, run.end, None)?;
        for &Record { phase, start, end, rows } in records.iter().filter(|one| one.end - one.start >= MIN_DURATION) {
            let details = (phase == Phase::Step).then(|| json!({"tokens": rows}));
            self.slice(ENGINE_TRACK, phase.name(), start, end, details)?;
        }
        // Each reply goes onto the first track that is free, which stands for a client.
        let mut busy_until = Vec::new();
        let mut replies = Vec::from_iter(&run.replies);
        replies.sort_by_key(|reply| reply.sent);
        for reply in replies {
            let first = reply.arrivals[0];
            let last = reply.arrivals[reply.arrivals.len() - 1];
            let client = busy_until.iter().position(|&end| end <= reply.sent).unwrap_or(busy_until.len());
            busy_until.resize(busy_until.len().max(client + 1), last);
            busy_until[client] = last;
            if client == self.clients {
                self.clients += 1;
                self.name_track(FIRST_CLIENT_TRACK + client, &format!("client {}", self.clients))?;
            }
            let track = FIRST_CLIENT_TRACK + client;
            self.slice(track, "prompt", reply.sent, first, Some(json!({"tokens": reply.prompt_tokens})))?;
            self.slice(track, "output", first, last, Some(json!({"tokens": reply.output_tokens})))?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        writeln!(self.file, "\n]}}")?;
        self.file.flush()
    }

    fn name_track(&mut self, track: usize, name: &str) -> Result<()> {
        let event = json!({"name": "thread_name", "ph": "M", "pid": 1, "tid": track, "args": {"name": name}});
        write!(self.file, ",\n{event}")
    }

    fn slice(&mut self, track: usize, name: &str, start: Instant, end: Instant, details: Option<Value>) -> Result<()> {
        // Times are cut to whole microseconds, so that rounding cannot push a slice out of its parent.
        let [start, end] = [start, end].map(|time| (time - self.zero).as_micros() as u64);
        let mut event = json!({"name": name, "ph": "X", "pid": 1, "tid": track, "ts": start, "dur": end - start});
        if let Some(details) = details {
            event["args"] = details;
        }
        write!(self.file, ",\n{event}")
    }
}
