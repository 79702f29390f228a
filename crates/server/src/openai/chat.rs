//! `/v1/chat/completions`

use std::collections::BTreeMap;

use flowrig_scheduler::Token;
use flowrig_text::Tokenizer;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::settings::MAX_LOGPROBS;
use super::{Api, Lazy};
use crate::fields::Fields;
use crate::{ApiError, Delta, Job, ServedModel};

#[derive(Default)]
pub(crate) struct Chat;

impl Api for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const STREAMED_OBJECT: &str = "chat.completion.chunk";

    fn job(model: &ServedModel, fields: &Fields) -> Result<Job, ApiError> {
        if fields.flag("echo", false)? {
            return Err(ApiError::bad_field("echo", "is supported only by /v1/completions"));
        }
        let (has_logprobs, top) =
            (fields.flag("logprobs", false)?, fields.count("top_logprobs", 0..=MAX_LOGPROBS)?.unwrap_or(0));
        if top > 0 && !has_logprobs {
            return Err(ApiError::bad_field("top_logprobs", "needs `logprobs` to be true"));
        }
        let max_tokens =
            fields.count("max_completion_tokens", 1..=usize::MAX)?.or(fields.count("max_tokens", 1..=usize::MAX)?);
        let mut variables: Map<String, Value> = fields.tree("chat_template_kwargs")?.unwrap_or_default();
        if let Some(add) = fields.get::<bool>("add_generation_prompt")? {
            variables.insert("add_generation_prompt".into(), add.into());
        }
        let prompt = model.chat_prompt(read_messages(fields)?, variables, fields.flag("add_special_tokens", false)?)?;
        Ok(Job { max_tokens, logprobs: has_logprobs.then_some(top), ..Job::new(model, vec![prompt]) })
    }

    fn text(delta: &Delta, is_streamed: bool) -> (&'static str, Value) {
        let message = match delta.is_first {
            true => json!({"role": "assistant", "content": delta.text}),
            false => json!({"content": delta.text}),
        };
        (if is_streamed { "delta" } else { "message" }, message)
    }

    fn logprobs(&mut self, tokenizer: &Tokenizer, delta: &Delta) -> impl Serialize {
        let entry = |id, logprob: f32| {
            let bytes = tokenizer.bytes(id);
            json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes})
        };
        let with_alternatives = move |token: &Token| {
            let logprobs = token.logprobs.as_ref()?;
            let mut own = entry(token.id, logprobs.own);
            own["top_logprobs"] = logprobs.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
            Some(own)
        };
        BTreeMap::from([("content", Lazy(delta.tokens.iter().filter_map(with_alternatives)))])
    }
}

/// Each message keeps its fields for the template, with `content` as one string.
fn read_messages(fields: &Fields) -> Result<Vec<Value>, ApiError> {
    let messages: Vec<Map<String, Value>> = fields.tree("messages")?.unwrap_or_default();
    if messages.is_empty() {
        return Err(ApiError::bad_field("messages", "must be a list of at least one message"));
    }
    let read = |(index, mut message): (usize, Map<String, Value>)| {
        let invalid =
            |problem: String| ApiError::bad_field("messages", format!("is not valid at [{index}]: {problem}"));
        let role = message.get("role").and_then(Value::as_str).filter(|role| !role.is_empty());
        let may_be_silent = role.ok_or_else(|| invalid("`role` must be a name".into()))? == "assistant";
        let content = message.entry("content").or_insert(Value::Null);
        *content = match content.take() {
            Value::Null if may_be_silent => "".into(),
            text @ Value::String(_) => text,
            Value::Array(parts) => {
                parts.iter().map(text_of_part).collect::<Result<Vec<_>, _>>().map_err(invalid)?.join("\n").into()
            }
            _ => return Err(invalid("`content` must be a string or a list of parts".into())),
        };
        Ok(message.into())
    };
    messages.into_iter().enumerate().map(read).collect()
}

fn text_of_part(part: &Value) -> Result<&str, String> {
    match part["type"].as_str() {
        None | Some("text") => part.get("text").unwrap_or(part).as_str().ok_or("a part needs a `text` string".into()),
        Some(kind) => Err(format!("parts of type `{kind}` are not supported; send only text")),
    }
}
