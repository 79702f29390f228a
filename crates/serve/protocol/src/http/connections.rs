//! Accepts connections, with TLS or without, and hands their requests to the routes.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

use super::RootPath;
use super::request_id::with_id;
use crate::REQUEST_LOG;

/// A connection is closed if no request's head arrives for this long. Load balancers close their idle connections
/// sooner, so they never reuse one that has just been closed here.
const IDLE_TIMEOUT: Duration = Duration::from_secs(650);
/// A connection is closed if its peer has vanished, or has read nothing, for this long.
const PEER_TIMEOUT: Duration = Duration::from_secs(300);
/// After a stop, the errors that end the last requests have this long to reach their clients.
pub(super) const FAREWELL_TIMEOUT: Duration = Duration::from_secs(2);
/// This bounds a request's head, and the events that wait for a slow reader.
const BUFFER_BYTES: usize = 64 << 10;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

/// What all the connections to one port share.
pub(super) struct Endpoint {
    pub routes: Router,
    pub root_path: RootPath,
    pub tls: Option<TlsAcceptor>,
    pub is_draining: watch::Receiver<bool>,
}

impl Endpoint {
    /// Serves each new connection in a task of its own, so that a slow handshake holds up no other. It never returns.
    pub async fn accept(self: &Arc<Self>, listener: &TcpListener, connections: &GracefulShutdown) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    // Setting the options fails only if the peer has already gone.
                    configure(&stream).ok();
                    let has_asked = Arc::new(AtomicBool::new(false));
                    let is_silent = silent_in_drain(self.is_draining.clone(), Arc::clone(&has_asked));
                    let connection = Arc::clone(self).open(stream, connections.watcher(), has_asked);
                    tokio::spawn(async {
                        tokio::select! { () = connection => {}, () = is_silent => {} }
                    });
                }
                Err(error) => {
                    warn!("a connection could not be accepted: {error}");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn open(self: Arc<Self>, stream: TcpStream, watcher: Watcher, has_asked: Arc<AtomicBool>) {
        let Some(tls) = &self.tls else { return self.serve(stream, watcher, has_asked).await };
        match timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await {
            Ok(Ok(stream)) => self.serve(stream, watcher, has_asked).await,
            Ok(Err(error)) if error.kind() == ErrorKind::InvalidData => {
                info!(target: REQUEST_LOG, problem = error.to_string(), "a TLS handshake has failed");
            }
            // Load balancers probe a port by connecting and leaving, which is not worth a line.
            _ => {}
        }
    }

    async fn serve<S>(self: Arc<Self>, stream: S, watcher: Watcher, has_asked: Arc<AtomicBool>)
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let service = service_fn(move |request: Request<Incoming>| {
            has_asked.store(true, Ordering::Relaxed);
            let endpoint = Arc::clone(&self);
            async move {
                let answer = |request| endpoint.root_path.route(endpoint.routes.clone(), request);
                Ok::<_, Infallible>(with_id(request.map(Body::new), answer).await)
            }
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(BUFFER_BYTES);
        watcher.watch(http.serve_connection(TokioIo::new(stream), service)).await.ok();
    }
}

/// Resolves if a drain has begun and the connection has not sent one whole request head. Such a connection would
/// otherwise hold up the drain to its end.
async fn silent_in_drain(mut is_draining: watch::Receiver<bool>, has_asked: Arc<AtomicBool>) {
    drop(is_draining.wait_for(|is_draining| *is_draining).await);
    sleep(FAREWELL_TIMEOUT).await;
    if has_asked.load(Ordering::Relaxed) {
        std::future::pending().await
    }
}

fn configure(stream: &TcpStream) -> std::io::Result<()> {
    // Each token is a small write that should leave at once.
    stream.set_nodelay(true)?;
    let socket = SockRef::from(stream);
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(PEER_TIMEOUT))?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PEER_TIMEOUT / 5))
}
