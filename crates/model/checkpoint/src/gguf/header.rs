//! Parses the header of one GGUF file: its keys, and where its tensors are. No number in it is trusted.

use std::io::Read;

use flowrig_quant::{FloatFormat, ggml};
use serde_json::{Map, Value};

use crate::tensors::{Entry, Kind};

/// This is several times what the largest vocabularies take.
const MAX_HEADER_BYTES: u64 = 128 << 20;
/// Lists may have this many values in all, because a value takes far more room in memory than in the file.
const MAX_VALUES: u64 = 1 << 21;
const MAX_KEYS_OR_TENSORS: u64 = 1 << 16;
/// This limit and the next are the format's own.
const MAX_NAME_BYTES: u64 = 1 << 16;
const MAX_DIMENSIONS: u32 = 4;
const DEFAULT_ALIGNMENT: u64 = 32;
const LIST: u32 = 9;

const FLOATS: [(u32, FloatFormat); 3] = [(0, FloatFormat::F32), (1, FloatFormat::F16), (30, FloatFormat::Bf16)];
/// The tensor types that are not supported, which are listed only so that an error can name them.
#[rustfmt::skip]
const OTHER_TYPES: [(u32, &str); 20] = [
    (9, "Q8_1"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (21, "IQ3_S"),
    (22, "IQ2_S"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"), (29, "IQ1_M"), (34, "TQ1_0"),
    (35, "TQ2_0"), (40, "NVFP4"), (41, "Q1_0"), (42, "Q2_0"), (43, "F8_E4M3"),
];

#[derive(Debug, PartialEq, Eq)]
pub enum HeaderError {
    Damaged(String),
    Unsupported { problem: String, remedy: String },
}

use HeaderError::{Damaged, Unsupported};

pub struct Header {
    pub keys: Map<String, Value>,
    pub(crate) tensors: Vec<(String, Entry)>,
}

impl Header {
    /// Reads the header from the start of a file of `size` bytes, and checks that every tensor lies within the file.
    pub fn read(source: impl Read, size: u64) -> Result<Self, HeaderError> {
        let mut reader = Reader { source, position: 0, size, values_left: MAX_VALUES };
        if reader.bytes()? != *b"GGUF" {
            return Err(Damaged("it is not a GGUF file".into()));
        }
        let version = reader.u32()?;
        if !(2..=3).contains(&version) {
            let problem = format!("its GGUF version is {version}");
            return Err(Unsupported { problem, remedy: "use a little-endian file of version 2 or 3".into() });
        }
        let tensor_count = reader.count("tensors", MAX_KEYS_OR_TENSORS)?;
        let key_count = reader.count("keys", MAX_KEYS_OR_TENSORS)?;
        let mut keys = Map::new();
        for _ in 0..key_count {
            let (name, kind) = (reader.string(MAX_NAME_BYTES)?, reader.u32()?);
            let value = if kind == LIST { reader.list() } else { reader.value(kind) }?;
            if keys.insert(name.clone(), value).is_some() {
                return Err(Damaged(format!("it has the key {name:.80?} twice")));
            }
        }
        let mut tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>, _>>()?;
        let alignment = keys.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
        let alignment = (alignment.filter(|alignment| alignment.is_power_of_two()))
            .ok_or_else(|| Damaged("`general.alignment` is not a power of two".into()))?;
        place(&mut tensors, reader.position.next_multiple_of(alignment), size)?;
        Ok(Self { keys, tensors })
    }
}

/// Turns the tensors' offsets into file positions. Overlaps are refused, or a small file could fill the memory.
fn place(tensors: &mut [(String, Entry)], data_start: u64, size: u64) -> Result<(), HeaderError> {
    tensors.sort_by_key(|(_, entry)| entry.start);
    let mut end = data_start;
    for (name, entry) in tensors {
        entry.start = entry.start.saturating_add(data_start);
        if entry.start < end {
            return Err(Damaged(format!("the tensor {name:.80?} overlaps another")));
        }
        end = entry.start.saturating_add(entry.len as u64);
        if end > size {
            return Err(truncated(size, end));
        }
    }
    Ok(())
}

fn truncated(size: u64, needed: u64) -> HeaderError {
    Damaged(format!("it is truncated: {size} bytes of at least {needed}"))
}

/// Looks up a tensor type by its number. Returns it with the number of weights and of bytes in one ggml block.
fn kind_of(tensor: &str, id: u32) -> Result<(Kind, usize, usize), HeaderError> {
    if let Some(&(_, format)) = FLOATS.iter().find(|float| float.0 == id) {
        return Ok((Kind::Floats(format), 1, format.bytes()));
    }
    if let Some(blocks) = ggml::TYPES.iter().find(|blocks| blocks.id == id) {
        return Ok((Kind::Blocks(blocks), blocks.len, blocks.bytes));
    }
    let name = OTHER_TYPES.iter().find(|other| other.0 == id).map_or_else(|| id.to_string(), |other| other.1.into());
    let known = Vec::from_iter(ggml::TYPES.iter().map(|blocks| blocks.name)).join(", ").to_uppercase();
    Err(Unsupported {
        problem: format!("the tensor {tensor:.80?} has the type {name}, which is not supported"),
        remedy: format!("use a file with only floats and {known}"),
    })
}

/// Infinity and NaN become strings, since JSON has no number for them and `null` would read as a missing key.
fn float(value: f64) -> Value {
    if value.is_finite() { value.into() } else { value.to_string().into() }
}

struct Reader<R> {
    source: R,
    position: u64,
    size: u64,
    values_left: u64,
}

impl<R: Read> Reader<R> {
    /// Checks that `len` more bytes fit the file and the limit. It is called before memory is allocated for them.
    fn claim(&mut self, len: u64) -> Result<(), HeaderError> {
        self.position = self.position.saturating_add(len);
        match self.position {
            end if end > self.size => Err(truncated(self.size, end)),
            end if end > MAX_HEADER_BYTES => {
                Err(Damaged(format!("its header is larger than {} MiB", MAX_HEADER_BYTES >> 20)))
            }
            _ => Ok(()),
        }
    }

    fn fill<T: AsMut<[u8]>>(&mut self, mut bytes: T) -> Result<T, HeaderError> {
        self.source.read_exact(bytes.as_mut()).map_err(|error| Damaged(error.to_string()))?;
        Ok(bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], HeaderError> {
        self.claim(N as u64)?;
        self.fill([0; N])
    }

    fn u32(&mut self) -> Result<u32, HeaderError> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, HeaderError> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn count(&mut self, things: &str, max: u64) -> Result<u64, HeaderError> {
        match self.u64()? {
            count if count > max => Err(Damaged(format!("its header announces {count} {things}, which is too many"))),
            count => Ok(count),
        }
    }

    fn string(&mut self, max: u64) -> Result<String, HeaderError> {
        let len = self.count("bytes of text", max)?;
        self.claim(len)?;
        String::from_utf8(self.fill(vec![0; len as usize])?)
            .map_err(|_| Damaged(format!("the text before byte {} is not UTF-8", self.position)))
    }

    fn value(&mut self, kind: u32) -> Result<Value, HeaderError> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => float(f32::from_le_bytes(self.bytes()?).into()),
            7 => (self.bytes()? != [0]).into(),
            8 => self.string(MAX_HEADER_BYTES)?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(Damaged(format!("the value at byte {} cannot be of type {kind}", self.position))),
        })
    }

    /// Reads a list, which as in llama.cpp cannot hold further lists.
    fn list(&mut self) -> Result<Value, HeaderError> {
        let (kind, len) = (self.u32()?, self.count("values", self.values_left)?);
        self.values_left -= len;
        (0..len).map(|_| self.value(kind)).collect()
    }

    fn tensor(&mut self) -> Result<(String, Entry), HeaderError> {
        let (name, rank) = (self.string(MAX_NAME_BYTES)?, self.u32()?);
        let impossible = || Damaged(format!("the tensor {name:.80?} has an impossible shape"));
        if !(1..=MAX_DIMENSIONS).contains(&rank) {
            return Err(impossible());
        }
        let size = |_| self.u64()?.try_into().map_err(|_| impossible());
        let mut shape = (0..rank).map(size).collect::<Result<Vec<usize>, _>>()?;
        let (kind, block_len, block_bytes) = kind_of(&name, self.u32()?)?;
        let start = self.u64()?;
        let weights = shape.iter().try_fold(1_usize, |product, &size| product.checked_mul(size));
        let len = weights.and_then(|weights| (weights / block_len).checked_mul(block_bytes));
        let len = len.filter(|&len| len > 0 && shape[0].is_multiple_of(block_len)).ok_or_else(impossible)?;
        // GGUF lists the innermost dimension first, and safetensors lists it last.
        shape.reverse();
        Ok((name, Entry { kind, shape, start, len }))
    }
}
