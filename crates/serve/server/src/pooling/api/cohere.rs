//! Reads and writes Cohere's `/v2/embed`.

use flowrig_protocol::{ApiError, Fields};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::embeddings::Format;
use super::{Pieces, inputs, numbers, options};
use crate::ServedModel;
use crate::pooling::Vectors;
use crate::pooling::job::{Inputs, pooler};
use crate::pooling::texts::{Item, Texts};

/// Cohere's `int8` and `uint8` are missing, since their scale would have to be calibrated for each model.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Float,
    Base64,
    Binary,
    Ubinary,
}

pub(super) struct Writer {
    kinds: Vec<Kind>,
    /// The reply repeats the request's `texts`, which this has as JSON.
    texts: Option<String>,
}

pub(super) fn read(model: &ServedModel, fields: &Fields) -> Result<(Inputs, super::Writer), ApiError> {
    let pooler = pooler(model);
    let mut kinds: Vec<Kind> = fields.list("embedding_types")?;
    kinds.extend(kinds.is_empty().then_some(Kind::Float));
    kinds.sort();
    kinds.dedup();
    let width = options::dimensions(pooler, fields)?.or(pooler.default_dimensions).unwrap_or(pooler.width);
    if kinds.iter().any(|kind| matches!(kind, Kind::Binary | Kind::Ubinary)) && !width.is_multiple_of(8) {
        let problem = format!("asks for bits, but {width} dimensions do not fill whole bytes");
        return Err(ApiError::bad_field("embedding_types", problem));
    }
    let field = options::given(fields, &["texts", "inputs"]);
    if field == "texts" && fields.raw("inputs").is_some() {
        return Err(ApiError::bad_field("inputs", "cannot be combined with `texts`"));
    }
    let strings = inputs::strings(fields, field)?;
    let writer = Writer { kinds, texts: (field == "texts").then(|| json!(strings).to_string()) };
    let texts = Texts {
        field,
        items: strings.into_iter().map(Item::Text).collect(),
        instruction: options::instruction(pooler, fields, &[])?,
        add_special_tokens: fields.flag("add_special_tokens", true)?,
        length: options::length(model, fields, "shorten it, or set `truncate` to END")?,
    };
    Ok((Inputs::Texts(texts), super::Writer::Cohere(writer)))
}

impl Kind {
    fn write(self, vector: &[f32]) -> String {
        // A byte has the signs of eight numbers, the first in its highest bit.
        let byte = |values: &[f32]| values.iter().fold(0_i16, |byte, &value| 2 * byte + i16::from(value >= 0.0));
        match self {
            Self::Float => numbers(vector),
            Self::Base64 => Format::BASE64.write(vector),
            Self::Binary => numbers(&Vec::from_iter(vector.chunks(8).map(|values| byte(values) - 128))),
            Self::Ubinary => numbers(&Vec::from_iter(vector.chunks(8).map(byte))),
        }
    }
}

impl Writer {
    pub async fn write(self, vectors: &mut Vectors) -> Result<String, ApiError> {
        let each_kind = |_, vector: Vec<f32>| Vec::from_iter(self.kinds.iter().map(|kind| kind.write(&vector)));
        let mut written = vectors.map(each_kind).await?;
        let mut reply = Pieces::after(&json!({
            "id": format!("embd-{}", vectors.id),
            "response_type": "embeddings_by_type",
            "meta": {"api_version": {"version": "2"}, "billed_units": {"input_tokens": vectors.prompt_tokens()}},
        }));
        if let Some(texts) = self.texts {
            reply.push(r#","texts":"#);
            reply.push(texts);
        }
        for (column, kind) in self.kinds.iter().enumerate() {
            reply.push(if column == 0 { r#","embeddings":{"# } else { "," });
            reply.push(format!("{}:", json!(kind)));
            reply.push_list(written.iter_mut().map(|row| std::mem::take(&mut row[column])));
        }
        reply.push("}");
        reply.close().await
    }
}
