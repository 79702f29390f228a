//! Sends a workload to a server, and notes when each token arrives.

use std::ops::Range;
use std::time::{Duration, Instant};

use flowrig_protocol::client::cause;
use flowrig_server::upstream::Upstream;
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{Method, Response};
use serde_json::{Value, json};

use super::workloads::Call;

/// Prompts use the first of these ranges that the model has. It lies past the special tokens of most vocabularies, and
/// the second suits the tiny ones of tests.
const ID_RANGES: [Range<u32>; 2] = [1000..20_000, 16..256];
const REPLY_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_EVENT_BYTES: usize = 1 << 20;
const SHOWN_CHARACTERS: usize = 300;

pub struct Reply {
    pub sent: Instant,
    /// These are the times of the events that had a choice. There is at least one.
    pub arrivals: Vec<Instant>,
    pub prompt_tokens: usize,
    pub asked_tokens: usize,
    pub output_tokens: usize,
}

pub struct Run {
    pub start: Instant,
    pub end: Instant,
    pub replies: Vec<Reply>,
}

impl Run {
    pub fn seconds(&self) -> f64 {
        (self.end - self.start).as_secs_f64()
    }
}

/// Sends a short request, and returns a range of token ids that the model has.
pub async fn warm_up(server: &Upstream) -> Result<Range<u32>, String> {
    let mut problem = String::new();
    for ids in ID_RANGES {
        match complete(server, Call { prompt: ids.clone().rev().take(32).collect(), max_tokens: 4 }).await {
            Ok(_) => return Ok(ids),
            Err(found) => problem = found,
        }
    }
    Err(server.describe(&problem))
}

/// Each client sends its next call when its last has ended.
pub async fn run(server: &Upstream, calls: impl Iterator<Item = Call>, clients: usize) -> Result<Run, String> {
    let start = Instant::now();
    let replies = stream::iter(calls).map(|call| complete(server, call)).buffer_unordered(clients).try_collect().await;
    Ok(Run { start, end: Instant::now(), replies: replies.map_err(|problem| server.describe(&problem))? })
}

async fn complete(server: &Upstream, Call { prompt, max_tokens }: Call) -> Result<Reply, String> {
    let body = json!({
        "model": server.model(), "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true,
        "stream": true, "stream_options": {"include_usage": true},
    });
    let request = server.request(Method::POST, "/v1/completions").json(&body);
    let sent = Instant::now();
    let mut response = request.timeout(REPLY_TIMEOUT).send().await.map_err(|error| cause(&error))?;
    if !response.status().is_success() {
        let text = response.chunk().await.ok().flatten().unwrap_or_default();
        return Err(format!("/v1/completions answers {}: {}", response.status(), shortened(&text)));
    }
    let mut arrivals = Vec::new();
    let mut counted = None;
    let mut has_ended = false;
    read_events(response, |event| {
        if let Some(choice) = event["choices"].get(0) {
            arrivals.push(Instant::now());
            has_ended |= !choice["finish_reason"].is_null();
        }
        counted = event["usage"]["completion_tokens"].as_u64().or(counted);
    })
    .await?;
    if !has_ended {
        return Err("a reply ended early, or was no stream of completions".into());
    }
    let output_tokens = counted.map_or(arrivals.len().min(max_tokens), |count| count as usize);
    Ok(Reply { sent, arrivals, prompt_tokens: prompt.len(), asked_tokens: max_tokens, output_tokens })
}

/// Calls `take` for each server-sent event as it arrives.
async fn read_events(mut response: Response, mut take: impl FnMut(&Value)) -> Result<(), String> {
    let mut unread = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| format!("a reply broke off: {}", cause(&error)))? {
        unread.extend_from_slice(&chunk);
        let whole = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        for data in unread[..whole].split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(b"data:")) {
            // The final `[DONE]` is not JSON, and becomes null.
            let event: Value = serde_json::from_slice(data).unwrap_or_default();
            if !event["error"].is_null() {
                return Err(format!("a reply failed: {}", shortened(data)));
            }
            take(&event);
        }
        unread.drain(..whole);
        if unread.len() > MAX_EVENT_BYTES {
            return Err("a reply was no stream of completions".into());
        }
    }
    Ok(())
}

fn shortened(text: &[u8]) -> String {
    String::from_utf8_lossy(text).trim().chars().take(SHOWN_CHARACTERS).collect()
}
