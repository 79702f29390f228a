//! Reads a batch file line by line, however an editor has saved it.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;
use std::str::FromStr;

use flowrig_protocol::body::MAX_BODY_BYTES;
use flowrig_textfile::{Utf8Stream, decode};

use super::{Error, Line};

/// One of `count` parts of a batch. It has every `count`th request, starting at the one numbered `number`.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    number: u64,
    count: u64,
}

impl FromStr for Shard {
    type Err = &'static str;

    /// Parses `I/N`. Shard 0 is the same as shard N, so that the shards may be counted from 0 or from 1.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers =
            text.split_once('/').and_then(|(number, count)| Some((number.parse().ok()?, count.parse().ok()?)));
        let valid = numbers.filter(|&(number, count)| count > 0 && number <= count);
        valid.map(|(number, count)| Self { number, count }).ok_or("expected I/N, such as 2/8, with I at most N")
    }
}

pub struct Input {
    pub path: PathBuf,
    pub shard: Option<Shard>,
}

impl Input {
    /// Fails if the file cannot be opened as a batch, so that this shows before a model is loaded.
    pub fn check(&self) -> Result<(), Error> {
        self.lines().map(drop)
    }

    pub(super) fn lines(&self) -> Result<impl Iterator<Item = Result<Line, Error>>, Error> {
        let failed = |error| Error::at(&self.path, error);
        if self.path.to_str().is_some_and(|path| path.starts_with("http://") || path.starts_with("https://")) {
            return Err(Error::at(&self.path, "this is a URL; download it first"));
        }
        if !self.path.metadata().map_err(failed)?.is_file() {
            return Err(Error::at(&self.path, "this is not a regular file, which a job needs in order to resume"));
        }
        let Shard { number, count } = self.shard.unwrap_or(Shard { number: 1, count: 1 });
        let lines = File::open(&self.path).and_then(Lines::new).map_err(failed)?;
        let is_ours =
            move |line: &io::Result<Line>| !line.as_ref().is_ok_and(|line| line.ordinal % count != number % count);
        Ok(lines.filter(is_ours).map(move |line| line.map_err(failed)))
    }
}

/// Iterates over the lines that are not blank, in UTF-8. A line may end with LF, CRLF or CR.
pub struct Lines<R> {
    reader: BufReader<Utf8Stream<BufReader<R>>>,
    number: u64,
    ordinal: u64,
    follows_return: bool,
}

impl<R: Read> Lines<R> {
    pub fn new(reader: R) -> io::Result<Self> {
        let mut reader = BufReader::new(reader);
        match reader.fill_buf()? {
            [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
                return Err(io::Error::other("it is compressed; unpack it first"));
            }
            [b'[', b'\n' | b'\r', ..] => {
                return Err(io::Error::other("it is a JSON list; write one request on each line"));
            }
            _ => {}
        }
        let reader = BufReader::with_capacity(1 << 16, Utf8Stream::new(reader)?);
        Ok(Self { reader, number: 0, ordinal: 0, follows_return: false })
    }

    /// Reads the next line. Of one that is too long, it keeps one byte more than the limit and skips the rest.
    fn read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        loop {
            let chunk = self.reader.fill_buf()?;
            if chunk.is_empty() {
                return Ok(Some(line).filter(|line| !line.is_empty()));
            }
            let start = usize::from(self.follows_return && chunk[0] == b'\n');
            let end = (start..chunk.len()).find(|&index| matches!(chunk[index], b'\n' | b'\r'));
            line.extend(chunk[start..end.unwrap_or(chunk.len())].iter().take(MAX_BODY_BYTES + 1 - line.len()));
            self.follows_return = end.is_some_and(|end| chunk[end] == b'\r');
            let read = end.map_or(chunk.len(), |end| end + 1);
            self.reader.consume(read);
            if end.is_some() {
                return Ok(Some(line));
            }
        }
    }
}

impl<R: Read> Iterator for Lines<R> {
    type Item = io::Result<Line>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let line = match self.read_line().transpose()? {
                Ok(line) => line,
                Err(error) => return Some(Err(error)),
            };
            self.number += 1;
            // Some Windows tools end a file with Ctrl-Z.
            let is_padding = |character: char| character.is_whitespace() || character == '\u{1a}';
            // Any line may begin with a byte order mark, since the file may have been joined from several.
            let bytes = match decode(&line) {
                Ok(Cow::Borrowed(text)) if line.len() <= MAX_BODY_BYTES => text.trim_matches(is_padding).into(),
                _ => line,
            };
            if !bytes.is_empty() {
                self.ordinal += 1;
                return Some(Ok(Line { number: self.number, ordinal: self.ordinal, bytes }));
            }
        }
    }
}
