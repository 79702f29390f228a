//! Writes the labels and probabilities of vLLM's `/classify`.

use std::sync::Arc;

use flowrig_protocol::ApiError;
use serde_json::json;

use super::{numbers, write_list};
use crate::pooling::Vectors;
use crate::pooling::job::pooler;

pub(super) async fn write(vectors: &mut Vectors) -> Result<String, ApiError> {
    let service = Arc::clone(&vectors.service);
    let item = |index, probabilities: Vec<f32>| {
        let label = json!(pooler(&service.model).label(&probabilities));
        let count = probabilities.len();
        format!(r#"{{"index":{index},"label":{label},"probs":{},"num_classes":{count}}}"#, numbers(&probabilities))
    };
    let items = vectors.map(item).await?;
    write_list("classify", vectors, items).await
}
