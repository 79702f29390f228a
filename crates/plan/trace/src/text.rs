//! Loads a trace's bytes, and converts between offsets and line numbers in its text.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// The largest file that is read, which leaves room for a week of Azure's public trace of conversations.
const FILE_BYTES: u64 = 2 << 30;
pub(crate) const LINE_ENDS: [char; 2] = ['\n', '\r'];

/// Loads the whole file, because a late row can decide how an early one is read.
pub(crate) fn load(path: &Path) -> io::Result<Vec<u8>> {
    let too_large = || io::Error::other(format!("it is larger than {} GiB; use a shorter period", FILE_BYTES >> 30));
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    if size > FILE_BYTES {
        return Err(too_large());
    }
    let mut file = file.take(FILE_BYTES + 1);
    let mut bytes = Vec::new();
    file.by_ref().take(4).read_to_end(&mut bytes)?;
    match bytes[..] {
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd] | [0xfd, b'7', b'z', b'X'] => {
            return Err(io::Error::other("it is compressed; unpack it first"));
        }
        [b'P', b'K', 3, 4] | [b'P', b'A', b'R', b'1'] => {
            return Err(io::Error::other("it is a spreadsheet, an archive or Parquet; save the table as CSV"));
        }
        _ => {}
    }
    bytes.try_reserve_exact(size as usize)?;
    file.read_to_end(&mut bytes)?;
    if file.limit() == 0 { Err(too_large()) } else { Ok(bytes) }
}

pub(crate) fn line_number(text: &str, at: usize) -> usize {
    let bytes = text.as_bytes();
    let ends_line =
        |index: usize| bytes[index] == b'\n' || bytes[index] == b'\r' && bytes.get(index + 1) != Some(&b'\n');
    1 + (0..at.min(bytes.len())).filter(|&index| ends_line(index)).count()
}

/// Returns where `part` starts in `text`, of which it must be a slice.
pub(crate) fn offset(text: &str, part: &str) -> usize {
    part.as_ptr().addr() - text.as_ptr().addr()
}
