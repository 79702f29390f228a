//! The messages of a transfer of KV. The decode worker posts an [`Order`], and the prefill worker answers in frames.
//!
//! An empty frame is a heartbeat. Any other holds the *proof* of one *piece* of the KV, and then that piece. A piece is
//! a run of whole KV blocks, and a proof is a hash keyed with the cluster secret.

use blake3::Hash;
use flowrig_protocol::cluster::Secret;
use serde::{Deserialize, Serialize};

/// This header holds the hash of the body, so that the proof can be checked before the body is read.
pub(super) const ORDER_HEADER: &str = "flowrig-order";
pub(super) const PROOF_HEADER: &str = "flowrig-proof";
/// A piece has at most this many bytes, unless a single block is larger.
pub(super) const PIECE_BYTES: usize = 8 << 20;

/// A decode worker's request for the KV of `tokens`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    /// These are the settings that the KV's bytes depend on, by name and value. Both workers must have the same.
    pub kv_terms: Vec<(String, String)>,
    pub tokens: Vec<u32>,
    /// The decode worker already has the KV of the tokens before this position.
    pub start: usize,
    pub cache_salt: String,
    pub client: u32,
    pub priority: i64,
}

pub(super) fn prove_order(secret: &Secret, order: &Hash) -> Hash {
    secret.prove(&[b"order", order.as_bytes()])
}

/// Returns a piece's proof. Through the order's hash, it binds the piece to the model, its number formats and the
/// tokens.
pub(super) fn prove_piece(secret: &Secret, order: &Hash, index: u64, piece: &[u8]) -> Hash {
    secret.prove(&[b"piece", order.as_bytes(), &index.to_le_bytes(), piece])
}
