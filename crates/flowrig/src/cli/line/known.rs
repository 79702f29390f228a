//! Finds the flag that a name stands for: first among those that clap declares, and then in the table of vLLM's.

use clap::{Arg, Command};

use super::table::{ALIASES, TABLE, Verdict};

/// This hidden flag carries the names of the flags without effect to `ModelOptions::check`, which logs them. The table
/// applies to the commands that have it.
pub const WITHOUT_EFFECT: &str = "without-effect";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Switch,
    Value,
    List,
    Object,
}

#[derive(Clone)]
pub struct Known {
    pub name: String,
    pub shape: Shape,
    /// This is `None` for a flag that is implemented.
    pub verdict: Option<Verdict>,
    /// Whether the name was that of a switch's opposite, such as `--no-enforce-eager`.
    pub is_negated: bool,
}

impl Known {
    /// Looks up a flag as it was written, with its hyphens and without its value.
    pub fn find(command: &Command, written: &str) -> Option<Self> {
        let alias = || Self::named(command, ALIASES.iter().find(|(alias, _)| *alias == written)?.1);
        let Some(name) = written.strip_prefix("--") else {
            let is_written = |flag: &&Arg| flag.get_short().is_some_and(|short| written == format!("-{short}"));
            return command.get_arguments().find(is_written).and_then(Self::declared).or_else(alias);
        };
        let name = name.replace('_', "-");
        Self::named(command, &name).or_else(alias).or_else(|| Self::opposite(command, &name))
    }

    pub fn named(command: &Command, name: &str) -> Option<Self> {
        let is_named =
            |flag: &&Arg| flag.get_long() == Some(name) || flag.get_all_aliases().unwrap_or_default().contains(&name);
        let declared = command.get_arguments().find(is_named).and_then(Self::declared);
        declared.or_else(|| listed(command).find(|flag| flag.name == name))
    }

    /// vLLM turns a switch off with `no-` before its name, or with `enable-` and `disable-` exchanged.
    fn opposite(command: &Command, name: &str) -> Option<Self> {
        let pairs = [("no-", ""), ("disable-", "enable-"), ("enable-", "disable-")];
        let find = |(from, to): (&str, &str)| Self::named(command, &format!("{to}{}", name.strip_prefix(from)?));
        let switch = pairs.into_iter().find_map(find).filter(|flag| flag.shape == Shape::Switch)?;
        Some(Self { is_negated: true, ..switch })
    }

    fn declared(flag: &Arg) -> Option<Self> {
        let is_object = flag.get_value_names().is_some_and(|names| names.iter().any(|name| name == "JSON"));
        let shape = match flag.get_num_args().map_or(1, |count| count.max_values()) {
            0 => Shape::Switch,
            1 if is_object => Shape::Object,
            1 => Shape::Value,
            _ => Shape::List,
        };
        Some(Self { name: flag.get_long()?.into(), shape, verdict: None, is_negated: false })
    }
}

/// Returns the flags of the table, if it applies to this command.
fn listed(command: &Command) -> impl Iterator<Item = Known> {
    let applies = command.get_arguments().any(|flag| flag.get_long() == Some(WITHOUT_EFFECT));
    let rows = if applies { TABLE } else { &[] };
    rows.iter().flat_map(|&(entries, verdict)| {
        entries.split_whitespace().map(move |entry| {
            let name = entry.trim_end_matches(['=', '*', '{', '}']);
            let shape = match &entry[name.len()..] {
                "=" => Shape::Value,
                "*" => Shape::List,
                "{}" => Shape::Object,
                _ => Shape::Switch,
            };
            Known { name: name.into(), shape, verdict: Some(verdict), is_negated: false }
        })
    })
}

/// Returns the one flag of which `written` is a misspelling or the first words. If several are, none is suggested.
pub fn suggestion(command: &Command, written: &str) -> Option<String> {
    let written = written.trim_start_matches('-').replace('_', "-");
    let max_typos = (written.len() / 6).min(2);
    let visible = command.get_arguments().filter(|flag| !flag.is_hide_set()).filter_map(Known::declared);
    let mut close: Vec<String> = visible.chain(listed(command)).map(|flag| flag.name).collect();
    close.retain(|name| {
        let is_shortened = written.contains('-') && name.starts_with(&written);
        is_shortened || strsim::osa_distance(name, &written) <= max_typos
    });
    close.sort();
    close.dedup();
    close.pop().filter(|_| close.is_empty())
}
