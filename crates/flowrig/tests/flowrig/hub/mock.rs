//! A mock hub on loopback that cuts, stalls, corrupts and refuses on demand. Like the real one, it redirects the
//! requests for weights to a storage server.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Barrier, Mutex, MutexGuard};
use std::time::Instant;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256, digest};
use serde_json::json;

use crate::support::{files_of, fixture};

pub const ID: &str = "owner/tiny";
pub const TOKEN: &str = "secret";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// Faults and requests have this name when they are about the list of files.
pub const LISTING: &str = "the listing";

/// What goes wrong with one `GET`.
#[derive(Clone)]
pub enum Fault {
    /// The connection closes after this many bytes of the body.
    Cut(usize),
    /// Nothing follows this many bytes of the body, until the client leaves.
    Stall(usize),
    /// Not even a status is sent.
    Silence,
    /// Half of the body is sent, and the rest once the test waits at the barrier too.
    Hold(Arc<Barrier>),
    /// One bit of the body is wrong.
    Corrupt,
    /// The answer has this status and these header lines.
    Refuse(u16, &'static str),
    /// A proxy's page comes with the status 200.
    LoginPage,
}

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub name: String,
    /// This is the first byte that `Range` asks for, or 0.
    pub start: usize,
    pub has_token: bool,
    pub is_to_storage: bool,
    pub arrival: Instant,
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// Each `GET` of a file takes the next of its faults.
    pub faults: HashMap<&'static str, VecDeque<Fault>>,
    /// These replace the files' hashes, as they do on some mirrors.
    pub etags: HashMap<&'static str, &'static str>,
    pub ignores_ranges: bool,
    pub is_down: bool,
    pub requests: Vec<Request>,
    storage_url: String,
}

