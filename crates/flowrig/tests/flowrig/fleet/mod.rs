//! Tests routers and workers as real processes. This file has the helpers that start them and compare replies.

mod access;
mod chaos;
mod failover;
mod others;
mod pictures;
mod proxies;
mod responses;
mod routing;
mod split;
mod tls;
mod updates;
mod watching;
mod wire;

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

fn worker_command(model: impl AsRef<Path>, flags: &[&str]) -> Command {
    let mut command = flowrig("serve", model);
    command.args(["--served-model-name", "tiny", "--kv-cache-memory-bytes", "64M"]).args(flags);
    command
}

fn worker(model: impl AsRef<Path>, flags: &[&str]) -> Server {
    Server::start(&mut worker_command(model, flags)).unwrap()
}

fn router_command(flags: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_flowrig"));
    // A busy test machine must not make a worker look dead.
    command.env_clear().args(["route", "--worker-timeout", "60"]).args(flags);
    command
}

/// Starts a router, and returns once it sees all its workers as up.
pub fn router(urls: &[&str], flags: &[&str]) -> Server {
    let router = Server::start(router_command(flags).arg("--worker").args(urls)).unwrap();
    wait_until(|| workers_up(&router) == urls.len());
    router
}

fn workers_up(router: &Server) -> usize {
    router.labelled_metric("flowrig_router_workers", r#"state="up""#) as usize
}

/// Returns `len` token ids that share no cacheable prefix with those of another `seed`.
fn tokens(seed: usize, len: usize) -> Vec<usize> {
    (0..len).map(|index| 10 + [seed, seed / 400, index * 7 + seed][index.min(2)] % 400).collect()
}

/// Changes one weight of a model, as the smallest of fine-tunes would.
fn fine_tuned(base: tempfile::TempDir) -> tempfile::TempDir {
    let path = base.path().join("model.safetensors");
    let mut bytes = std::fs::read(&path).unwrap();
    let place = bytes.len() - 70_001;
    bytes[place] ^= 1;
    std::fs::write(path, bytes).unwrap();
    base
}

/// Sends a fixed prompt of 100 tokens, and returns how many of them were cached.
fn cached_tokens(server: &Server, key: &str, changes: Value) -> u64 {
    let body = with(&json!({"prompt": tokens(1, 100), "max_tokens": 1}), changes);
    let reply: Value = server.request("POST", COMPLETIONS).bearer_auth(key).json(&body).send().unwrap().json().unwrap();
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or_else(|| panic!("{reply}"))
}

fn endless() -> Value {
    json!({"prompt": "Hi", "max_tokens": 90_000, "ignore_eos": true, "seed": 1})
}

/// Removes a reply's times and cache counts, and replaces each id by the order of its first use.
fn comparable(mut reply: Value) -> Value {
    fn visit(value: &mut Value, ids: &mut Vec<Value>) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| visit(item, ids)),
            Value::Object(fields) => {
                fields.retain(|name, _| !["created", "created_at", "cached_tokens"].contains(&name.as_str()));
                for (name, field) in fields {
                    if !["id", "item_id", "call_id"].contains(&name.as_str()) {
                        visit(field, ids);
                        continue;
                    }
                    if !ids.contains(field) {
                        ids.push(field.clone());
                    }
                    *field = ids.iter().position(|id| id == field).into();
                }
            }
            _ => {}
        }
    }
    visit(&mut reply, &mut Vec::new());
    reply
}

/// Returns a reply in comparable form: its body, or if it is streamed each choice's events in turn.
fn reply(server: &Server, route: &str, body: &Value, is_streamed: bool) -> Value {
    if !is_streamed {
        return comparable(server.post(route, body));
    }
    let mut events = server.stream(route, body);
    events.sort_by_key(|event| event["choices"][0]["index"].as_u64().unwrap_or(u64::MAX));
    comparable(events.into())
}
