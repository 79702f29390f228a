//! The routes of models that embed, score or classify. Their replies are never streamed.

use serde::de::IgnoredAny;

use crate::Fields;

/// A request may have this many texts, or pairs of texts, as it may at OpenAI.
pub const MAX_INPUTS: usize = 2048;
/// vLLM has had all these names for the two sides of `/score`.
pub const SCORED_FIELDS: [[&str; 2]; 4] =
    [["queries", "documents"], ["queries", "items"], ["data_1", "data_2"], ["text_1", "text_2"]];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolingRoute {
    Embeddings,
    CohereEmbed,
    Score,
    Rerank,
    Classify,
}

impl PoolingRoute {
    pub const PATHS: [(&str, Self); 8] = [
        ("/v1/embeddings", Self::Embeddings),
        ("/v2/embed", Self::CohereEmbed),
        ("/v1/score", Self::Score),
        ("/score", Self::Score),
        ("/v1/rerank", Self::Rerank),
        ("/v2/rerank", Self::Rerank),
        ("/rerank", Self::Rerank),
        ("/classify", Self::Classify),
    ];

    pub fn from_path(path: &str) -> Option<Self> {
        Self::PATHS.into_iter().find(|&(own, _)| own == path).map(|(_, route)| route)
    }

    /// Returns the first of the route's paths, which all mean the same.
    pub fn path(self) -> &'static str {
        Self::PATHS.into_iter().find(|&(_, route)| route == self).expect("each route has a path").0
    }

    /// Counts the texts or pairs of a request without checking them, for a router's queue.
    pub fn count_inputs(fields: &Fields) -> usize {
        let names = ["input", "texts", "inputs"].into_iter().chain(SCORED_FIELDS.map(|[_, second]| second));
        let is_ids = |items: &str| items.trim_start().starts_with(|next: char| next.is_ascii_digit());
        let lists = names.filter_map(|name| fields.raw(name)).filter(|raw| !raw.strip_prefix('[').is_none_or(is_ids));
        let counts = lists.filter_map(|raw| serde_json::from_str::<Vec<IgnoredAny>>(raw).ok()).map(|items| items.len());
        counts.max().unwrap_or(1).clamp(1, MAX_INPUTS)
    }
}
