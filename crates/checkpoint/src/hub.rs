//! Downloads from the Hugging Face hub into its standard cache.
//!
//! All files come from one commit. A file appears in the cache whole or not at all, and the branch's name points to a
//! commit only once its weights are there.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use hf_hub::{HFClientBuilder, HFError, HFRepositorySync, RepoTypeModel};

use crate::gguf::names;
use crate::progress::DownloadBar;
use crate::{Error, Folder, files};

/// How long a start waits for news of a newer commit when the cache already has a whole one.
const UPDATE_TIMEOUT: Duration = Duration::from_secs(1);
const LISTING_TIMEOUT: Duration = Duration::from_secs(60);

type Repository = HFRepositorySync<RepoTypeModel>;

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

fn is_offline() -> bool {
    let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].iter().any(|name| std::env::var(name).is_ok_and(is_on))
}

pub(crate) fn locate(id: &str, revision: &str) -> Result<Folder, Error> {
    let cached = |path| Some(Folder::local(path)).filter(Folder::is_complete);
    fetch(id, revision, cached, |snapshot| {
        if !snapshot.has(files::CONFIG) && snapshot.files.iter().any(|name| name.ends_with(".gguf")) {
            return Err(Error::new(id, "it holds GGUF files", format!("choose one, as in {id}:Q4_K_M")));
        }
        files::SMALL.iter().filter(|name| snapshot.has(name)).try_for_each(|name| snapshot.download(name))?;
        Ok(Folder::downloading(snapshot.path(), snapshot))
    })
}

/// Downloads only the config, and returns its folder.
pub(crate) fn locate_config(id: &str, revision: &str) -> Result<PathBuf, Error> {
    let has_config = |path: &PathBuf| path.join(files::CONFIG).exists();
    let cached = |path| Some(path).filter(has_config);
    fetch(id, revision, cached, |snapshot| snapshot.download(files::CONFIG).map(|()| snapshot.path())).or_else(
        |error| {
            // No branch points to a commit whose weights are not there.
            let commits =
                cache_of(id).join("snapshots").read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
            let latest =
                commits.filter(has_config).max_by_key(|path| path.metadata().and_then(|data| data.modified()).ok());
            let latest = latest.filter(|_| revision == "main");
            latest.inspect(|_| tracing::info!("using a cached config of {id}")).ok_or(error)
        },
    )
}

fn cache_of(id: &str) -> PathBuf {
    hf_hub::resolve_cache_dir().join(format!("models--{}", id.replace('/', "--")))
}

/// Downloads all parts of the GGUF file whose name ends in `wanted`, and returns the first.
pub(crate) fn locate_gguf(id: &str, wanted: &str, revision: &str) -> Result<PathBuf, Error> {
    let cached = |path: PathBuf| {
        let files = files_under(&path);
        let first = names::choose(files.iter().map(String::as_str), wanted).ok()?;
        names::parts(first).iter().all(|name| path.join(name).exists()).then(|| path.join(first))
    };
    fetch(id, revision, cached, |snapshot| {
        let first = names::choose(snapshot.files.iter().map(String::as_str), wanted)
            .map_err(|problem| Error::new(id, problem, "put the end of one GGUF file's name after the colon"))?;
        snapshot.complete(&names::parts(first).into_iter().collect())?;
        Ok(snapshot.path().join(first))
    })
}

/// By their names on the hub.
fn files_under(folder: &Path) -> Vec<String> {
    let names = |entry: std::fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        match entry.file_type() {
            Ok(kind) if kind.is_dir() => {
                files_under(&entry.path()).iter().map(|inner| format!("{name}/{inner}")).collect()
            }
            _ => vec![name],
        }
    };
    folder.read_dir().into_iter().flatten().flatten().flat_map(names).collect()
}

/// What `download` makes of the latest commit, or without the hub what `cached` finds whole in the last one's folder.
fn fetch<T>(
    id: &str,
    revision: &str,
    cached: impl FnOnce(PathBuf) -> Option<T>,
    download: impl FnOnce(Snapshot) -> Result<T, Error>,
) -> Result<T, Error> {
    if !revision.split('/').all(is_name) {
        return Err(Error::new(id, format!("{revision:?} is not a revision"), "give a branch, a tag or a commit"));
    }
    let cache = cache_of(id);
    let cached = std::fs::read_to_string(cache.join("refs").join(revision))
        .ok()
        .or_else(|| is_commit(revision).then(|| revision.into()))
        .and_then(|commit| cached(cache.join("snapshots").join(commit.trim())));
    if is_offline() {
        let problem = "no such folder, and the cache has no whole copy";
        return cached.ok_or_else(|| Error::new(id, problem, "unset HF_HUB_OFFLINE to download it"));
    }
    let timeout = if cached.is_some() { UPDATE_TIMEOUT } else { LISTING_TIMEOUT };
    match (Snapshot::latest(id, revision, cache, timeout), cached) {
        (Ok(snapshot), _) => download(snapshot),
        (Err(error), Some(cached)) => {
            tracing::info!("using the cached copy of {id}, since {}", error.problem);
            Ok(cached)
        }
        (Err(error), None) => Err(error),
    }
}

