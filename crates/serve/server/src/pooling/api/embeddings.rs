//! Writes the embeddings of OpenAI's `/v1/embeddings`.

use base64::prelude::{BASE64_STANDARD, Engine};
use flowrig_protocol::{ApiError, Fields};
use half::{bf16, f16};
use serde::Deserialize;

use super::{numbers, options, write_list};
use crate::pooling::Vectors;

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    #[default]
    Float,
    Base64,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Precision {
    #[default]
    Float32,
    Float16,
    Bfloat16,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ByteOrder {
    #[default]
    #[serde(alias = "native")]
    Little,
    Big,
}

/// How a vector is written. As in vLLM, the precision and the byte order apply only to Base64.
#[derive(Clone, Copy, Default)]
pub(super) struct Format {
    encoding: Encoding,
    precision: Precision,
    order: ByteOrder,
}

impl Format {
    pub const BASE64: Self =
        Self { encoding: Encoding::Base64, precision: Precision::Float32, order: ByteOrder::Little };

    pub fn read(fields: &Fields) -> Result<Self, ApiError> {
        Ok(Self {
            encoding: fields.get(options::given(fields, &["encoding_format", "embedding_type"]))?.unwrap_or_default(),
            precision: fields.get("embed_dtype")?.unwrap_or_default(),
            order: fields.get("endianness")?.unwrap_or_default(),
        })
    }

    /// Returns the vector as JSON.
    pub fn write(self, vector: &[f32]) -> String {
        let bytes = match (self.encoding, self.precision) {
            (Encoding::Float, _) => return numbers(vector),
            (_, Precision::Float32) => self.bytes(vector, f32::to_le_bytes),
            (_, Precision::Float16) => self.bytes(vector, |value| f16::from_f32(value).to_le_bytes()),
            (_, Precision::Bfloat16) => self.bytes(vector, |value| bf16::from_f32(value).to_le_bytes()),
        };
        format!("\"{}\"", BASE64_STANDARD.encode(bytes))
    }

    fn bytes<const SIZE: usize>(self, vector: &[f32], little_endian: impl Fn(f32) -> [u8; SIZE]) -> Vec<u8> {
        let mut values = Vec::from_iter(vector.iter().map(|&value| little_endian(value)));
        if let ByteOrder::Big = self.order {
            values.iter_mut().for_each(|bytes| bytes.reverse());
        }
        values.into_flattened()
    }
}

pub(super) async fn write(format: Format, vectors: &mut Vectors) -> Result<String, ApiError> {
    let item = |index, vector: Vec<f32>| {
        format!(r#"{{"index":{index},"object":"embedding","embedding":{}}}"#, format.write(&vector))
    };
    let items = vectors.map(item).await?;
    write_list("embd", vectors, items).await
}
