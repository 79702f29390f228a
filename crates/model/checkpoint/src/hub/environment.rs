//! The environment variables that flowrig shares with Python's `huggingface_hub`.

use std::path::PathBuf;
use std::time::Duration;

/// A variable that is empty counts as unset, because container manifests often pass those.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().and_then(trimmed)
}

fn trimmed(text: String) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn user_home() -> PathBuf {
    variable("HOME").map_or_else(std::env::temp_dir, PathBuf::from)
}

fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| user_home().join(rest)))
}

/// Reads a duration in seconds. It is limited to a day, which keeps every deadline within the clock's range.
fn seconds(name: &str) -> Option<Duration> {
    let seconds = variable(name)?.parse().ok().filter(|&seconds: &f64| seconds > 0.0)?;
    Some(Duration::from_secs_f64(seconds.min(86_400.0)))
}

fn hf_home() -> PathBuf {
    let caches = || path("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
    path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

pub(super) fn cache_root() -> PathBuf {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| hf_home().join("hub"))
}

pub(super) fn endpoint() -> String {
    variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into())
}

/// Returns the token from the environment, or else the one that `hf auth login` stored.
pub(super) fn token() -> Option<String> {
    let files = path("HF_TOKEN_PATH").into_iter().chain([hf_home().join("token")]);
    let mut stored =
        files.filter_map(|file| trimmed(flowrig_textfile::decode(&std::fs::read(file).ok()?).ok()?.into()));
    variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(|| stored.next())
}

pub(super) fn hides_token() -> bool {
    is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")
}

pub(super) fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE")
}

/// Returns how long a connection may be silent before it is given up.
pub(super) fn silence_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or(Duration::from_secs(10))
}

/// Returns how long a start waits for news of a newer commit when the cache already has a whole copy.
pub(super) fn update_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or(Duration::from_secs(1))
}