/// One commit of a model on the hub.
pub(crate) struct Snapshot {
    id: String,
    revision: String,
    repository: Repository,
    cache: PathBuf,
    commit: String,
    files: BTreeSet<String>,
}

impl Snapshot {
    fn latest(id: &str, revision: &str, cache: PathBuf, timeout: Duration) -> Result<Self, Error> {
        let client = HFClientBuilder::new().retry_max_attempts(3).build_sync().map_err(|error| explain(id, &error))?;
        let (owner, name) = hf_hub::split_id(id);
        let (asked, (sender, receiver)) = (client.model(owner, name), mpsc::channel());
        let name_asked = revision.to_owned();
        // The client has no timeout of its own.
        std::thread::spawn(move || drop(sender.send(asked.info().revision(name_asked).send())));
        let info = receiver
            .recv_timeout(timeout)
            .map_err(|_| Error::new(id, format!("the hub did not answer in {timeout:?}"), NETWORK_REMEDY))?
            .map_err(|error| explain(id, &error))?;
        let commit = info.sha.filter(|sha| is_commit(sha));
        let commit = commit.ok_or_else(|| Error::new(id, "the hub named no commit", NETWORK_REMEDY))?;
        let files = info.siblings.into_iter().flatten().map(|file| file.rfilename).collect();
        Ok(Self {
            id: id.into(),
            revision: revision.into(),
            repository: client.model(owner, name),
            cache,
            commit,
            files,
        })
    }

    fn path(&self) -> PathBuf {
        self.cache.join("snapshots").join(&self.commit)
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains(name)
    }

    /// Downloads the weights, and records the commit for starts without a network.
    pub fn complete(&self, weights: &BTreeSet<String>) -> Result<(), Error> {
        weights.iter().try_for_each(|name| self.download(name))?;
        let reference = self.cache.join("refs").join(&self.revision);
        if is_commit(&self.revision)
            || std::fs::read_to_string(&reference).is_ok_and(|commit| commit.trim() == self.commit)
        {
            return Ok(());
        }
        if let Err(error) = replace_file(&reference, &self.commit) {
            tracing::warn!("could not write {} ({error}), so the next start needs the hub too", reference.display());
        }
        Ok(())
    }

    fn download(&self, name: &str) -> Result<(), Error> {
        if self.path().join(name).exists() {
            return Ok(());
        }
        let (subject, bar) = (format!("{}/{name}", self.id), Arc::new(DownloadBar::new(name)));
        let path = loop {
            let request = self.repository.download_file().filename(name).revision(&self.commit);
            match request.progress(Arc::clone(&bar)).send() {
                Err(HFError::CacheLockTimeout { .. }) => tracing::info!("another process is downloading {subject}"),
                result => break result.map_err(|error| explain(&subject, &error))?,
            }
        };
        // The client stores any reply as the file, an error page too, and would then keep it for good.
        let size = path.metadata().map_err(|error| Error::unreadable(&path, &error))?.len();
        if let Some(expected) = bar.announced_size().filter(|&expected| expected != size) {
            for path in path.canonicalize().into_iter().chain([path]) {
                std::fs::remove_file(&path).ok();
            }
            return Err(Error::new(
                subject,
                format!("the hub sent {size} bytes instead of {expected}"),
                NETWORK_REMEDY,
            ));
        }
        Ok(())
    }
}

fn replace_file(path: &Path, contents: &str) -> std::io::Result<()> {
    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    let temporary = path.with_extension(std::process::id().to_string());
    std::fs::write(&temporary, contents)?;
    std::fs::rename(temporary, path)
}

const NETWORK_REMEDY: &str = "check the network and HF_ENDPOINT, then run the command again";

fn explain(subject: &str, error: &HFError) -> Error {
    match error {
        // The hub does not tell a private model from one that does not exist.
        HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => Error::new(
            subject,
            "it is not a folder here, and the hub has nothing by that name that you may read",
            "check the spelling, or for a gated or private model set HF_TOKEN",
        ),
        HFError::RevisionNotFound { .. } => Error::new(subject, "the hub has no such revision", "check --revision"),
        HFError::EntryNotFound { .. } => Error::new(subject, "the hub has no such file", "use a complete model"),
        HFError::Io(error) => {
            let remedy = format!("check the space and permissions of {}", hf_hub::resolve_cache_dir().display());
            Error::new(subject, format!("it could not be stored ({error})"), remedy)
        }
        _ => {
            let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
            let cause = causes.last().map(ToString::to_string).unwrap_or_default();
            Error::new(subject, format!("the hub could not be read ({cause})"), NETWORK_REMEDY)
        }
    }
}
