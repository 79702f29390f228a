//! The journal is a file beside a batch's output. It saves the results that cannot be written yet because earlier lines
//! are still running, so that a crash costs only the work in progress.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::Error;
use super::result::ResultLine;

/// The journal is rewritten when it is this much larger than twice the results that still wait.
const SLACK_BYTES: usize = 4 << 20;

pub(super) struct Journal {
    path: PathBuf,
    writer: BufWriter<File>,
    bytes: usize,
    initial_bytes: usize,
}

impl Journal {
    /// Returns the results by their ids. Whatever is missing or damaged is computed again.
    pub fn read(path: &Path) -> HashMap<Vec<u8>, ResultLine> {
        let lines =
            File::open(path).into_iter().flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
        let results = lines.filter_map(|line| ResultLine::parse([&line[..], b"\n"].concat()));
        results.map(|result| (result.id().to_vec(), result)).collect()
    }

    /// Writes a journal of `results`, which atomically replaces any older one.
    pub fn create<'a>(path: PathBuf, results: impl Iterator<Item = &'a ResultLine>) -> Result<Self, Error> {
        let draft = path.with_added_extension("new");
        let writer = BufWriter::new(File::create(&draft).map_err(|error| Error::writing(&draft, error))?);
        let mut journal = Self { path, writer, bytes: 0, initial_bytes: 0 };
        results.into_iter().try_for_each(|result| journal.append(result))?;
        journal.initial_bytes = journal.bytes;
        journal.flush()?;
        journal.with_path(std::fs::rename(draft, &journal.path))?;
        Ok(journal)
    }

    fn with_path(&self, result: io::Result<()>) -> Result<(), Error> {
        result.map_err(|error| Error::writing(&self.path, error))
    }

    /// Adds a result, unless it is an error. Those cost little to redo, and may not recur.
    pub fn append(&mut self, result: &ResultLine) -> Result<(), Error> {
        let bytes = if result.is_error { &[][..] } else { &result.bytes };
        self.bytes += bytes.len();
        let written = self.writer.write_all(bytes);
        self.with_path(written)
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        let flushed = self.writer.flush();
        self.with_path(flushed)
    }

    pub fn is_bloated(&self, waiting_bytes: usize) -> bool {
        self.bytes > 2 * waiting_bytes.max(self.initial_bytes) + SLACK_BYTES
    }
}