pub struct MockHub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    /// Serves the files of a fixture.
    pub fn start(folder: &str) -> Self {
        let files =
            files_of(folder).into_iter().map(|name| (name.clone(), std::fs::read(fixture(folder).join(name)).unwrap()));
        let state = Arc::new(Mutex::new(State { commit: COMMIT.into(), files: files.collect(), ..State::default() }));
        let storage_url = listen(Arc::clone(&state), true);
        state.lock().unwrap().storage_url = storage_url;
        Self { url: listen(Arc::clone(&state), false), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn fail(&self, name: &'static str, faults: impl IntoIterator<Item = Fault>) {
        self.state().faults.insert(name, faults.into_iter().collect());
    }

    pub fn keep_failing(&self, name: &'static str, fault: Fault) {
        self.fail(name, vec![fault; 1000]);
    }

    /// Returns the requests that reached the hub itself.
    pub fn requests(&self, method: &str, name: &str) -> Vec<Request> {
        let is_wanted = |request: &&Request| request.method == method && request.name == name && !request.is_to_storage;
        self.state().requests.iter().filter(is_wanted).cloned().collect()
    }

    /// Returns the sorted names of the files that were requested, once for each request, and forgets all requests.
    pub fn take_downloads(&self) -> Vec<String> {
        let requests = std::mem::take(&mut self.state().requests).into_iter();
        let is_download =
            |request: &Request| request.method == "GET" && request.name != LISTING && !request.is_to_storage;
        let mut names = Vec::from_iter(requests.filter(is_download).map(|request| request.name));
        names.sort();
        names
    }
}

fn is_large(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

impl State {
    pub fn etag(&self, name: &str) -> String {
        let bytes = &self.files[name];
        let hash = match is_large(name) {
            true => digest(&SHA256, bytes),
            false => digest(&SHA1, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()),
        };
        let hash = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        self.etags.get(name).map_or(hash, |&etag| etag.into())
    }

    fn reply(&mut self, path: &str, request: &Request) -> Reply {
        let Request { name, start, .. } = request;
        let is_allowed = request.is_to_storage || (request.has_token && path.contains(ID));
        let mut reply = if !is_allowed {
            return Reply::empty(401, "x-error-message: Invalid username or password.\r\n".into());
        } else if name == LISTING {
            if !path.ends_with("/main") && !path.ends_with(&self.commit) {
                return Reply::empty(404, "x-error-code: RevisionNotFound\r\n".into());
            }
            let files = Vec::from_iter(self.files.keys().map(|name| json!({"rfilename": name})));
            let body = json!({"sha": self.commit, "siblings": files}).to_string().into();
            Reply { body, ..Reply::empty(200, String::new()) }
        } else if let Some(bytes) = self.files.get(name) {
            let (etag, size) = (self.etag(name), bytes.len());
            if is_large(name) && !request.is_to_storage {
                let location = format!("location: {}{path}?signature=1\r\n", self.storage_url);
                return Reply::empty(302, format!("{location}x-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\n"));
            }
            let etag = format!("etag: \"{}\"\r\n", if request.is_to_storage { "0".repeat(64) } else { etag });
            if *start == 0 || self.ignores_ranges {
                Reply { body: bytes.clone(), ..Reply::empty(200, etag) }
            } else {
                let headers = format!("{etag}content-range: bytes {start}-{}/{size}\r\n", size - 1);
                Reply { body: bytes[*start..].into(), ..Reply::empty(206, headers) }
            }
        } else {
            return Reply::empty(404, "x-error-code: EntryNotFound\r\n".into());
        };
        match self.faults.get_mut(name.as_str()).filter(|_| request.method == "GET").and_then(VecDeque::pop_front) {
            Some(Fault::Corrupt) => *reply.body.last_mut().unwrap() ^= 1,
            Some(Fault::Refuse(status, headers)) => reply = Reply::empty(status, headers.into()),
            Some(Fault::LoginPage) => {
                reply = Reply { body: b"<html>Log in</html>".into(), ..Reply::empty(200, "".into()) }
            }
            fault => reply.fault = fault,
        }
        reply
    }
}

struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    /// This fault happens while the reply is being sent.
    fault: Option<Fault>,
}

impl Reply {
    fn empty(status: u16, headers: String) -> Self {
        Self { status, headers, body: Vec::new(), fault: None }
    }

    fn send(self, mut connection: &TcpStream, has_body: bool) -> io::Result<()> {
        let Self { status, headers, body, fault } = self;
        let wait_for_client = |mut connection: &TcpStream| connection.read_to_end(&mut Vec::new()).map(drop);
        if let Some(Fault::Silence) = fault {
            return wait_for_client(connection);
        }
        let head =
            format!("HTTP/1.1 {status} Mock\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
        connection.write_all(head.as_bytes())?;
        match fault {
            _ if !has_body => Ok(()),
            Some(Fault::Cut(count)) => connection.write_all(&body[..count.min(body.len())]),
            Some(Fault::Stall(count)) => {
                connection.write_all(&body[..count]).and_then(|()| wait_for_client(connection))
            }
            Some(Fault::Hold(barrier)) => {
                connection.write_all(&body[..body.len() / 2])?;
                barrier.wait();
                connection.write_all(&body[body.len() / 2..])
            }
            _ => connection.write_all(&body),
        }
    }
}

fn listen(state: Arc<Mutex<State>>, is_storage: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            let state = Arc::clone(&state);
            std::thread::spawn(move || answer(&connection, &state, is_storage));
        }
    });
    url
}

fn answer(connection: &TcpStream, state: &Mutex<State>, is_to_storage: bool) -> Option<()> {
    let lines = BufReader::new(connection).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let [method, path, ..] = Vec::from_iter(head.first()?.split([' ', '?']))[..] else { return None };
    let name =
        path.split_once("/resolve/").and_then(|(_, rest)| rest.split_once('/')).map_or(LISTING, |(_, name)| name);
    let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
    let request = Request {
        method: method.into(),
        name: name.into(),
        start: range.map_or(0, |(start, _)| start.parse().unwrap()),
        has_token: head.contains(&format!("authorization: Bearer {TOKEN}")),
        is_to_storage,
        arrival: Instant::now(),
    };
    let mut state = state.lock().unwrap();
    if state.is_down {
        return None;
    }
    let reply = state.reply(path, &request);
    state.requests.push(request);
    drop(state);
    reply.send(connection, method == "GET").ok()
}
