//! Turns the bytes of a user's file into text. Internal to flowrig: nothing here is a stable API.
//!
//! A file is UTF-8, unless a byte order mark says that it is UTF-16. No encoding is guessed and no byte is replaced,
//! since either could silently change a prompt. Callers put the file's name before the error.

use std::borrow::Cow;
use std::io::{self, BufRead, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

/// Why a file's bytes are not text.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Undecodable {
    #[error("it is not valid {0}")]
    Malformed(&'static str),
    #[error("it begins with NUL bytes, as UTF-16 without a byte order mark and UTF-32 do")]
    NulBytes,
}

impl Undecodable {
    pub const REMEDY: &str = "save it as UTF-8";
}

impl From<Undecodable> for io::Error {
    fn from(cause: Undecodable) -> Self {
        Self::other(format!("{cause}; {}", Undecodable::REMEDY))
    }
}

/// Returns the text of a file, without its byte order mark. The text is borrowed if the file is UTF-8.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Undecodable> {
    match UTF_8.decode(bytes) {
        (text, ..) if text.chars().take(4).any(|character| character == '\0') => Err(Undecodable::NulBytes),
        (_, encoding, true) => Err(Undecodable::Malformed(encoding.name())),
        (text, _, false) => Ok(text),
    }
}

/// Lets a file that is too large for memory be split into lines, each of which then goes to [`decode`].
///
/// UTF-16 comes out as UTF-8. UTF-8 passes through unchecked, so that a bad byte spoils only its own line.
pub struct Utf8Stream<R> {
    file: R,
    /// This is `None` for UTF-8, and after the file's end.
    decoder: Option<Decoder>,
}

impl<R: BufRead> Utf8Stream<R> {
    pub fn new(mut file: R) -> io::Result<Self> {
        let start = file.fill_buf()?;
        if decode(start) == Err(Undecodable::NulBytes) {
            return Err(Undecodable::NulBytes.into());
        }
        let utf16 = Encoding::for_bom(start).filter(|&(encoding, _)| encoding != UTF_8);
        Ok(Self { file, decoder: utf16.map(|(encoding, _)| encoding.new_decoder()) })
    }
}

impl<R: BufRead> Read for Utf8Stream<R> {
    /// `text` must have room for a character, which is four bytes. A `BufReader`'s buffer always has.
    fn read(&mut self, text: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = &mut self.decoder {
            let bytes = self.file.fill_buf()?;
            let is_end = bytes.is_empty();
            let (result, read, written) = decoder.decode_to_utf8_without_replacement(bytes, text, is_end);
            self.file.consume(read);
            match result {
                DecoderResult::Malformed(..) => return Err(Undecodable::Malformed(decoder.encoding().name()).into()),
                DecoderResult::InputEmpty if is_end => self.decoder = None,
                DecoderResult::InputEmpty if written == 0 => continue,
                DecoderResult::InputEmpty | DecoderResult::OutputFull => {}
            }
            return Ok(written);
        }
        self.file.read(text)
    }
}
