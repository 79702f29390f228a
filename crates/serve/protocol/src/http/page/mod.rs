//! The page at `/`, as one document that loads nothing else.

use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, X_CONTENT_TYPE_OPTIONS};
use axum::response::{Html, IntoResponse};

/// These run as one module, and each uses only what those before it define.
const SCRIPT: &str = concat!(
    include_str!("dom.js"),
    include_str!("inline.js"),
    include_str!("markdown.js"),
    include_str!("server.js"),
    include_str!("pictures.js"),
    include_str!("chat.js"),
    include_str!("plots.js"),
);

pub(super) fn page() -> impl IntoResponse {
    // Should model output ever reach the page as markup, it could neither run nor call out.
    let nonce = format!("{:032x}", rand::random::<u128>());
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let html = format!(
        include_str!("index.html"),
        nonce = nonce,
        max_body_bytes = crate::body::MAX_BODY_BYTES,
        style = include_str!("style.css"),
        script = SCRIPT,
    );
    (
        [(CONTENT_SECURITY_POLICY, policy)],
        [(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")],
        Html(html),
    )
}
