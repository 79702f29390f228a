//! How one load uses the hub, where that differs from what the environment says.

use std::fmt;
use std::path::PathBuf;

use super::environment;

#[derive(Clone, Debug, Default)]
pub struct Hub {
    /// This folder takes the place of the standard cache.
    pub download_dir: Option<PathBuf>,
    pub token: HubToken,
    /// Whether finding a model must not download weights, as it does for a GGUF file or to update a cached copy.
    pub skips_weights: bool,
}

#[derive(Clone, Default)]
pub enum HubToken {
    /// The environment's token is sent, unless `HF_HUB_DISABLE_IMPLICIT_TOKEN` is set.
    #[default]
    Implicit,
    /// The environment's token is sent in any case.
    Stored,
    Given(String),
}

impl HubToken {
    pub(super) fn text(&self) -> Option<String> {
        match self {
            Self::Implicit if environment::hides_token() => None,
            Self::Implicit | Self::Stored => environment::token(),
            Self::Given(token) => Some(token.clone()),
        }
    }
}

/// Settings may be printed, so this leaves the token out.
impl fmt::Debug for HubToken {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Implicit => "Implicit",
            Self::Stored => "Stored",
            Self::Given(_) => "Given",
        })
    }
}
