//! Downloads from the Hugging Face hub into its standard cache.
//!
//! All of a model's files come from one commit. A file enters the cache only after its hash has been checked, the
//! weights enter after the small files, and a branch's name points to a commit only once its weights are there (or its
//! tokenizer, if only that is wanted). So a snapshot that has its weights is whole.
//!
//! Here a *snapshot* is the hub's term for the files of one commit, and a
//! *detached* commit is one that no branch or tag points to.

mod access;
mod cache;
mod checksum;
mod client;
mod download;
mod environment;
mod retry;
mod snapshot;

use std::collections::BTreeSet;
use std::path::PathBuf;

pub use access::{Hub, HubToken};
use cache::{Cache, files_under};
pub(crate) use snapshot::Snapshot;
use tracing::{info, warn};

use crate::gguf::names;
use crate::locate::require_config_format;
use crate::{Error, Folder, files};

pub(crate) const DEFAULT_REVISION: &str = "main";

fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && name.chars().all(|next| next.is_ascii_alphanumeric() || "_-.".contains(next))
}

pub(crate) fn is_id(model: &str) -> bool {
    model.split('/').count() <= 2 && model.split('/').all(is_name)
}

fn is_commit(name: &str) -> bool {
    name.len() == 40 && name.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Downloads a model's small files, and returns a folder that downloads the weights when they are first asked for.
/// A copy in the cache can stand in for it if it `is_whole`.
pub(crate) fn locate(hub: &Hub, id: &str, revision: &str, is_whole: fn(&Folder) -> bool) -> Result<Folder, Error> {
    let whole = |path| Some(Folder::local(path)).filter(is_whole);
    fetch(hub, id, revision, cached_commits(hub, id, revision)?, whole, |snapshot, has_copy| {
        if !snapshot.has(files::CONFIG) && snapshot.listing.files.iter().any(|name| name.ends_with(".gguf")) {
            return Err(Error::new(id, "it holds GGUF files", format!("choose one, as in {id}:Q4_K_M")));
        }
        require_config_format(id, |name| snapshot.has(name))?;
        let small = files::SMALL.iter().chain(files::of_tokenizer(|name| snapshot.has(name)));
        snapshot.download(small.copied().filter(|name| snapshot.has(name)))?;
        let configs = Folder::local(snapshot.path()).module_configs();
        snapshot.download(configs.iter().map(String::as_str).filter(|name| snapshot.has(name)))?;
        let folder = Folder::downloading(snapshot.path(), snapshot);
        // Once the caller has read this commit's config, it is too late to go back to the cached commit's weights.
        if has_copy && !hub.skips_weights {
            folder.weight_paths()?;
        }
        Ok(folder)
    })
}

/// Downloads only the config and ModelOpt's addition to it, and returns their folder.
pub(crate) fn locate_config(hub: &Hub, id: &str, revision: &str) -> Result<PathBuf, Error> {
    let mut commits = cached_commits(hub, id, revision)?;
    // A config alone does not make a branch point to its commit.
    if commits.is_empty() && revision == DEFAULT_REVISION {
        commits = Cache::of(hub, id).detached_commits();
    }
    let whole = |path: PathBuf| path.join(files::CONFIG).exists().then_some(path);
    fetch(hub, id, revision, commits, whole, |snapshot, _| {
        // The config comes last, so that finding it in the cache proves that both downloads have finished.
        snapshot.download(Some(files::MODELOPT_CONFIG).filter(|name| snapshot.has(name)))?;
        snapshot.download([files::CONFIG]).map(|()| snapshot.path())
    })
}

/// Downloads only a tokenizer and the files that belong with it.
pub(crate) fn locate_tokenizer(hub: &Hub, id: &str, revision: &str) -> Result<Folder, Error> {
    let whole = |path| Some(Folder::local(path)).filter(Folder::has_tokenizer);
    fetch(hub, id, revision, cached_commits(hub, id, revision)?, whole, |snapshot, _| {
        snapshot.download(files::BESIDE_TOKENIZER.into_iter().filter(|name| snapshot.has(name)))?;
        // The tokenizer comes last, so that finding it in the cache proves that the rest is there too.
        let names = files::of_tokenizer(|name| snapshot.has(name)).iter().filter(|name| snapshot.has(name));
        snapshot.complete(&names.map(|name| name.to_string()).collect())?;
        Ok(Folder::local(snapshot.path()))
    })
}

/// Downloads all parts of the GGUF file whose name ends in `wanted`, and returns the first.
pub(crate) fn locate_gguf(hub: &Hub, id: &str, wanted: &str, revision: &str) -> Result<PathBuf, Error> {
    let whole = |path: PathBuf| {
        let files = files_under(&path);
        let first = names::choose(files.iter().map(String::as_str), wanted).ok()?;
        names::parts(first).iter().all(|name| path.join(name).exists()).then(|| path.join(first))
    };
    fetch(hub, id, revision, cached_commits(hub, id, revision)?, whole, |snapshot, _| {
        let first = names::choose(snapshot.listing.files.iter().map(String::as_str), wanted)
            .map_err(|problem| Error::new(id, problem, "put the end of one GGUF file's name after the colon"))?;
        let parts = BTreeSet::from_iter(names::parts(first));
        if hub.skips_weights && parts.iter().any(|name| !snapshot.path().join(name).exists()) {
            let problem = "its config is in the GGUF file, which a dry run does not download";
            return Err(Error::new(id, problem, "download the file first"));
        }
        snapshot.complete(&parts)?;
        Ok(snapshot.path().join(first))
    })
}

/// Returns the commits in the cache that may stand for `revision`, with the best one first.
fn cached_commits(hub: &Hub, id: &str, revision: &str) -> Result<Vec<String>, Error> {
    if !revision.split('/').all(is_name) {
        return Err(Error::new(id, format!("{revision:?} is not a revision"), "give a branch, a tag or a commit"));
    }
    let cache = Cache::of(hub, id);
    let mut commits = Vec::from_iter(cache.commit_of(revision));
    // Python's `huggingface_hub` moves a branch as soon as it fetches any file of a newer commit, which leaves the
    // older, complete copy detached.
    if !commits.is_empty() && revision == DEFAULT_REVISION {
        commits.extend(cache.detached_commits());
    }
    Ok(commits)
}

/// Returns what `download` makes of the latest commit. If that fails, it returns the first copy that `whole` finds in
/// the folders of `commits`. `download` is told whether there is such a copy to go back to.
fn fetch<T>(
    hub: &Hub,
    id: &str,
    revision: &str,
    commits: Vec<String>,
    whole: impl Fn(PathBuf) -> Option<T>,
    download: impl FnOnce(Snapshot, bool) -> Result<T, Error>,
) -> Result<T, Error> {
    let cache = Cache::of(hub, id);
    let mut copies = Vec::from_iter(commits.iter().filter_map(|commit| Some((commit, whole(cache.snapshot(commit))?))));
    if environment::is_offline() {
        let problem = "no such folder, and the cache has no whole copy";
        let missing = || Error::new(id, problem, "unset HF_HUB_OFFLINE to download it");
        let (commit, copy) = copies.into_iter().next().ok_or_else(missing)?;
        info!("using the cached commit {commit} of {id}");
        return Ok(copy);
    }
    let snapshot = Snapshot::latest(hub, id, revision, cache, !copies.is_empty()).map_err(|failure| {
        let problem = format!("it is not a folder here, and {}", failure.problem);
        if copies.is_empty() { Error::new(id, problem, failure.remedy) } else { failure.about(id) }
    });
    let latest = snapshot.and_then(|snapshot| {
        // If the latest commit fails to download, its own folder is known to lack a file.
        copies.retain(|(commit, _)| **commit != snapshot.listing.commit);
        download(snapshot, !copies.is_empty())
    });
    latest.or_else(|error| {
        let Some((commit, copy)) = copies.into_iter().next() else { return Err(error) };
        warn!("{}: {}; using the cached commit {commit}", error.subject, error.problem);
        Ok(copy)
    })
}
