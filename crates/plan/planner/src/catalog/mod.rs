//! The catalog of devices and their prices: the built-in list, which a user's file can change and extend.

mod device;
mod write;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use device::{Calibration, Device, Generation};
use device::{Entry, Positive};
use serde::Deserialize;
pub use write::{Machine, with_calibration, with_machine, with_price};

const BUILT_IN: &str = include_str!("gpus.toml");
const VERSION: u32 = 1;
const USD_PER_KWH: f64 = 0.15;
const MAX_DEVICES: usize = 256;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CatalogError(String);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: Option<u32>,
    usd_per_kwh: Option<Positive>,
    #[serde(default)]
    devices: BTreeMap<String, Entry>,
}

#[derive(Clone, Debug)]
pub struct Catalog {
    pub devices: Vec<Arc<Device>>,
}

/// Returns the form in which names are compared, so that `A100 80GB` and `a100-80gb` are one device.
fn key(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase()).collect()
}

fn check_name(name: &str) -> Result<(), CatalogError> {
    let is_plain =
        name.len() <= 40 && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_. ".contains(letter));
    match is_plain && name.starts_with(|first: char| first.is_ascii_alphanumeric()) {
        true => Ok(()),
        false => {
            Err(CatalogError(format!("{name:.60?} is no name for a device; use up to 40 letters, digits and hyphens")))
        }
    }
}

/// Puts the line and column of `place` in front of a message.
fn explain(text: &str, message: &str, place: Option<std::ops::Range<usize>>) -> CatalogError {
    let before = place.and_then(|place| text.get(..place.start));
    let place = before.map(|before| {
        let line = before.matches('\n').count() + 1;
        let start = before.rfind('\n').map_or(0, |end| end + 1);
        let shown = text[start..].lines().next().unwrap_or_default();
        format!("line {line}, column {} ({shown:.60}): ", before[start..].chars().count() + 1)
    });
    CatalogError(format!("{}{message}", place.unwrap_or_default()))
}

fn parse(text: &str) -> Result<File, CatalogError> {
    let document = toml_edit::Document::parse(text).map_err(|error| explain(text, error.message(), error.span()))?;
    if let Some(version) = document.get("version").filter(|version| version.as_integer() != Some(VERSION.into())) {
        return Err(explain(text, &format!("this flowrig reads version {VERSION}"), version.span()));
    }
    toml_edit::de::from_str(text).map_err(|error| explain(text, error.message(), error.span()))
}

impl Catalog {
    /// Merges a user's catalog into the built-in one. `own` is the text of the user's file, which may be empty.
    pub fn new(own: &str) -> Result<Self, CatalogError> {
        let own = parse(own)?;
        if own.devices.len() > MAX_DEVICES {
            return Err(CatalogError(format!("it has more than {MAX_DEVICES} devices")));
        }
        let built_in = parse(BUILT_IN)?.devices.into_iter();
        let mut entries = BTreeMap::from_iter(built_in.map(|(name, entry)| (key(&name), (name, entry))));
        let (copies, originals): (Vec<_>, Vec<_>) =
            own.devices.into_iter().partition(|(_, entry)| entry.like.is_some());
        let mut seen = BTreeMap::new();
        for (name, entry) in originals.into_iter().chain(copies) {
            check_name(&name)?;
            if let Some(other) = seen.insert(key(&name), name.clone()) {
                return Err(CatalogError(format!("{name:?} and {other:?} are one device; merge or rename them")));
            }
            let (name, base) = match (&entry.like, entries.get(&key(entry.like.as_ref().unwrap_or(&name))).cloned()) {
                (Some(like), None) => {
                    return Err(CatalogError(format!("{name} is like {like:.60?}, which is no device")));
                }
                (Some(_), Some((_, base))) => (name, base),
                (None, known) => known.unwrap_or((name, Entry::default())),
            };
            entries.insert(key(&name), (name, entry.over(base)));
        }
        let usd_per_kwh = own.usd_per_kwh.map_or(USD_PER_KWH, |Positive(price)| price);
        let resolve = |(name, entry): (String, Entry)| {
            entry
                .resolve(&name, usd_per_kwh)
                .map(Arc::new)
                .map_err(|problem| CatalogError(format!("{name}: {problem}")))
        };
        Ok(Self { devices: entries.into_values().map(resolve).collect::<Result<_, _>>()? })
    }

    pub fn device(&self, name: &str) -> Result<&Arc<Device>, CatalogError> {
        self.devices.iter().find(|device| key(&device.name) == key(name)).ok_or_else(|| {
            let names = Vec::from_iter(self.devices.iter().map(|device| &*device.name)).join(", ");
            CatalogError(format!("the catalog has no device {name:.60?}; it has {names}, and --catalog adds more"))
        })
    }
}
