//! Adds to minijinja the filters, tests and string methods that chat templates expect of Python's Jinja.

use minijinja::value::{ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

pub(crate) fn imitate(environment: &mut Environment) {
    environment.add_filter("tojson", crate::tojson::tojson);
    // In Python, strings and mappings are both iterable and sequences, and `none` is neither.
    let has_items = |value: &Value| {
        matches!(
            value.kind(),
            ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Iterable
        )
    };
    environment.add_test("iterable", has_items);
    environment.add_test("sequence", has_items);
    environment.set_unknown_method_callback(method);
}

fn method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let argument = || from_args::<(&str,)>(arguments).map(|(argument,)| argument);
    Ok(match (value.as_str(), name) {
        (Some(text), "removeprefix") => text.strip_prefix(argument()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(argument()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            let separator = argument()?;
            Value::from_iter(text.split_once(separator).map_or([text, "", ""], |(start, end)| [start, separator, end]))
        }
        (Some(text), "rpartition") => {
            let separator = argument()?;
            Value::from_iter(text.rsplit_once(separator).map_or(["", "", text], |(start, end)| [start, separator, end]))
        }
        (Some(text), "rsplit") => {
            let (separator, most): (&str, Option<isize>) = from_args(arguments)?;
            let parts = most.and_then(|most| usize::try_from(most).ok()).map_or(usize::MAX, |most| most + 1);
            text.rsplitn(parts, separator).collect::<Vec<_>>().into_iter().rev().collect()
        }
        (Some(text), "index") => {
            let start =
                text.find(argument()?).ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "substring not found"))?;
            text[..start].chars().count().into()
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments)?,
    })
}
