//! A batch's output file, which one process owns and only ever appends to. In this module a *job* is a whole batch with
//! its settings, not one request.

use std::fs::{File, TryLockError};
use std::io::{BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::job::JobId;
use super::result::{self, Found, ResultLine};
use super::{Error, Input, Line};

/// The number of requests in a batch, and how many of their results an output file already holds.
#[derive(Clone, Copy, Default)]
pub(super) struct Scan {
    pub requests: u64,
    pub done: u64,
    pub failed: u64,
    /// This counts only the errors after the first `skipped` results.
    pub later_failed: u64,
    /// This is the number of the first input line whose result is an error from before it or the settings changed.
    pub first_outdated: Option<u64>,
    bytes: u64,
}

impl Scan {
    pub fn empty(requests: u64) -> Self {
        Self { requests, ..Self::default() }
    }
}

pub(super) struct OutputFile {
    pub path: PathBuf,
    writer: BufWriter<File>,
    /// This is false for a pipe or a terminal, which cannot be read back.
    pub can_resume: bool,
    pub is_new: bool,
}

impl OutputFile {
    pub fn open(path: &Path) -> Result<Self, Error> {
        if path.to_str().is_some_and(|path| path.contains("://")) {
            return Err(Error::at(path, "this is a URL; write to a file, and upload that"));
        }
        let path = if path == Path::new("-") { Path::new("/dev/stdout") } else { path };
        let failed = |error| Error::at(path, error);
        let is_new = !path.exists();
        let file =
            File::options().read(is_new || path.is_file()).append(true).create(true).open(path).map_err(failed)?;
        let can_resume = file.metadata().map_err(failed)?.is_file();
        // Some network file systems have no locks.
        if can_resume && let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(Error::at(path, "another job is writing it; wait for that, or choose another output"));
        }
        let path = if can_resume && path.is_symlink() { path.canonicalize().map_err(failed)? } else { path.into() };
        Ok(Self { path, writer: BufWriter::with_capacity(1 << 16, file), can_resume, is_new })
    }

    /// Returns the path of one of the job's working files, which lie beside the output.
    pub fn companion(&self, kind: &str) -> PathBuf {
        self.path.with_added_extension(format!("flowrig-{kind}"))
    }

    pub fn results(&self) -> Result<ResultReader, Error> {
        let file = self.can_resume.then(|| File::open(&self.path)).transpose();
        let file = file.map_err(|error| Error::at(&self.path, error))?;
        Ok(ResultReader {
            reader: file.map(BufReader::new),
            path: self.path.clone(),
            count: 0,
            offset: 0,
            first_outdated: None,
        })
    }

    /// Reads the successful result that lies in the byte range `place` of the file.
    pub fn read(&self, place: Range<u64>) -> Result<ResultLine, Error> {
        let mut file = self.writer.get_ref();
        let mut bytes = vec![0; (place.end - place.start) as usize];
        let read = file.seek(SeekFrom::Start(place.start)).and_then(|_| file.read_exact(&mut bytes));
        read.map(|()| ResultLine { bytes, is_error: false }).map_err(|error| Error::at(&self.path, error))
    }

    /// Checks that the results here are this job's, for the first lines of `input`. It counts them and changes nothing.
    pub fn scan(&self, job: &JobId, input: &Input, skipped: u64) -> Result<Scan, Error> {
        let mut results = self.results()?;
        let mut scan = Scan::default();
        for line in input.lines()? {
            scan.requests += 1;
            if let Some(result) = results.next(job, &line?)? {
                scan.done += 1;
                scan.bytes += result.bytes.len() as u64;
                scan.failed += u64::from(result.is_error);
                scan.later_failed += u64::from(result.is_error && scan.done > skipped);
            }
        }
        if results.reader.is_some() && self.len()? > scan.bytes {
            let problem = format!("it holds more than the results of the input's {} requests", scan.requests);
            return Err(Error::at(&self.path, format!("{problem}; {EDITED}")));
        }
        Ok(Scan { first_outdated: results.first_outdated, ..scan })
    }

    fn len(&self) -> Result<u64, Error> {
        self.writer.get_ref().metadata().map(|metadata| metadata.len()).map_err(|error| Error::at(&self.path, error))
    }

    /// Drops what a crash has left after the last whole result.
    pub fn trim(&mut self, scan: Scan) -> Result<(), Error> {
        if self.can_resume && self.len()? > scan.bytes {
            tracing::info!("dropping {} bytes after the last whole result", self.len()? - scan.bytes);
            self.writer.get_ref().set_len(scan.bytes).map_err(|error| Error::writing(&self.path, error))?;
        }
        Ok(())
    }

    pub fn append(&mut self, result: &ResultLine) -> Result<(), Error> {
        self.writer.write_all(&result.bytes).map_err(|error| Error::writing(&self.path, error))
    }

    /// Writes the results out, so that they survive the end of the process.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.writer.flush().map_err(|error| Error::writing(&self.path, error))
    }

    /// Writes the results to the disk, so that they survive a loss of power.
    pub fn sync(&mut self) -> Result<(), Error> {
        self.flush()?;
        let synced = if self.can_resume { self.writer.get_ref().sync_data() } else { Ok(()) };
        synced.map_err(|error| Error::writing(&self.path, error))
    }

    /// Removes a new and empty file, so that a job that could not start leaves nothing behind.
    pub fn remove_if_unused(&self) {
        if self.is_new && self.writer.buffer().is_empty() && self.len().is_ok_and(|len| len == 0) {
            std::fs::remove_file(&self.path).ok();
        }
    }
}

