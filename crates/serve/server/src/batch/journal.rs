//! Keeps the results that wait for earlier lines, so that a crash costs only the work in progress.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::Error;
use super::result::ResultLine;

/// It is rewritten when it is this much larger than twice what still waits.
const SLACK_BYTES: usize = 4 << 20;

pub(super) struct Journal {
    path: PathBuf,
    writer: BufWriter<File>,
    bytes: usize,
    first_bytes: usize,
}

impl Journal {
    /// By id. Whatever is missing or damaged is computed again.
    pub fn read(path: &Path) -> HashMap<Vec<u8>, ResultLine> {
        let lines =
            File::open(path).into_iter().flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
        let results = lines.filter_map(|line| ResultLine::parse([&line[..], b"\n"].concat()));
        results.map(|result| (result.id().to_vec(), result)).collect()
    }

    /// Replaces any older journal in one step.
    pub fn create<'a>(path: PathBuf, results: impl Iterator<Item = &'a ResultLine>) -> Result<Self, Error> {
        let draft = path.with_added_extension("new");
        let writer = BufWriter::new(File::create(&draft).map_err(|error| Error::writing(&draft, error))?);
        let mut journal = Self { path, writer, bytes: 0, first_bytes: 0 };
        results.into_iter().try_for_each(|result| journal.append(result))?;
        journal.first_bytes = journal.bytes;
        journal.flush()?;
        journal.explain(std::fs::rename(draft, &journal.path))?;
        Ok(journal)
    }

    fn explain(&self, result: io::Result<()>) -> Result<(), Error> {
        result.map_err(|error| Error::writing(&self.path, error))
    }

    /// Errors are left out, since they cost little and may not recur.
    pub fn append(&mut self, result: &ResultLine) -> Result<(), Error> {
        let bytes = if result.is_error { &[][..] } else { &result.bytes };
        self.bytes += bytes.len();
        let written = self.writer.write_all(bytes);
        self.explain(written)
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        let flushed = self.writer.flush();
        self.explain(flushed)
    }

    pub fn is_bloated(&self, waiting_bytes: usize) -> bool {
        self.bytes > 2 * waiting_bytes.max(self.first_bytes) + SLACK_BYTES
    }
}
