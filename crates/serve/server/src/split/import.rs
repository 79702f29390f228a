//! The decode worker's side of a KV transfer in split serving. It sends a prefill worker an *order* for the KV that a
//! request lacks, and checks each piece of the answer against its *proof*, which is made with the cluster secret.

use std::sync::Arc;

use axum::http::HeaderValue;
use bytes::Bytes;
use flowrig_engine::Importer;
use flowrig_protocol::client::cause;
use flowrig_protocol::cluster::frames::FrameReader;
use flowrig_protocol::cluster::{PREFILL_ROUTE, Referral, Role};
use flowrig_protocol::http::REQUEST_ID;
use flowrig_protocol::{ApiError, off_thread};
use flowrig_scheduler::{Claim, Transfer, TransferMeter};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::order::{ORDER_HEADER, Order, PIECE_BYTES, PROOF_HEADER, prove_order, prove_piece};
use crate::{Service, Split};

/// A prefill worker that a router has named.
#[derive(Clone)]
pub(crate) struct PrefillPeer {
    url: String,
    request_id: HeaderValue,
    split: Arc<Split>,
}

/// A piece of KV, which holds its permit until the engine has written all of it to the cache.
struct Piece {
    bytes: Bytes,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl PrefillPeer {
    /// Returns `None` unless this is a decode worker, and the referral was made with its secret.
    pub fn verify(referral: Referral, split: &Arc<Split>, request_id: &HeaderValue) -> Option<Self> {
        if split.options.role != Role::Decode {
            return None;
        }
        let url = referral.verify(&split.options.secret);
        if url.is_none() {
            tracing::warn!("a request names a prefill worker without this worker's cluster secret, so it is not split");
        }
        Some(Self { url: url?, request_id: request_id.clone(), split: Arc::clone(split) })
    }

    /// Returns whether the scheduler should wait for the KV of a request with this many tokens.
    pub fn transfer(&self, known_tokens: usize) -> Transfer {
        match self.split.options.min_tokens {
            min_tokens if known_tokens >= min_tokens => Transfer::Import { min_tokens },
            _ => Transfer::None,
        }
    }

    pub fn order(&self, tokens: Vec<u32>, start: usize, cache_salt: String, claim: Claim) -> Order {
        let kv_terms = self.split.options.kv_terms.clone();
        Order { kv_terms, tokens, start, cache_salt, client: claim.client, priority: claim.priority }
    }

    /// Feeds the ordered KV to `importer`. On any failure the importer is dropped, and the engine computes the rest.
    pub async fn import(self, service: Arc<Service>, importer: Importer, order: Order) {
        if let Err(problem) = self.receive(&service, &importer, order).await {
            service.metrics.failed_transfers.inc();
            tracing::warn!(worker = self.url, problem, "a transfer of KV has failed, so the prompt is computed here");
        }
    }

    async fn with_timeout<T>(&self, work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
        let limit = self.split.options.timeout;
        timeout(limit, work).await.map_err(|_| format!("it made no progress for {limit:?}"))?
    }

    async fn post(&self, order: Vec<u8>) -> Result<reqwest::Response, String> {
        let hash = blake3::hash(&order);
        let proof = prove_order(&self.split.options.secret, &hash);
        let request = self.split.client.post(format!("{}{PREFILL_ROUTE}", self.url));
        let request = request.header(REQUEST_ID, &self.request_id);
        let request = request.header(ORDER_HEADER, hash.to_string()).header(PROOF_HEADER, proof.to_string());
        let response = request.body(order).send().await.map_err(|error| cause(&error))?;
        match response.status() {
            status if status.is_success() => Ok(response),
            status => {
                let body = response.json::<Value>().await.unwrap_or_default();
                Err(format!("it answers {status}. {}", body["error"]["message"].as_str().unwrap_or_default()))
            }
        }
    }

    async fn receive(&self, service: &Service, importer: &Importer, order: Order) -> Result<(), String> {
        let mut meter = TransferMeter::new(service.engine.capacity(), order.start, order.tokens.len());
        let order = postcard::to_stdvec(&order).expect("its lengths are known");
        let order_hash = blake3::hash(&order);
        let max_len = blake3::OUT_LEN + meter.piece_bytes(PIECE_BYTES);
        let mut frames = FrameReader::new(self.with_timeout(self.post(order)).await?, max_len);
        let mut index = 0;
        while meter.bytes_left() > 0 {
            let frame = self.with_timeout(frames.next()).await?;
            if frame.is_empty() {
                continue;
            }
            let split = Arc::clone(&self.split);
            let verify = move || -> Result<_, ApiError> {
                let is_genuine = |(proof, bytes): (&[u8; 32], _)| {
                    prove_piece(&split.options.secret, &order_hash, index, bytes) == *proof
                };
                Ok(frame.split_first_chunk().is_some_and(is_genuine).then(|| frame.slice(blake3::OUT_LEN..)))
            };
            let bytes = off_thread(verify).await.ok().flatten().ok_or("a piece is damaged")?;
            if bytes.len() > meter.bytes_left() {
                return Err("a piece does not fit this worker's cache".into());
            }
            let permit =
                async { Arc::clone(&self.split.pieces).acquire_owned().await.map_err(|error| error.to_string()) };
            let piece = Piece { bytes, _permit: self.with_timeout(permit).await? };
            service.metrics.imported_tokens.inc_by(meter.count(piece.bytes.len()) as u64);
            importer.push(Bytes::from_owner(piece));
            index += 1;
        }
        frames.finish();
        Ok(())
    }
}
