//! A TCP proxy between two processes, which can break a reply at a chosen byte.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use crate::support::Server;

/// How a reply breaks. Each variant has the number of bytes that pass first.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Cut(usize),
    Flip(usize),
    /// Nothing more passes, and nothing is closed.
    Stall(usize),
}

#[derive(Default)]
pub struct Log {
    /// Each of the next POST requests takes one of these faults.
    pub faults: VecDeque<Fault>,
    pub posts: usize,
    /// The number of bytes in the replies to those requests.
    pub bytes: usize,
    /// Whether to hide a worker's card, so that it looks like any other server to a router.
    pub hides_cards: bool,
}

/// A set of proxies, the *wires*, which share one queue of faults.
#[derive(Clone, Default)]
pub struct Network(Arc<Mutex<Log>>);

#[derive(Default)]
struct Reply {
    is_to_post: bool,
    fault: Option<Fault>,
    bytes: usize,
}

impl Network {
    pub fn log(&self) -> std::sync::MutexGuard<'_, Log> {
        self.0.lock().unwrap()
    }

    /// Starts a proxy to `server`, and returns its URL.
    pub fn wire(&self, server: &Server) -> String {
        let (listener, network) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.clone());
        let (url, target) = (format!("http://{}", listener.local_addr().unwrap()), server.url.replace("http://", ""));
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (network, Ok(server)) = (network.clone(), TcpStream::connect(&target)) else { continue };
                std::thread::spawn(move || network.connect(&client, &server));
            }
        });
        url
    }

    fn connect(&self, client: &TcpStream, server: &TcpStream) {
        let reply = Mutex::<Reply>::default();
        let close = || [client, server].map(|stream| stream.shutdown(Shutdown::Both).ok());
        [client, server].iter().for_each(|stream| _ = stream.set_nodelay(true));
        std::thread::scope(|scope| {
            scope.spawn(|| (self.pass_requests(client, server, &reply), close()));
            if !matches!(self.pass_replies(server, client, &reply), Ok(Some(Fault::Stall(_)))) {
                close();
            }
        });
    }

    fn pass_requests(&self, mut from: &TcpStream, mut to: &TcpStream, reply: &Mutex<Reply>) -> io::Result<()> {
        let mut buffer = [0; 1 << 16];
        while let len @ 1.. = from.read(&mut buffer)? {
            if buffer.starts_with(b"POST /") {
                self.log().posts += 1;
                let fault = self.log().faults.pop_front();
                *reply.lock().unwrap() = Reply { is_to_post: true, fault, bytes: 0 };
            } else if buffer.starts_with(b"GET /") {
                *reply.lock().unwrap() = Reply::default();
            }
            to.write_all(&buffer[..len])?;
        }
        Ok(())
    }

    fn pass_replies(
        &self,
        mut from: &TcpStream,
        mut to: &TcpStream,
        reply: &Mutex<Reply>,
    ) -> io::Result<Option<Fault>> {
        let mut buffer = [0; 1 << 16];
        while let len @ 1.. = from.read(&mut buffer)? {
            let (bytes, mut reply) = (&mut buffer[..len], reply.lock().unwrap());
            let card = bytes.windows(14).position(|name| name == b"flowrig-worker");
            card.into_iter().filter(|_| self.log().hides_cards).for_each(|start| bytes[start] = b'x');
            let start = reply.bytes;
            reply.bytes += len;
            self.log().bytes += len * usize::from(reply.is_to_post);
            match reply.fault {
                Some(Fault::Cut(end) | Fault::Stall(end)) if end < reply.bytes => {
                    return to.write_all(&bytes[..end - start]).map(|()| reply.fault);
                }
                Some(Fault::Flip(place)) if (start..reply.bytes).contains(&place) => bytes[place - start] ^= 1,
                _ => {}
            }
            to.write_all(bytes)?;
        }
        Ok(None)
    }
}
