//! Reads and writes vLLM's `/score`, and `/rerank` as Cohere and Jina have it.

use flowrig_protocol::{ApiError, Fields, SCORED_FIELDS};
use serde_json::{Value, json};

use super::options::{self, DOCUMENT_PROMPTS, QUERY_PROMPTS};
use super::{Pieces, Writer, inputs, numbers, write_list};
use crate::ServedModel;
use crate::model::Side;
use crate::pooling::Vectors;
use crate::pooling::job::{Inputs, Length, pooler};
use crate::pooling::pairs::Pairs;
use crate::pooling::texts::{Item, Texts};

const REMEDY: &str = "shorten it, or set `truncate_prompt_tokens` to -1, or `max_tokens_per_doc`";

pub(super) struct Ranking {
    top_n: usize,
    /// If the reply repeats the documents, this has each as JSON.
    documents: Option<Vec<String>>,
}

pub(super) fn read_score(model: &ServedModel, fields: &Fields) -> Result<Inputs, ApiError> {
    let is_given = |names: &[&str; 2]| names.iter().all(|name| fields.raw(name).is_some());
    let names = SCORED_FIELDS.into_iter().find(is_given).ok_or_else(|| {
        ApiError::bad_request("The body needs `queries` and `documents`, or else `text_1` and `text_2`.")
    })?;
    let queries = inputs::strings(fields, names[0])?;
    let documents = inputs::strings(fields, names[1])?;
    if ![1, documents.len()].contains(&queries.len()) {
        return Err(ApiError::bad_field(names[0], format!("must have one text, or as many as `{}`", names[1])));
    }
    read_pairs(model, fields, names, [queries, documents], [&[], &[]])
}

pub(super) fn read_rerank(model: &ServedModel, fields: &Fields) -> Result<(Inputs, Writer), ApiError> {
    let query = inputs::strings(fields, "query")?;
    if query.len() > 1 {
        return Err(ApiError::bad_field("query", "must be one text"));
    }
    let documents = inputs::strings(fields, "documents")?;
    let repeated = || documents.iter().map(|text| json!(text).to_string()).collect();
    let ranking = Ranking {
        top_n: positive(fields, options::given(fields, &["top_n", "top_k"]))?.unwrap_or(usize::MAX),
        documents: fields.flag("return_documents", true)?.then(repeated),
    };
    let prompts = [QUERY_PROMPTS, DOCUMENT_PROMPTS];
    Ok((read_pairs(model, fields, ["query", "documents"], [query, documents], prompts)?, Writer::Ranking(ranking)))
}

/// Reads a limit, for which zero means that there is none.
fn positive(fields: &Fields, name: &'static str) -> Result<Option<usize>, ApiError> {
    Ok(fields.count(name, 0..=usize::MAX)?.filter(|&count| count > 0))
}

/// `prompts` has the names of the prompts that an embedder puts before a query, and before a document.
fn read_pairs(
    model: &ServedModel,
    fields: &Fields,
    names: [&'static str; 2],
    [queries, documents]: [Vec<String>; 2],
    prompts: [&[&str]; 2],
) -> Result<Inputs, ApiError> {
    let pooler = pooler(model);
    let length = options::length(model, fields, REMEDY)?;
    let max_tokens = [positive(fields, "max_tokens_per_query")?, positive(fields, "max_tokens_per_doc")?];
    let add_special_tokens = fields.flag("add_special_tokens", !pooler.has_pair_template)?;
    if !pooler.has_pair_template {
        let problem = "is for a reranker's template, and this model has none";
        fields.refuse(&[("instruction", &[]), ("chat_template_kwargs", &["{}"])], problem)?;
    }
    if pooler.embeds() {
        let (before, after) = if add_special_tokens { model.tokenizer.frame() } else { Default::default() };
        let texts = |part: usize, strings: Vec<String>| {
            let shorter = |count: usize| Length {
                limit: length.limit.min(count.saturating_add(before.len() + after.len())),
                cut: length.cut.or(Some(Side::Right)),
                ..length
            };
            Ok::<_, ApiError>(Texts {
                field: names[part],
                items: strings.into_iter().map(Item::Text).collect(),
                instruction: options::instruction(pooler, fields, prompts[part])?,
                add_special_tokens,
                length: max_tokens[part].map_or(length, shorter),
            })
        };
        return Ok(Inputs::Cosines { queries: texts(0, queries)?, documents: texts(1, documents)? });
    }
    let (mut variables, mut variable_bytes) = options::variables(fields)?;
    if let Some(instruction) = fields.get::<String>("instruction")? {
        variable_bytes += instruction.len();
        variables.entry("instruction").or_insert(Value::String(instruction));
    }
    Ok(Inputs::Pairs(Pairs {
        fields: names,
        queries,
        documents,
        max_tokens,
        instruction: options::instruction(pooler, fields, &[])?,
        variables,
        variable_bytes,
        add_special_tokens,
        length,
    }))
}

pub(super) async fn write(vectors: &mut Vectors) -> Result<String, ApiError> {
    let item =
        |(index, score): (usize, f32)| format!(r#"{{"index":{index},"object":"score","score":{}}}"#, numbers(&score));
    let items = vectors.scores().await?.into_iter().enumerate().map(item).collect();
    write_list("score", vectors, items).await
}

impl Ranking {
    pub async fn write(self, vectors: &mut Vectors) -> Result<String, ApiError> {
        let mut ranked = Vec::from_iter(vectors.scores().await?.into_iter().enumerate());
        // The sort is stable, so documents with the same score stay in their order.
        ranked.sort_by(|(_, one), (_, other)| other.total_cmp(one));
        ranked.truncate(self.top_n);
        let result = |(index, score): (usize, f32)| {
            let document = self.documents.as_ref().map(|texts| format!(r#""document":{{"text":{}}},"#, texts[index]));
            format!(r#"{{"index":{index},{}"relevance_score":{}}}"#, document.unwrap_or_default(), numbers(&score))
        };
        let tokens = vectors.prompt_tokens();
        let mut reply = Pieces::after(&json!({
            "id": format!("score-{}", vectors.id),
            "model": vectors.service.model.name(),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }));
        reply.push(r#","results":"#);
        reply.push_list(ranked.into_iter().map(result));
        reply.close().await
    }
}
