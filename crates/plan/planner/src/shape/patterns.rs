//! Lists of modules, as quantization configs write them: by name, by glob or by regular expression.

use std::collections::HashSet;

use onig::{MatchParam, Regex, RegexOptions, SearchOptions, Syntax};

use super::modules::{Module, Spelling};
use flowrig_spec::ConfigError;

/// Every regular expression is tried on every module. Real lists have a few hundred at most.
const MAX_REGEXES: usize = 4096;
/// A sound pattern backtracks a few thousand times on a module's name.
const MAX_BACKTRACKS: u32 = 100_000;

/// Says how a list's entries are meant, unless they start with `re:`.
#[derive(Clone, Copy)]
pub(super) enum Dialect {
    /// An entry is a glob or a run of whole pieces of a name, so that `gate` is not `gate_proj`.
    Names,
    /// An entry without wildcards may be anywhere in a name, as AWQ reads it.
    Substrings,
    /// An entry is a regular expression for the start of a name.
    Regexes,
}

/// The entries that spell names alike.
struct Group {
    spelling: Spelling,
    names: HashSet<String>,
    /// Each regular expression keeps the entry that it was made from, for messages.
    regexes: Vec<(Regex, String)>,
}

pub(super) struct Patterns {
    field: String,
    groups: Vec<Group>,
}

/// Returns the regular expression that an entry stands for, or `None` if it is a plain name.
fn as_regex(entry: &str, dialect: Dialect) -> Option<String> {
    if let Some(regex) = entry.strip_prefix("re:") {
        return Some(regex.into());
    }
    // Transformers takes any entry as a regular expression, so some have no mark but their syntax.
    if matches!(dialect, Dialect::Regexes) || entry.starts_with(".*") || entry.contains(['\\', '(', '|', '^', '$', '+'])
    {
        return Some(entry.into());
    }
    let glob = || entry.replace('.', r"\.").replace('*', ".*").replace('?', ".").replace("[!", "[^");
    if entry.contains(['*', '?', '[']) {
        return Some(format!(r"(?:.*\.)?{}(?:\.|$)", glob()));
    }
    matches!(dialect, Dialect::Substrings).then(|| format!(".*{}", glob()))
}

impl Patterns {
    pub fn new<'a>(
        field: &str,
        entries: impl IntoIterator<Item = &'a str>,
        dialect: Dialect,
        family: &str,
    ) -> Result<Self, ConfigError> {
        let mut patterns = Self { field: field.into(), groups: Vec::new() };
        let mut regex_count = 0;
        for entry in entries.into_iter().filter(|entry| !entry.is_empty()) {
            let spelling = Spelling::of(entry, family);
            let index = patterns.groups.iter().position(|group| group.spelling == spelling).unwrap_or_else(|| {
                patterns.groups.push(Group { spelling, names: HashSet::new(), regexes: Vec::new() });
                patterns.groups.len() - 1
            });
            let Some(source) = as_regex(entry, dialect) else {
                patterns.groups[index].names.insert(entry.trim_end_matches(".weight").trim_matches('.').into());
                continue;
            };
            regex_count += 1;
            if regex_count > MAX_REGEXES {
                return Err(patterns.invalid(entry, format!("one of at most {MAX_REGEXES} patterns")));
            }
            let regex = Regex::with_options(&source, RegexOptions::REGEX_OPTION_NONE, Syntax::python())
                .map_err(|error| patterns.invalid(entry, format!("a valid pattern ({})", error.description())))?;
            patterns.groups[index].regexes.push((regex, entry.into()));
        }
        Ok(patterns)
    }

    fn invalid(&self, entry: &str, expected: String) -> ConfigError {
        ConfigError::Invalid { field: self.field.clone(), value: format!("{:?}", format!("{entry:.80}")), expected }
    }

    /// Returns whether an entry names the module, or a module that holds it.
    pub fn contain(&self, module: &Module) -> Result<bool, ConfigError> {
        for Group { spelling, names, regexes } in &self.groups {
            let name = spelling.name(module);
            let dots = || name.match_indices('.').map(|(at, _)| at);
            let mut starts = [0].into_iter().chain(dots().map(|dot| dot + 1));
            let is_listed =
                |start: usize| dots().chain([name.len()]).any(|end| end > start && names.contains(&name[start..end]));
            if !names.is_empty() && starts.any(is_listed) {
                return Ok(true);
            }
            for (regex, entry) in regexes {
                let mut limits = MatchParam::default();
                limits.set_retry_limit_in_match(MAX_BACKTRACKS);
                let found = regex.match_with_param(name.as_str(), 0, SearchOptions::SEARCH_OPTION_NONE, None, limits);
                if found.map_err(|_| self.invalid(entry, "a pattern that backtracks less".into()))?.is_some() {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
