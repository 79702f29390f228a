//! The decode worker's side: it asks a prefill worker for the KV that a request lacks, and checks each piece.

use std::sync::Arc;

use bytes::Bytes;
use flowrig_engine::Importer;
use flowrig_scheduler::{Claim, Transfer};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::export::{ORDER_HEADER, Order, PIECE_BYTES, PREFILL_ROUTE, PROOF_HEADER};
use super::frames::Frames;
use super::{Split, encode};
use crate::api::off_thread;
use crate::upstream::cause;
use crate::{ApiError, Service};

pub(super) const MAX_PIECES: usize = 64;

/// A prefill worker that a router has named.
#[derive(Clone)]
pub(crate) struct Source {
    pub(super) url: String,
    pub(super) split: Arc<Split>,
}

/// It counts as in memory until the engine has written its last row.
struct Piece {
    rows: Bytes,
    _place: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.rows
    }
}

impl Source {
    pub fn transfer(&self, known_tokens: usize) -> Transfer {
        match self.split.options.min_tokens {
            min_tokens if known_tokens >= min_tokens => Transfer::Import { min_tokens },
            _ => Transfer::None,
        }
    }

    /// Whatever goes wrong, the importer is dropped in the end, and the request computes the rest.
    pub fn import(
        &self,
        service: Arc<Service>,
        importer: Importer,
        (tokens, start): (Vec<u32>, usize),
        cache_salt: String,
        Claim { client, priority, .. }: Claim,
    ) -> impl Future<Output = ()> + use<> {
        let (source, kv_terms) = (self.clone(), self.split.options.kv_terms.clone());
        async move {
            let order = Order { kv_terms, tokens, start, cache_salt, client, priority };
            if let Err(problem) = source.receive(&service, &importer, order).await {
                service.metrics.failed_transfers.inc();
                tracing::warn!(
                    worker = source.url,
                    problem,
                    "a transfer of KV has failed, so the prompt is computed here"
                );
            }
        }
    }

    async fn patiently<T>(&self, work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
        let limit = self.split.options.timeout;
        timeout(limit, work).await.map_err(|_| format!("it made no progress for {limit:?}"))?
    }

    async fn ask(&self, order: Vec<u8>) -> Result<reqwest::Response, String> {
        let (hash, request) = (blake3::hash(&order), self.split.client.post(format!("{}{PREFILL_ROUTE}", self.url)));
        let proof = self.split.options.secret.prove_order(&hash);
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
        let (row_bytes, block_size) = (service.engine.capacity().row_bytes(), service.engine.capacity().block_size);
        let mut rows_left = (order.tokens.len() - 1) / block_size - order.start / block_size;
        let order = encode(&order);
        let (order_hash, max_len) = (blake3::hash(&order), blake3::OUT_LEN + PIECE_BYTES.max(row_bytes));
        let (mut frames, mut index) = (Frames::new(self.patiently(self.ask(order)).await?, max_len), 0);
        while rows_left > 0 {
            let frame = self.patiently(frames.next()).await?;
            if frame.is_empty() {
                continue;
            }
            let split = Arc::clone(&self.split);
            let verify = move || -> Result<_, ApiError> {
                let is_true = |(proof, rows): (&[u8; 32], _)| {
                    split.options.secret.prove_piece(&order_hash, index, rows) == *proof
                };
                Ok(frame.split_first_chunk().is_some_and(is_true).then(|| frame.slice(blake3::OUT_LEN..)))
            };
            let rows = off_thread(verify).await.ok().flatten().ok_or("a piece is damaged")?;
            let count = rows.len() / row_bytes;
            if rows.len() != count * row_bytes || count > rows_left {
                return Err("a piece does not fit this worker's cache".into());
            }
            let place =
                async { Arc::clone(&self.split.pieces).acquire_owned().await.map_err(|error| error.to_string()) };
            let piece = Piece { rows, _place: self.patiently(place).await? };
            service.metrics.imported_tokens.inc_by((count * block_size) as u64);
            importer.push(Bytes::from_owner(piece));
            (rows_left, index) = (rows_left - count, index + 1);
        }
        frames.finish();
        Ok(())
    }
}
