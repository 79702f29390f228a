//! Puts the stored items that a request refers to into its `input`, and stores its response.
//!
//! This works on JSON alone, so a router does it just as a server does, and its workers need nothing stored.

use axum::http::StatusCode;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::store::{Item, Store, StoredResponse};
use crate::ApiError;
use crate::body::MAX_BODY_BYTES;
use crate::fields::{Fields, MAX_TREE_VALUES, count_values};

/// A stream whose response can be stored ends with one of these events.
const LAST_EVENTS: [&str; 2] = ["event: response.completed\ndata: ", "event: response.incomplete\ndata: "];

/// The `previous_response_id` and `store` that a response reports. They travel with the request, since the worker that
/// writes the response may be behind the router that stores it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lineage {
    pub previous_response_id: Option<String>,
    pub store: bool,
}

/// One request with its whole conversation so far, which is kept until the response can be stored.
pub(crate) struct Turn {
    pub lineage: Lineage,
    client: u32,
    /// This is empty if the response will not be stored.
    input: Vec<Item>,
}

/// The fields that tell a reference from other items.
#[derive(Deserialize)]
struct ItemHead {
    id: Option<String>,
    r#type: Option<String>,
    role: Option<IgnoredAny>,
}

impl ItemHead {
    /// A reference may leave out its type, as a message may.
    fn into_reference(self) -> Option<String> {
        self.id.filter(|_| self.r#type.map_or(self.role.is_none(), |kind| kind == "item_reference"))
    }
}

/// Explains why an id is unknown. It says the same of another key's id, so that none can be confirmed.
pub(crate) fn not_stored(id: &str) -> String {
    format!(
        "{id:?}, which is not stored here. A response stays in the memory of the server or router that gave it, for its \
         API key, until that stops or --response-store-bytes is used up"
    )
}

impl Turn {
    /// Looks up the items that `body` refers to. If there are any, it also returns a body that has them written out.
    pub fn begin(store: &Store, client: u32, body: &[u8]) -> Result<(Self, Option<String>), ApiError> {
        let fields = Fields::parse(body)?;
        let previous: Option<String> = fields.get("previous_response_id")?;
        let mut input = match &previous {
            None => Vec::new(),
            Some(id) => store
                .conversation(client, id)
                .ok_or_else(|| ApiError::bad_field("previous_response_id", format!("is {}", not_stored(id))))?,
        };
        let mut has_references = previous.is_some();
        for item in given_items(&fields)? {
            let Some(id) = serde_json::from_str(&item.json).ok().and_then(ItemHead::into_reference) else {
                input.push(item);
                continue;
            };
            let missing =
                || ApiError::new(StatusCode::NOT_FOUND, format!("An `item_reference` is {}.", not_stored(&id)));
            input.push(store.output_item(client, &id).ok_or_else(missing)?);
            has_references = true;
        }
        let expanded = has_references.then(|| with_input(&fields, &input)).transpose()?;
        let lineage = Lineage { previous_response_id: previous, store: fields.flag("store", true)? && store.is_on() };
        Ok((Self { input: if lineage.store { input } else { Vec::new() }, lineage, client }, expanded))
    }

    /// Estimates the memory that this holds until its response is stored.
    pub fn bytes(&self) -> usize {
        self.input.iter().map(|item| item.json.len() + 2 * size_of::<Item>()).sum()
    }

    /// Stores the response in `events`, if these whole server-sent events include the stream's last.
    pub fn watch_stream(&mut self, store: &Store, events: &[u8]) -> Option<()> {
        let events = std::str::from_utf8(events).ok()?;
        let (_, rest) = LAST_EVENTS.iter().find_map(|start| events.split_once(start))?;
        let event = Fields::try_parse(rest.lines().next()?.as_bytes()).ok()?;
        self.finish(store, event.raw("response")?.as_bytes())
    }

    /// Stores `response`. It returns `None` if that is no response object, which only a worker other than flowrig can
    /// cause.
    pub fn finish(&mut self, store: &Store, response: &[u8]) -> Option<()> {
        #[derive(Deserialize)]
        struct Response<'a> {
            id: String,
            #[serde(borrow)]
            output: Vec<&'a RawValue>,
        }
        let Response { id, output } = serde_json::from_slice(response).ok()?;
        let mut items = std::mem::take(&mut self.input);
        let mut outputs = Vec::new();
        for item in output {
            let head: ItemHead = serde_json::from_str(item.get()).ok()?;
            outputs.extend(head.id.map(|id| (id, items.len())));
            items.push(Item::new(item.get()));
        }
        items.shrink_to_fit();
        store.insert(self.client, &id, StoredResponse { body: response.to_vec().into(), items, outputs });
        Some(())
    }
}

fn given_items(fields: &Fields) -> Result<Vec<Item>, ApiError> {
    match fields.raw("input") {
        None => Ok(Vec::new()),
        Some(text) if text.starts_with('"') => Ok(vec![Item::new(&format!(r#"{{"role":"user","content":{text}}}"#))]),
        Some(list) if count_values(list) > MAX_TREE_VALUES => {
            Err(ApiError::bad_field("input", format!("has more than {MAX_TREE_VALUES} JSON values")))
        }
        Some(list) => match serde_json::from_str::<Vec<&RawValue>>(list) {
            Ok(items) => Ok(items.iter().map(|item| Item::new(item.get())).collect()),
            Err(_) => Err(ApiError::bad_field("input", "must be a string or a list of items")),
        },
    }
}

/// Writes the body with `input` in it. The size is checked first, since many references to one large item would make a
/// huge body.
fn with_input(fields: &Fields, input: &[Item]) -> Result<String, ApiError> {
    let others = fields.to_json_with(&[("input", Value::Null), ("previous_response_id", Value::Null)]);
    if others.len() + input.iter().map(|item| item.json.len() + 1).sum::<usize>() > MAX_BODY_BYTES {
        let problem = format!("is over the limit of {} MiB with the stored items in it", MAX_BODY_BYTES >> 20);
        return Err(ApiError::bad_field("input", problem));
    }
    let items = Vec::from_iter(input.iter().map(|item| &*item.json)).join(",");
    Ok(format!(r#"{{"input":[{items}]{}{}"#, if others == "{}" { "" } else { "," }, &others[1..]))
}
