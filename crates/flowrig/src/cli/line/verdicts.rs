//! Judges one flag: an implemented one by clap's parser of its values, and any other by its row of the table.

use std::ffi::OsString;

use clap::Command;
use clap::error::ErrorKind;
use serde_json::Value;

use super::Flag;
use super::known::{Known, Shape, WITHOUT_EFFECT};
use super::table::{ADVICE, Verdict};
use crate::cli::values::parse_object;

/// Returns the words that stand for the flag in clap's line, or why it is refused.
pub fn judge(command: &Command, flag: &Flag) -> Result<Vec<OsString>, String> {
    let Known { name, shape, verdict, is_negated } = &flag.known;
    let logged = |name: &str| vec![format!("--{WITHOUT_EFFECT}={name}").into()];
    if *shape == Shape::Switch && !flag.values.is_empty() {
        return Err(format!("--{name}: it takes no value"));
    }
    if *is_negated {
        // A switch whose opposite is not declared is off by default.
        let opposite = format!("no-{name}");
        return match Known::named(command, &opposite) {
            Some(known) => judge(command, &Flag { known, values: Vec::new() }),
            None if verdict.is_some() => Ok(logged(&opposite)),
            None => Ok(Vec::new()),
        };
    }
    match verdict {
        None => check_implemented(command, flag),
        Some(verdict) => {
            check_listed(*verdict, flag).map(|()| logged(name)).map_err(|reason| format!("--{name}: {reason}"))
        }
    }
}

fn check_implemented(command: &Command, flag: &Flag) -> Result<Vec<OsString>, String> {
    let name = &flag.known.name;
    let attached = |value: &OsString| OsString::from_iter([format!("--{name}=").into(), value.clone()]);
    let words = match flag.values.as_slice() {
        [] => vec![format!("--{name}").into()],
        values => values.iter().map(attached).collect(),
    };
    // Other errors are about the flags that are not in this line, and are left to the parse of the whole.
    let is_of_value = |error: &clap::Error| {
        matches!(error.kind(), ErrorKind::InvalidValue | ErrorKind::ValueValidation | ErrorKind::InvalidUtf8)
    };
    let Some(error) = command.clone().no_binary_name(true).try_get_matches_from(&words).err().filter(is_of_value)
    else {
        return Ok(words);
    };
    let advice = ADVICE.iter().find(|(flag, _)| flag == name && error.kind() == ErrorKind::InvalidValue);
    Err(cause(&error) + &advice.map(|(_, advice)| format!(": {advice}")).unwrap_or_default())
}

fn check_listed(verdict: Verdict, flag: &Flag) -> Result<(), String> {
    let value = flag.values.first().map(|value| value.to_string_lossy());
    match (verdict, value) {
        (Verdict::Refused(reason), _) => Err(reason.into()),
        (_, None) if flag.known.shape != Shape::Switch => Err("it needs a value".into()),
        (Verdict::Only(values, reason), Some(value)) if !values.contains(&&*value) => {
            Err(format!("{value:?} is refused, since {reason} (accepted: {})", values.join(", ")))
        }
        (Verdict::Without(keys, reason), Some(value)) => {
            let is_set = |value: &Value| !(value.is_null() || value == false || value == "False" || value == "");
            let object = parse_object(&value)?;
            let key = keys.iter().find(|key| object.get(**key).is_some_and(is_set));
            key.map_or(Ok(()), |key| Err(format!("`{key}` is refused, since {reason}")))
        }
        _ => Ok(()),
    }
}

/// Returns the first paragraph of clap's error on one line. The rest is its guess at what was meant, and the usage.
pub fn cause(error: &clap::Error) -> String {
    let text = error.to_string();
    let paragraph = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    paragraph.lines().map(str::trim).collect::<Vec<_>>().join(" ")
}
