//! Reads what is to be embedded or classified: a text, token ids, a conversation, or a list of one of these.

use flowrig_protocol::{ApiError, Fields, MAX_INPUTS};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use super::{options, too_much_text};
use crate::model::Encoding;
use crate::pooling::job::{MAX_TEXT_BYTES, Place, pooler};
use crate::pooling::texts::{Item, Texts};
use crate::{Chat, ServedModel};

/// Reads `input` or `messages`.
pub(super) fn read(model: &ServedModel, fields: &Fields) -> Result<Texts, ApiError> {
    let field = options::given(fields, &["input", "messages"]);
    let raw = fields.raw(field).ok_or_else(|| ApiError::bad_field(field, "is required"))?;
    let asks_for_special_tokens = fields.get("add_special_tokens")?;
    let mut texts = Texts {
        field,
        items: Vec::new(),
        instruction: String::new(),
        add_special_tokens: asks_for_special_tokens.unwrap_or(true),
        length: options::length(model, fields, options::REMEDY)?,
    };
    let content = raw.trim_start_matches(|next: char| next == '[' || next.is_whitespace());
    let depth = raw[..raw.len() - content.len()].matches('[').count();
    let has_ids = content.starts_with(|next: char| next.is_ascii_digit()) || depth > 1 && content.starts_with(']');
    let has_messages = field == "messages" || starts_with_message(content);
    let strings = match &pooler(model).tiktoken {
        _ if has_messages => {
            texts.items = conversations(model, fields, field, depth > 1)?;
            texts.add_special_tokens = asks_for_special_tokens.unwrap_or(false);
            return without_instruction(fields, texts);
        }
        _ if !has_ids => strings(fields, field)?,
        Some(vocabulary) => {
            let lists: Vec<Vec<u32>> = one_or_many(fields, field, depth > 1)?;
            let len = |(index, ids): (usize, &Vec<u32>)| {
                let unknown = |id| format!("has the id {id}, which --tiktoken-vocabulary lacks");
                vocabulary.text_len(ids).map_err(|id| Place { field, index }.error(unknown(id)))
            };
            if lists.iter().enumerate().map(len).sum::<Result<usize, _>>()? > MAX_TEXT_BYTES {
                return Err(too_much_text());
            }
            lists.iter().map(|ids| vocabulary.decode(ids)).collect()
        }
        None => {
            let lists = one_or_many(fields, field, depth > 1)?.into_iter().enumerate();
            let item = |(index, ids)| own_ids(model, ids, asks_for_special_tokens, Place { field, index });
            texts.items = lists.map(item).collect::<Result<_, _>>()?;
            return without_instruction(fields, texts);
        }
    };
    texts.items = strings.into_iter().map(Item::Text).collect();
    texts.instruction = options::instruction(pooler(model), fields, &[])?;
    Ok(texts)
}

/// Says whether the first value in `json` is an object with a `role`.
fn starts_with_message(json: &str) -> bool {
    #[derive(Deserialize)]
    struct Entry {
        role: Option<IgnoredAny>,
    }
    Entry::deserialize(&mut serde_json::Deserializer::from_str(json)).is_ok_and(|entry| entry.role.is_some())
}

fn without_instruction(fields: &Fields, texts: Texts) -> Result<Texts, ApiError> {
    match options::prompt_field(fields) {
        Some(field) => Err(ApiError::bad_field(field, "applies only to texts, and not to token ids or messages")),
        None => Ok(texts),
    }
}

/// Takes the special tokens off a list of ids, so that truncation keeps them. They are also the only sign that the ids
/// are this model's. Clients that were written for OpenAI send tiktoken's, whose vectors would look fine and be wrong.
fn own_ids(
    model: &ServedModel,
    ids: Vec<u32>,
    asks_for_special_tokens: Option<bool>,
    place: Place,
) -> Result<Item, ApiError> {
    let (before, after) = model.tokenizer.frame();
    let inner = ids.strip_prefix(before).and_then(|rest| rest.strip_suffix(after));
    match (asks_for_special_tokens, inner.filter(|inner| inner.len() < ids.len())) {
        (Some(false), _) | (Some(true), None) => Ok(Item::Ids(ids)),
        (_, Some(inner)) => Ok(Item::Ids(inner.into())),
        (None, None) => Err(place.error(
            "has token ids without this model's special tokens around them, so they may be another tokenizer's. \
             LangChain sends tiktoken's: give its OpenAIEmbeddings check_embedding_ctx_length=False, or start the \
             server with --tiktoken-vocabulary. If the ids are this model's, set `add_special_tokens` to true or false",
        )),
    }
}

