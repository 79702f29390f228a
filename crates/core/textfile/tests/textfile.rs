//! Files as editors save them, read whole and as a stream.

use std::io::{self, BufRead, BufReader};

use flowrig_textfile::{Undecodable, Utf8Stream, decode};

const TEXT: &str = "{\"a\": \"é \u{fffd} 😀\"}\r\n";

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

/// Reads the file in chunks of `chunk_bytes`, so that characters are cut at their boundaries.
fn streamed_line(file: &[u8], chunk_bytes: usize) -> io::Result<String> {
    let mut line = Vec::new();
    BufReader::new(Utf8Stream::new(BufReader::with_capacity(chunk_bytes, file))?).read_until(0, &mut line)?;
    Ok(decode(&line)?.into())
}

#[test]
fn a_file_with_a_byte_order_mark_reads_like_a_clean_one() {
    let marked = format!("\u{feff}{TEXT}");
    for file in [TEXT.into(), utf16(&marked, u16::to_le_bytes), utf16(&marked, u16::to_be_bytes), marked.into()] {
        assert_eq!(decode(&file).unwrap(), TEXT);
        assert!((4..40).all(|chunk_bytes| streamed_line(&file, chunk_bytes).unwrap() == TEXT));
    }
}

#[test]
fn nothing_is_guessed_or_replaced() {
    let utf32 = Vec::from_iter(format!("\u{feff}{TEXT}").chars().flat_map(|letter| u32::from(letter).to_le_bytes()));
    for (file, cause) in [
        (utf16(TEXT, u16::to_le_bytes), Undecodable::NulBytes),
        (utf16(TEXT, u16::to_be_bytes), Undecodable::NulBytes),
        (utf32, Undecodable::NulBytes),
        (b"caf\xe9".into(), Undecodable::Malformed("UTF-8")),
        (b"\xff\xfea\0\x3d\xd8b\0".into(), Undecodable::Malformed("UTF-16LE")),
        (b"\xfe\xff\0a\0".into(), Undecodable::Malformed("UTF-16BE")),
    ] {
        assert_eq!(streamed_line(&file, 5).unwrap_err().to_string(), format!("{cause}; save it as UTF-8"));
        assert_eq!(decode(&file), Err(cause));
    }
}
