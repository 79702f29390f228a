//! What may be fetched and what is refused. Every host here is a listener of the test's own.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::TcpListener;

use flowrig_media::{MediaError, Sources, data_url, fetch_all, limits};
use url::Host;

use crate::{assert_refused, draw};

fn fetch(url: &str, sources: &Sources) -> Result<Vec<u8>, MediaError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(fetch_all(&[url], sources, &|_| true)).map(|mut files| files.remove(0))
}

#[test]
fn data_urls_need_no_permission() {
    let fetch = |url: &str| fetch(url, &Sources::default());
    let file = draw(3, 2);
    let url = data_url(&file).unwrap();
    assert!(url.starts_with("data:image/png;base64,"));
    assert_eq!(fetch(&url), Ok(file));
    for url in ["DATA:;BASE64,YWJjZA", "data:image/jpeg;name=a;base64,YWJj\r\nZA%3D%3D"] {
        assert_eq!(fetch(url), Ok(b"abcd".into()));
    }
    assert_refused(fetch("data:image/png;base64,*"), "not valid base64");
    assert_refused(fetch("data:image/png,YWJj"), "must have the form");
    assert_refused(fetch("data:video/mp4;base64,YWJj"), "video input is not supported");
    assert_refused(fetch("cat.png"), "is not a data:, http:, https: or file: URL");
}

/// Starts a host, and returns its URL. It can redirect to `elsewhere`.
fn start_host(elsewhere: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut silent = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let redirect = |to: &str| format!("302 Found\r\nLocation: {to}\r\n\r\n");
            let reply = match head[0].split(' ').nth(1).unwrap() {
                "/picture" => "200 OK\r\n\r\npixels".into(),
                "/moved" => redirect("/picture"),
                "/loop" => redirect("/loop"),
                "/away" => redirect(&elsewhere),
                "/cut" => "200 OK\r\nContent-Length: 100\r\n\r\npixels".into(),
                "/declared" => "200 OK\r\nContent-Length: 99999999999\r\n\r\n".into(),
                "/long" => "200 OK\r\n\r\n".to_string() + &"x".repeat(limits::PICTURE_BYTES + 1),
                "/silent" => {
                    silent.push(stream);
                    continue;
                }
                _ => "404 Not Found\r\n\r\n".into(),
            };
            // The client hangs up on a reply that is too long.
            _ = write!(stream, "HTTP/1.1 {reply}");
        }
    });
    url
}

#[test]
fn only_allowed_hosts_are_contacted() {
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = other.local_addr().unwrap().port();
    let host = start_host(format!("http://localhost:{port}/"));
    let sources = Sources::new(vec![Host::parse("127.0.0.1").unwrap()], None);
    assert_eq!(fetch(&format!("{host}/moved"), &sources), Ok(b"pixels".into()));
    for (path, words) in [
        ("away", "--allowed-media-domains"),
        ("loop", "more than 5 times"),
        ("missing", "404"),
        ("cut", "could not be fetched"),
        ("declared", "more than 32 MiB"),
        ("long", "more than 32 MiB"),
        ("silent", "timed out"),
    ] {
        assert_refused(fetch(&format!("{host}/{path}"), &sources), words);
    }
    assert_refused(fetch(&format!("http://127.0.0.1:{port}/"), &Sources::default()), "--allowed-media-domains");
    assert_refused(fetch(&format!("http://127.0.0.1@localhost:{port}/"), &sources), "--allowed-media-domains");
    other.set_nonblocking(true).unwrap();
    assert_eq!(other.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[cfg(unix)]
#[test]
fn only_regular_files_under_the_allowed_folder_are_read() {
    use std::os::unix::fs::symlink;

    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    for folder in ["open", "open-not"] {
        std::fs::create_dir(path(folder)).unwrap();
        std::fs::write(path(folder).join("a b"), folder).unwrap();
    }
    symlink(path("open/a b"), path("open/within")).unwrap();
    symlink(path("open-not/a b"), path("open/out")).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(path("open/pipe")).status().unwrap().success());
    let sources = Sources::new(Vec::new(), Some(path("open")));
    let url = |name: &str| format!("file://{}", path(name).display());
    for name in ["open/a%20b", "open/within"] {
        assert_eq!(fetch(&url(name), &sources), Ok(b"open".into()));
    }
    let refusal = fetch(&url("open/within"), &Sources::default());
    assert_refused(refusal.clone(), "--allowed-local-media-path");
    let detour = "open/..%2Fopen-not%2F..%2Fopen/within";
    for name in ["open", "open/out", "open/pipe", "open/none", "open-not/a b", "open/../open-not/a b", detour] {
        assert_eq!(fetch(&url(name), &sources), refusal, "{name}");
    }
}
