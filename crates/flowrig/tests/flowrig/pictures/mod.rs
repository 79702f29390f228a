//! Tests pictures on the tiny models in `fixtures/pictures/`. This file has the helpers.

mod apis;
mod limits;
mod ranks;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::*;

pub const ALLOW_HOST: [&str; 2] = ["--allowed-media-domains", "127.0.0.1"];

/// Returns a model that cuts a picture into several crops.
pub fn model() -> PathBuf {
    fixture("pictures/smolvlm")
}

fn expected(model: &std::path::Path) -> Value {
    std::fs::read_to_string(model.join("expected.json")).unwrap().parse().unwrap()
}

/// Returns the URLs of the fixtures' two pictures.
pub fn data_urls() -> [String; 2] {
    let messages = &expected(&model())["messages"];
    [&messages[0]["content"][0], &messages[2]["content"][1]]
        .map(|part| part["image_url"]["url"].as_str().unwrap().into())
}

fn base64_of(url: &str) -> &str {
    url.split_once(',').unwrap().1
}

pub fn file_of(url: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(base64_of(url)).unwrap()
}

fn picture(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn user(parts: Value) -> Value {
    json!({"role": "user", "content": parts})
}

/// Returns a chat request about one picture, whose reply is always the same.
pub fn question(url: &str) -> Value {
    json!({"messages": [user(json!([picture(url), "What?"]))], "max_tokens": 8, "ignore_eos": true, "seed": 1})
}

fn head(len: usize) -> Vec<u8> {
    format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {len}\r\n\r\n").into()
}

#[derive(Default)]
pub struct Files {
    /// Each request gets the next of these, and the last stays. While there is none, requests get bytes very slowly.
    pub next: Vec<Vec<u8>>,
    /// These count the slow replies that have begun, and those whose clients have left before the end.
    pub begun: usize,
    pub abandoned: usize,
}

/// A web server with one picture.
pub struct Host {
    pub url: String,
    files: Arc<Mutex<Files>>,
}

impl Host {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = Self { url: format!("http://{}/a.png", listener.local_addr().unwrap()), files: Arc::default() };
        let files = Arc::clone(&host.files);
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
                let mut state = files.lock().unwrap();
                let file = if state.next.len() > 1 { Some(state.next.remove(0)) } else { state.next.first().cloned() };
                if let Some(file) = file {
                    client.write_all(&[head(file.len()), file].concat()).ok();
                    continue;
                }
                state.begun += 1;
                let files = Arc::clone(&files);
                std::thread::spawn(move || {
                    let sent = std::iter::once(head(250)).chain(vec![vec![0]; 250]).try_for_each(|bytes| {
                        std::thread::sleep(Duration::from_millis(100));
                        client.write_all(&bytes)
                    });
                    files.lock().unwrap().abandoned += usize::from(sent.is_err());
                });
            }
        });
        host
    }

    pub fn files(&self) -> MutexGuard<'_, Files> {
        self.files.lock().unwrap()
    }
}
