//! Turns a picture's URL into bytes. Only a `data:` URL needs no permission from the operator.

use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use futures_util::{StreamExt, stream};
use percent_encoding::percent_decode_str;
use reqwest::Client;
use reqwest::redirect::Policy;
use url::{Host, Url};

use crate::{MediaError, Result, decode, excerpt, limits, refuse_modality, require};

const CONCURRENT_FETCHES: usize = 4;

/// The hosts and the folder that pictures may come from. By default there are none.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    hosts: Vec<Host>,
    folder: Option<PathBuf>,
    /// This is built on first use, since reading the system's certificates takes time.
    client: Arc<OnceLock<Result<Client>>>,
}

impl Sources {
    pub fn new(hosts: Vec<Host>, folder: Option<PathBuf>) -> Self {
        Self { hosts, folder, client: Arc::default() }
    }

    fn client(&self) -> Result<&Client> {
        let build = || {
            let hosts = self.hosts.clone();
            let redirects = Policy::custom(move |attempt| match check_host(&hosts, attempt.url()) {
                Ok(()) if attempt.previous().len() <= limits::REDIRECTS => attempt.follow(),
                _ => attempt.stop(),
            });
            let client = Client::builder()
                .user_agent(concat!("flowrig/", env!("CARGO_PKG_VERSION")))
                .redirect(redirects)
                .referer(false)
                .connect_timeout(limits::SILENCE)
                .read_timeout(limits::SILENCE)
                // An idle connection would belong to the runtime that opened it, which need not be the next caller's.
                .pool_max_idle_per_host(0);
            client.build().map_err(|error| MediaError(format!("the server cannot fetch images ({error})")))
        };
        self.client.get_or_init(build).as_ref().map_err(Clone::clone)
    }
}

type MayHold<'a> = &'a (dyn Fn(usize) -> bool + Sync);

fn hold(bytes: usize, may_hold: MayHold) -> Result<()> {
    require!(may_hold(bytes), "the server has no memory left for the image");
    Ok(())
}

/// Fetches all the pictures of a request, a few at a time, within the limits on their bytes and time together.
/// `may_hold` is told of the bytes as they arrive, and can stop the fetching.
pub async fn fetch_all(urls: &[impl AsRef<str>], sources: &Sources, may_hold: MayHold<'_>) -> Result<Vec<Vec<u8>>> {
    let fetches: Vec<_> = urls.iter().map(|url| fetch_counted(url.as_ref(), sources, may_hold)).collect();
    let all = async {
        let mut fetches = stream::iter(fetches).buffered(CONCURRENT_FETCHES);
        let mut files = Vec::new();
        let mut total = 0;
        while let Some(file) = fetches.next().await.transpose()? {
            total += file.len();
            let limit = limits::REQUEST_BYTES;
            require!(total <= limit, "the images have more than {} MiB together", limit >> 20);
            files.push(file);
        }
        Ok(files)
    };
    tokio::time::timeout(limits::FETCH_TIME, all).await.unwrap_or_else(|_| Err(too_slow()))
}

pub async fn fetch(url: &str, sources: &Sources) -> Result<Vec<u8>> {
    fetch_counted(url, sources, &|_| true).await
}

async fn fetch_counted(url: &str, sources: &Sources, may_hold: MayHold<'_>) -> Result<Vec<u8>> {
    if url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:")) {
        return read_data_url(url);
    }
    match Url::parse(url) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => download(url, sources, may_hold).await,
        Ok(url) if url.scheme() == "file" => {
            let folder = sources.folder.clone();
            let read = tokio::task::spawn_blocking(move || read_file(&url, folder.as_deref()));
            let file = read.await.map_err(|_| MediaError("the server is stopping".into()))??;
            hold(file.len(), may_hold).map(|()| file)
        }
        _ => Err(MediaError(format!("{:?} is not a data:, http:, https: or file: URL", excerpt(url)))),
    }
}

