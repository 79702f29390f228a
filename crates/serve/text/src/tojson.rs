//! The `tojson` filter of Transformers, which is Python's `json.dumps`. Models were trained on its exact bytes.

use std::io::{self, Write};

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, State};
use serde::Serialize;
use serde_json::Value;
use serde_json::ser::{Formatter, Serializer};

use crate::masked::is_reserved;
use crate::template::MAX_PROMPT_BYTES;

const MAX_INDENT: usize = 64;
/// Writing this many bytes of JSON takes about as long as one of a template's instructions.
const BYTES_PER_FUEL: usize = 4;

pub(crate) fn tojson(state: &State, value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        Some(_) => return Err(Error::new(ErrorKind::InvalidOperation, "`separators` must be a pair")),
        None => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let sorts_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    let style = PythonStyle { indent, comma, colon, ensure_ascii, ..PythonStyle::DEFAULT };
    let text = if sorts_keys {
        serde_json::to_value(value).and_then(|mut value| {
            value.sort_all_objects();
            style.write(&value, MAX_PROMPT_BYTES)
        })
    } else {
        style.write(value, MAX_PROMPT_BYTES)
    };
    let text = text.map_err(|error| {
        Error::new(if error.is_io() { ErrorKind::OutOfFuel } else { ErrorKind::InvalidOperation }, error.to_string())
    })?;
    state.consume_fuel((text.len() / BYTES_PER_FUEL) as u64)?;
    Ok(text)
}

/// Returns `value` as the filter writes it by default.
pub(crate) fn dumps(value: &Value) -> String {
    PythonStyle::DEFAULT.write(value, usize::MAX).expect("a JSON value can be written")
}

/// Indentation can make JSON a hundred times as long as it was in the request, so the output has a limit.
struct LimitedOutput {
    bytes: Vec<u8>,
    limit: usize,
}

impl Write for LimitedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct PythonStyle<'a> {
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
    ensure_ascii: bool,
    depth: usize,
    /// Whether the innermost open list or object has no item yet.
    is_empty: bool,
}

impl PythonStyle<'_> {
    const DEFAULT: Self =
        Self { indent: None, comma: ", ", colon: ": ", ensure_ascii: false, depth: 0, is_empty: true };

    fn write(self, value: &impl Serialize, limit: usize) -> serde_json::Result<String> {
        let mut output = LimitedOutput { bytes: Vec::new(), limit };
        value.serialize(&mut Serializer::with_formatter(&mut output, self))?;
        Ok(String::from_utf8(output.bytes).expect("only whole strings were written"))
    }

    fn open<W: ?Sized + Write>(&mut self, output: &mut W, bracket: &[u8]) -> io::Result<()> {
        (self.depth, self.is_empty) = (self.depth + 1, true);
        output.write_all(bracket)
    }

    fn close<W: ?Sized + Write>(&mut self, output: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if !std::mem::take(&mut self.is_empty) {
            self.new_line(output)?;
        }
        output.write_all(bracket)
    }

    fn new_line<W: ?Sized + Write>(&self, output: &mut W) -> io::Result<()> {
        self.indent.map_or(Ok(()), |indent| write!(output, "\n{}", " ".repeat(indent * self.depth)))
    }
}

impl Formatter for PythonStyle<'_> {
    fn begin_array<W: ?Sized + Write>(&mut self, output: &mut W) -> io::Result<()> {
        self.open(output, b"[")
    }

    fn end_array<W: ?Sized + Write>(&mut self, output: &mut W) -> io::Result<()> {
        self.close(output, b"]")
    }

    fn begin_object<W: ?Sized + Write>(&mut self, output: &mut W) -> io::Result<()> {
        self.open(output, b"{")
    }

    fn end_object<W: ?Sized + Write>(&mut self, output: &mut W) -> io::Result<()> {
        self.close(output, b"}")
    }

    fn begin_array_value<W: ?Sized + Write>(&mut self, output: &mut W, is_first: bool) -> io::Result<()> {
        self.is_empty = false;
        output.write_all(if is_first { "" } else { self.comma }.as_bytes())?;
        self.new_line(output)
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, output: &mut W, is_first: bool) -> io::Result<()> {
        self.begin_array_value(output, is_first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, output: &mut W) -> io::Result<()> {
        output.write_all(self.colon.as_bytes())
    }

    fn write_f64<W: ?Sized + Write>(&mut self, output: &mut W, number: f64) -> io::Result<()> {
        output.write_all(python_float(number).as_bytes())
    }

    fn write_string_fragment<W: ?Sized + Write>(&mut self, output: &mut W, mut text: &str) -> io::Result<()> {
        // A mask stands for an ASCII bracket, and must reach the tokenizer as it is.
        let needs_escape = |&(_, character): &(usize, char)| character > '~' && !is_reserved(character);
        while let Some((start, character)) = self.ensure_ascii.then(|| text.char_indices().find(needs_escape)).flatten()
        {
            output.write_all(&text.as_bytes()[..start])?;
            character.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(output, "\\u{unit:04x}"))?;
            text = &text[start + character.len_utf8()..];
        }
        output.write_all(text.as_bytes())
    }
}

/// Formats as Python does. Both languages use an exponent below 1e-4 and from 1e16, but Python signs and pads it.
pub(crate) fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