/// Refuses a list of no inputs or of too many, before its items take any memory.
fn check_count(fields: &Fields, field: &'static str) -> Result<(), ApiError> {
    if (1..=MAX_INPUTS).contains(&fields.required::<Vec<IgnoredAny>>(field)?.len()) {
        return Ok(());
    }
    Err(ApiError::bad_field(field, format!("takes 1 to {MAX_INPUTS} inputs")))
}

fn one_or_many<T: DeserializeOwned>(fields: &Fields, field: &'static str, is_list: bool) -> Result<Vec<T>, ApiError> {
    if !is_list {
        return Ok(vec![fields.required(field)?]);
    }
    check_count(fields, field)?;
    fields.required(field)
}

/// Reads one text or a list of them. Each is a string, Jina's `{"text": …}`, or a `content` of text parts.
pub(super) fn strings(fields: &Fields, field: &'static str) -> Result<Vec<String>, ApiError> {
    if fields.raw(field).ok_or_else(|| ApiError::bad_field(field, "is required"))?.starts_with('[') {
        check_count(fields, field)?;
    }
    let text = |(index, item): (usize, Value)| {
        let problem = "is not a text; this route takes no pictures or other objects";
        text_in(item).ok_or_else(|| Place { field, index }.error(problem))
    };
    fields.tree(field)?.map_or_else(Vec::new, into_items).into_iter().enumerate().map(text).collect()
}

fn into_items(value: Value) -> Vec<Value> {
    if let Value::Array(items) = value { items } else { vec![value] }
}

fn text_in(item: Value) -> Option<String> {
    match item {
        Value::String(text) => Some(text),
        Value::Object(mut object) if !object.contains_key("image") => match object.remove("text") {
            Some(Value::String(text)) => Some(text),
            _ => {
                let parts = into_items(object.remove("content")?).into_iter().map(text_in);
                Some(parts.collect::<Option<Vec<_>>>()?.join("\n"))
            }
        },
        _ => None,
    }
}

fn conversations(
    model: &ServedModel,
    fields: &Fields,
    field: &'static str,
    is_list: bool,
) -> Result<Vec<Item>, ApiError> {
    if let Err(reason) = &model.dialect {
        return Err(ApiError::bad_field(field, format!("has messages, which this model cannot take: {reason}")));
    }
    let continues = fields.flag("continue_final_message", false)?;
    let opens_reply = fields.flag("add_generation_prompt", false)?;
    if continues && opens_reply {
        return Err(ApiError::bad_field("continue_final_message", "needs `add_generation_prompt` to be false"));
    }
    let lists: Vec<Vec<Value>> = if is_list {
        check_count(fields, field)?;
        fields.tree(field)?.unwrap_or_default()
    } else {
        vec![fields.tree(field)?.unwrap_or_default()]
    };
    let (mut variables, variable_bytes) = options::variables(fields)?;
    variables.insert("add_generation_prompt".into(), opens_reply.into());
    let bytes = fields.raw(field).map_or(0, str::len) / lists.len() + variable_bytes;
    let item = |messages| {
        let mut chat = Chat::of(messages);
        chat.field = Some(field);
        chat.encoding = Encoding { only_counts: true, ..Encoding::default() };
        chat.conversation.variables = variables.clone();
        chat.conversation.continues = continues;
        Item::Chat(Box::new(chat), bytes)
    };
    if bytes * lists.len() > MAX_TEXT_BYTES {
        return Err(too_much_text());
    }
    Ok(lists.into_iter().map(item).collect())
}
