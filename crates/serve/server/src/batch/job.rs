//! What tells one *job*, a batch with its settings, from another. The ids that are made here are a stored format.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use super::Line;

/// The digit is the version of how ids are derived.
const ID_PREFIX: &str = "batch_req_1";
const JOB_DIGITS: usize = 11;
pub(super) const LINE_DIGITS: usize = 20;
pub(super) const ID_BYTES: usize = ID_PREFIX.len() + JOB_DIGITS + LINE_DIGITS;
const SETTING_DIGITS: usize = 4;

pub(super) struct JobId {
    /// All ids of the job start with this.
    prefix: String,
    /// This has a short hash of each setting's value. It only explains a refusal, and `prefix` decides on one.
    hashes: BTreeMap<String, String>,
}

fn hash(text: &str, digits: usize) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..digits].into()
}

impl JobId {
    pub fn new(settings: &Map<String, Value>) -> Self {
        let prefix = format!("{ID_PREFIX}{}", hash(&Value::from(settings.clone()).to_string(), JOB_DIGITS));
        let hashes = settings.iter().map(|(name, value)| (name.clone(), hash(&value.to_string(), SETTING_DIGITS)));
        Self { prefix, hashes: hashes.collect() }
    }

    pub fn owns(&self, id: &[u8]) -> bool {
        id.starts_with(self.prefix.as_bytes())
    }

    pub fn result_id(&self, line: &Line) -> String {
        let hash = blake3::Hasher::new().update(&line.ordinal.to_le_bytes()).update(&line.bytes).finalize();
        format!("{}{}", self.prefix, &hash.to_hex()[..LINE_DIGITS])
    }

    /// Returns the result's id, followed by `.NAME-HASH` for each setting.
    pub fn request_id(&self, line: &Line) -> String {
        let settings = self.hashes.iter().map(|(name, hash)| format!(".{name}-{hash}"));
        self.result_id(line) + &String::from_iter(settings)
    }

    /// Says how the settings in another job's `request_id` differ from these. The list is empty if it has none.
    pub fn differences(&self, request_id: &str) -> Vec<String> {
        let others = BTreeMap::from_iter(request_id.split('.').filter_map(|setting| setting.split_once('-')));
        if others.is_empty() {
            return Vec::new();
        }
        let names = BTreeSet::from_iter(others.keys().copied().chain(self.hashes.keys().map(String::as_str)));
        let describe = |name: &str| {
            let then = others.get(name).copied();
            let now = self.hashes.get(name).map(String::as_str);
            let flag = name.replace('_', "-");
            (then != now).then(|| match (name, then, now) {
                ("files" | "model", _, None) | ("files" | "model", None, _) => "--url differs".to_owned(),
                ("files", ..) => "the model's files, --hf-overrides or --load-format differ".to_owned(),
                ("short_rope", ..) => "--max-model-len chose other LongRoPE factors".to_owned(),
                (_, None, _) => format!("--{flag} was not given"),
                (_, _, None) => format!("--{flag} was given"),
                _ => format!("--{flag} had another value"),
            })
        };
        Vec::from_iter(BTreeSet::from_iter(names.into_iter().filter_map(describe)))
    }
}