const FOREIGN: &str = "it is left as it is, since it may belong to another job; choose another output";
const EDITED: &str = "a job resumes only if its failed lines were corrected in place or lines were added at the end, so \
                      undo any other edit of the input, or choose another output if this is another job";

/// Reads an output's results in step with the input's lines.
pub(super) struct ResultReader {
    /// This is `None` after the last result.
    reader: Option<BufReader<File>>,
    path: PathBuf,
    count: u64,
    offset: u64,
    first_outdated: Option<u64>,
}

impl ResultReader {
    /// Reads the result of `line`, and returns its byte range in the file unless it is missing or an error.
    pub fn next_success(&mut self, job: &JobId, line: &Line) -> Result<Option<Range<u64>>, Error> {
        let Some(result) = self.next(job, line)? else { return Ok(None) };
        let place = self.offset..self.offset + result.bytes.len() as u64;
        self.offset = place.end;
        Ok((!result.is_error).then_some(place))
    }

    fn next(&mut self, job: &JobId, line: &Line) -> Result<Option<ResultLine>, Error> {
        let Some(reader) = &mut self.reader else { return Ok(None) };
        self.count += 1;
        let found = result::read(reader, &job.result_id(line), self.count == 1);
        let problem = match found.map_err(|error| Error::at(&self.path, error))? {
            Found::Result(result) => return Ok(Some(result)),
            Found::Outdated(result) => {
                self.first_outdated.get_or_insert(line.number);
                return Ok(Some(result));
            }
            Found::Nothing => {
                self.reader = None;
                return Ok(None);
            }
            Found::OtherSettings(result) => match &job.differences(&result.request_id())[..] {
                [] => format!("it was written with another model or other settings; {FOREIGN}"),
                differences => format!(
                    "it was written with other settings: {}; use those to resume it, or choose another output",
                    differences.join(", and ")
                ),
            },
            Found::Edited => {
                format!(
                    "its line {} answers another request than line {} of the input; {EDITED}",
                    self.count, line.number
                )
            }
            Found::Foreign => {
                format!("its line {} is not the result of line {} of the input; {FOREIGN}", self.count, line.number)
            }
        };
        Err(Error::at(&self.path, problem))
    }
}
