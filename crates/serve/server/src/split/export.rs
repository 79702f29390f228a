//! The prefill worker's side of a KV transfer in split serving. It computes the prompt in a decode worker's [`Order`],
//! and meanwhile sends the KV in *pieces* of whole blocks. The order and each piece come with a *proof*, which is a
//! hash keyed with the cluster secret.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use blake3::Hash;
use bytes::Bytes;
use flowrig_engine::Generation;
use flowrig_protocol::admission::Usage;
use flowrig_protocol::body::Bodies;
use flowrig_protocol::cluster::{Role, frames};
use flowrig_protocol::{ApiError, off_thread};
use flowrig_scheduler::{Claim, Event, Request, Transfer, TransferMeter};
use futures_util::stream;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::order::{ORDER_HEADER, Order, PIECE_BYTES, PROOF_HEADER, prove_order, prove_piece};
use crate::{Service, Split};

const MAX_HEARTBEAT: Duration = Duration::from_secs(1);

/// Checks an order and its proof, and returns the body through which the KV will flow.
pub(crate) async fn export(
    service: Arc<Service>,
    split: Option<Arc<Split>>,
    bodies: &Bodies,
    headers: &HeaderMap,
    body: Body,
) -> Result<Body, ApiError> {
    let [order, proof] = [ORDER_HEADER, PROOF_HEADER].map(|name| Hash::from_hex(headers.get(name)?.as_bytes()).ok());
    let Some((split, order)) =
        split.zip(order).filter(|(split, order)| proof == Some(prove_order(&split.options.secret, order)))
    else {
        return Err(ApiError::new(StatusCode::FORBIDDEN, "This route needs the worker's cluster secret."));
    };
    if split.options.role != Role::Prefill {
        return Err(ApiError::new(StatusCode::CONFLICT, "This worker was not started with --role prefill."));
    }
    let body = bodies.read(body).await?;
    if blake3::hash(&body.bytes) != order {
        return Err(ApiError::new(StatusCode::FORBIDDEN, "The proof is for another order."));
    }
    let Order { kv_terms, tokens, start, cache_salt, client, priority } = postcard::from_bytes(&body.bytes)
        .map_err(|_| ApiError::bad_request("The order cannot be read. It may be from another version of flowrig."))?;
    check_terms(&split.options.kv_terms, &kv_terms)?;
    let permit = service.admission.admit(client, Usage { choices: 1, bytes: size_of_val(&tokens[..]) })?;
    let len = tokens.len();
    let claim = Claim { client, priority, sibling: 0 };
    let request =
        Request { prompt: tokens, cache_salt, claim, transfer: Transfer::Export { start }, ..Request::default() };
    let generation = service.engine.submit(vec![request], None).map_err(ApiError::unavailable)?;
    let (outbox, mut frames) = mpsc::channel(2);
    let meter = TransferMeter::new(service.engine.capacity(), start, len);
    let mut sender = Sender { service, split, outbox, order, meter, pieces: 0 };
    // Sending is a task of its own. Nothing polls the body of a stalled reader, so the body could not time itself out.
    tokio::spawn(async move {
        if sender.send_all(generation, len).await.is_none() {
            sender.service.metrics.failed_transfers.inc();
        }
        drop(permit);
    });
    Ok(Body::from_stream(stream::poll_fn(move |context| {
        frames.poll_recv(context).map(|next| next.map(Ok::<_, Infallible>))
    })))
}

fn check_terms(own: &[(String, String)], theirs: &[(String, String)]) -> Result<(), ApiError> {
    if own == theirs {
        return Ok(());
    }
    let difference = own.iter().zip(theirs).find(|(own, theirs)| own != theirs);
    let message = difference.map_or("The workers' versions differ.".into(), |((name, own), (_, theirs))| {
        format!("The workers differ in {name}: {own} for prefill, and {theirs} for decode.")
    });
    Err(ApiError::new(StatusCode::CONFLICT, message))
}

/// Writes the frames of one transfer into the body of the response.
struct Sender {
    service: Arc<Service>,
    split: Arc<Split>,
    outbox: mpsc::Sender<Bytes>,
    order: Hash,
    meter: TransferMeter,
    /// This counts the pieces sent so far. Each proof covers its piece's index.
    pieces: u64,
}

impl Sender {
    /// Returns `None` if the transfer is abandoned. The generation is then dropped, which frees its blocks.
    async fn send_all(&mut self, mut generation: Generation, tokens: usize) -> Option<()> {
        let heartbeat = MAX_HEARTBEAT.min(self.split.options.timeout / 4);
        loop {
            let report = tokio::select! {
                biased;
                report = timeout(heartbeat, generation.next()) => report,
                () = self.outbox.closed() => return None,
            };
            let Ok(report) = report else {
                self.service.health().ok()?;
                self.send(frames::head(0).to_vec().into()).await?;
                continue;
            };
            match report.ok()?.map(|report| report.event) {
                Some(Event::Started { cached_tokens }) => self.service.metrics.count_prompt(tokens, cached_tokens),
                Some(Event::Exported(bytes)) => self.send_pieces(bytes).await?,
                Some(_) => {}
                None => return Some(()),
            }
        }
    }

    async fn send_pieces(&mut self, mut bytes: Bytes) -> Option<()> {
        while !bytes.is_empty() {
            let len = bytes.len().min(self.meter.piece_bytes(PIECE_BYTES));
            let piece = bytes.split_to(len);
            let split = Arc::clone(&self.split);
            let Self { order, pieces: index, .. } = *self;
            let prove = move || Ok((prove_piece(&split.options.secret, &order, index, &piece), piece));
            let (proof, piece) = off_thread(prove).await.ok()?;
            self.send([&frames::head(blake3::OUT_LEN + len)[..], proof.as_bytes()].concat().into()).await?;
            self.send(piece).await?;
            self.pieces += 1;
            self.service.metrics.exported_tokens.inc_by(self.meter.count(len) as u64);
        }
        Some(())
    }

    async fn send(&self, bytes: Bytes) -> Option<()> {
        self.outbox.send_timeout(bytes, self.split.options.timeout).await.ok()
    }
}