/// Reads a `data:` URL. Its media type is not trusted, since clients often call every picture a JPEG.
pub fn read_data_url(url: &str) -> Result<Vec<u8>> {
    let malformed = || MediaError("an image's data: URL must have the form data:image/png;base64,DATA".into());
    let (head, data) = url.split_once(',').ok_or_else(malformed)?;
    let head = head.to_ascii_lowercase();
    let kind = head.strip_prefix("data:").and_then(|head| head.strip_suffix(";base64")).ok_or_else(malformed)?;
    if let Some((modality @ ("video" | "audio"), _)) = kind.split_once('/') {
        return Err(refuse_modality(modality));
    }
    let bytes = STANDARD.decode(data).or_else(|_| {
        // Some encoders break lines, escape the padding or leave it out.
        let mut digits: Vec<u8> = percent_decode_str(data).filter(|digit| !digit.is_ascii_whitespace()).collect();
        while digits.pop_if(|digit| *digit == b'=').is_some() {}
        STANDARD_NO_PAD.decode(digits)
    });
    let bytes = bytes.map_err(|_| MediaError("an image's data: URL is not valid base64".into()))?;
    check_len(bytes.len() as u64)?;
    Ok(bytes)
}

/// Writes a picture's file as a `data:` URL.
pub fn data_url(bytes: &[u8]) -> Result<String> {
    check_len(bytes.len() as u64)?;
    Ok(format!("data:{};base64,{}", decode::format(bytes)?.to_mime_type(), STANDARD.encode(bytes)))
}

pub(crate) fn check_len(len: u64) -> Result<()> {
    let limit = limits::PICTURE_BYTES;
    require!(len <= limit as u64, "the image has more than {} MiB", limit >> 20);
    Ok(())
}

fn too_slow() -> MediaError {
    MediaError(format!(
        "fetching an image timed out; its host may be silent for {} s, and take {} s in all",
        limits::SILENCE.as_secs(),
        limits::FETCH_TIME.as_secs()
    ))
}

fn check_host(hosts: &[Host], url: &Url) -> Result<()> {
    require!(
        url.host().is_some_and(|host| hosts.contains(&host.to_owned())),
        "the host {:?} is not in the server's --allowed-media-domains; send the image as a data: URL",
        excerpt(url.host_str().unwrap_or_default())
    );
    Ok(())
}

async fn download(url: Url, sources: &Sources, may_hold: MayHold<'_>) -> Result<Vec<u8>> {
    check_host(&sources.hosts, &url)?;
    let host = url.host_str().unwrap_or_default().to_string();
    // The cause of a failure is left out, since it would tell the caller about the server's network.
    let failed = |error: reqwest::Error| match error.is_timeout() {
        true => too_slow(),
        false => MediaError(format!("the image could not be fetched from {host}")),
    };
    let mut response = sources.client()?.get(url).timeout(limits::FETCH_TIME).send().await.map_err(failed)?;
    let status = response.status();
    require!(
        !status.is_redirection(),
        "the image's URL redirects to a host outside the server's --allowed-media-domains, or more than {} times",
        limits::REDIRECTS
    );
    require!(status.is_success(), "{host} answered the request for an image with {status}");
    check_len(response.content_length().unwrap_or(0))?;
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        check_len((bytes.len() + chunk.len()) as u64)?;
        hold(chunk.len(), may_hold)?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

fn read_file(url: &Url, folder: Option<&Path>) -> Result<Vec<u8>> {
    // There is one message for every cause, so that a caller cannot learn which paths exist.
    let refused = || {
        let reason = "a file: URL must name a readable file under the server's --allowed-local-media-path";
        MediaError(format!("{reason}; send the image as a data: URL"))
    };
    let file = folder.and_then(|folder| open_within(&url.to_file_path().ok()?, folder)).ok_or_else(refused)?;
    let mut bytes = Vec::new();
    file.take(limits::PICTURE_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(|_| refused())?;
    check_len(bytes.len() as u64)?;
    Ok(bytes)
}

fn open_within(path: &Path, folder: &Path) -> Option<File> {
    let real_folder = folder.canonicalize().ok()?;
    // A path that passes through other folders would show whether those exist.
    let is_direct = path.components().all(|part| part != Component::ParentDir)
        && (path.starts_with(&real_folder) || path.starts_with(std::path::absolute(folder).ok()?));
    let path = is_direct.then(|| path.canonicalize().ok())??;
    // Opening a pipe would wait for its writer.
    (path.starts_with(real_folder) && path.is_file()).then(|| File::open(path).ok())?
}
