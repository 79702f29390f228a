//! What a worker says to routers and to other workers. It may change between releases, so cards carry a version.

mod export;
pub mod frames;
mod import;
mod relay;
mod secret;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use export::{PREFILL_ROUTE, export};
use flowrig_text::Dialect;
pub(crate) use import::Source;
pub use relay::{Frame, Handover, Mark, RELAY_HEADER, Referral};
pub(crate) use relay::{Halt, Origin};
pub use secret::Secret;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Semaphore;

use crate::{GenerationDefaults, ServedModel};

/// On a worker's answer to `/health`, with its [`Card`] as JSON.
pub const CARD_HEADER: &str = "flowrig-worker";
/// A router treats a worker of another version as any OpenAI-compatible server.
pub const RELAY_VERSION: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Prefill,
    Decode,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Card {
    pub version: u32,
    /// New with each start.
    pub instance: u64,
    /// A hash of the weights, their number formats, and the settings that turn a request into a reply. Only workers
    /// with the same one continue each other's replies.
    pub model_digest: u64,
    pub role: Option<Role>,
    /// Workers with the same one can exchange KV.
    pub kv: Option<u64>,
}

impl Card {
    pub(crate) fn new(model: &ServedModel, split: Option<&Split>) -> Self {
        Self {
            version: RELAY_VERSION,
            instance: rand::random(),
            model_digest: model_digest(model),
            role: split.map(|split| split.options.role),
            kv: split.map(|split| digest(&split.options.kv_terms)),
        }
    }
}

/// A worker makes the prompt of a moved reply anew, and replays its tokens through the parsers, so both must agree.
fn model_digest(model: &ServedModel) -> u64 {
    let ServedModel { fingerprint, special_tokens, chat_bos, template_variables, dialect, defaults, .. } = model;
    // This only decides which requests are refused.
    let defaults = GenerationDefaults { max_logprobs: 0, ..defaults.clone() };
    let mut variables = json!([special_tokens, template_variables]);
    variables.sort_all_objects();
    let dialect = dialect.as_ref().ok().map(Dialect::settings);
    digest(&(fingerprint, chat_bos, variables.to_string(), dialect, format!("{defaults:?}")))
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("its lengths are known")
}

fn digest(value: &impl Serialize) -> u64 {
    u64::from_le_bytes(*blake3::hash(&encode(value)).as_bytes().first_chunk().expect("a hash is longer"))
}

pub struct SplitOptions {
    pub role: Role,
    pub secret: Secret,
    /// All that the bits of the KV depend on, each by a name that users know.
    pub kv_terms: Vec<(String, String)>,
    /// A request with fewer tokens to compute is not split.
    pub min_tokens: usize,
    /// How long the other end of a transfer may neither send nor read.
    pub timeout: Duration,
}

/// A worker's side of split serving.
pub struct Split {
    options: SplitOptions,
    client: reqwest::Client,
    /// For pieces of KV that have arrived and are not yet in the cache.
    pieces: Arc<Semaphore>,
}

impl Split {
    pub fn new(options: SplitOptions) -> Result<Self, String> {
        Ok(Self { client: client(options.timeout)?, pieces: Arc::new(Semaphore::new(import::MAX_PIECES)), options })
    }
}

/// For requests to workers. They go straight to the address that was given, and nowhere else.
pub fn client(connect_timeout: Duration) -> Result<reqwest::Client, String> {
    let client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    // uvicorn closes a connection after five idle seconds, and a request that crosses that would be lost.
    let client = client.connect_timeout(connect_timeout).pool_idle_timeout(Duration::from_secs(4));
    client.build().map_err(|error| crate::upstream::cause(&error))
}
