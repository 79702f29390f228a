//! The HTTP client with which routers and workers call a worker.

use std::time::Duration;

use crate::tls::Tls;

/// Returns a client that goes straight to the address that it is given, past any proxy, and follows no redirect.
pub fn direct(connect_timeout: Duration, tls: &Tls) -> Result<reqwest::Client, String> {
    let client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    // uvicorn closes a connection after five idle seconds, and a request sent at that moment would be lost.
    let client = client.connect_timeout(connect_timeout).pool_idle_timeout(Duration::from_secs(4));
    tls.secure(client).build().map_err(|error| cause(&error))
}

/// Returns the innermost error's message, such as "Connection refused". The outer ones only repeat the URL.
pub fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}
