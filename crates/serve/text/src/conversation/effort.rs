//! Fits a request's reasoning effort to those that a template knows. Coding agents send one by default.

use serde_json::{Map, Value};

/// These are the efforts of OpenAI's and Anthropic's APIs, from the least to the most.
pub(super) const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// gpt-oss's template prints any effort, but the model was trained on only these.
pub(super) const OF_HARMONY: [&str; 3] = ["low", "medium", "high"];
const OF_MUSE: [&str; 4] = ["low", "medium", "high", "xhigh"];

/// Replaces an effort that is not `accepted` with the nearest that is. Of two that are equally near, the higher wins.
pub(super) fn fit(variables: &mut Map<String, Value>, accepted: &[&str]) {
    let level = |effort: &str| EFFORTS.iter().position(|&known| known == effort);
    let Some(effort) = variables.get_mut("reasoning_effort") else { return };
    let Some(wanted) = effort.as_str().and_then(level) else { return };
    let levels = accepted.iter().rev().filter_map(|effort| level(effort));
    if let Some(nearest) = levels.min_by_key(|level| level.abs_diff(wanted)) {
        *effort = EFFORTS[nearest].into();
    }
}

/// Fits the effort for a model that always reasons. A request that turns thinking off gets the least effort.
pub(super) fn fit_always_thinking(variables: &mut Map<String, Value>, accepted: &[&str]) {
    let has_effort = variables.get("reasoning_effort").is_some_and(Value::is_string);
    if !has_effort && variables.get("enable_thinking") == Some(&false.into()) {
        variables.insert("reasoning_effort".into(), "none".into());
    }
    fit(variables, accepted);
}

/// Muse Glimmer's template has a name of its own for the effort.
pub(super) fn fit_muse(variables: &mut Map<String, Value>) {
    fit_always_thinking(variables, &OF_MUSE);
    if let Some(effort) = variables.get("reasoning_effort").cloned() {
        variables.entry("reasoning_strength").or_insert(effort);
    }
}
