//! Reads JSON objects as rows, with the paths of their keys as the columns.

mod objects;

use objects::{Object, Objects, unquote};

use crate::Options;
use crate::columns::{Column, Columns, HeaderSearch};
use crate::error::Fault;
use crate::limits::{self, NAME_BYTES, NESTING, PREAMBLE};
use crate::record::{Cell, Record};
use crate::text::offset;

type KeyPath = Vec<String>;

pub(crate) struct Json {
    pub columns: Columns,
    paths: Vec<KeyPath>,
    start: usize,
}

impl Json {
    /// Returns whether JSON starts here. A title may begin with a bracket too, so this checks two characters.
    pub fn begins(text: &str) -> bool {
        let mut signs = text.chars().filter(|c| !c.is_whitespace());
        matches!((signs.next(), signs.next()), (Some('{'), Some('"' | '\'' | '}')) | (Some('['), Some('{' | ']')))
    }

    /// Takes the columns from the first object that has them all. Earlier ones may be other events or failed requests.
    pub fn detect(text: &str, start: usize, options: &Options) -> Result<Self, Fault> {
        let mut search = HeaderSearch::new(options);
        for object in Objects::new(text, start).take(PREAMBLE) {
            let (at, object) = object?;
            let mut paths = Vec::new();
            collect_paths(&object, &[], at, &mut paths)?;
            let names: Vec<_> = paths.iter().map(|path| path.join(".")).collect();
            if let Some(mut columns) = search.try_names(at, &names)? {
                // Later objects may have ids although this one has none.
                columns.blocks.get_or_insert_with(|| {
                    paths.push(vec!["hash_ids".into()]);
                    Column { index: paths.len() - 1, name: "hash_ids".into() }
                });
                return Ok(Self { columns, paths, start });
            }
        }
        Err(search.failure())
    }

    pub fn for_each(&self, text: &str, mut visit: impl FnMut(&Record) -> Result<(), Fault>) -> Result<(), Fault> {
        let Columns { time, date, input, output, blocks } = &self.columns;
        for object in Objects::new(text, self.start) {
            let (at, object) = object?;
            let [time, date, input, output, blocks] =
                [Some(time), date.as_ref(), Some(input), Some(output), blocks.as_ref()].map(|column| {
                    let Some(Column { index, name }) = column else { return Cell::default() };
                    match object.find(&self.paths[*index]) {
                        None | Some("null") => Cell { text: "".into(), column: name, at },
                        Some(value) => Cell { text: unquote(value), column: name, at: offset(text, value) },
                    }
                });
            visit(&Record { time, date, input, output, blocks })?;
        }
        Ok(())
    }
}

fn collect_paths(object: &Object, parent: &[String], at: usize, paths: &mut Vec<KeyPath>) -> Result<(), Fault> {
    for (key, value) in object.entries().filter(|(key, _)| key.len() <= NAME_BYTES) {
        let path = [parent, &[key.into_owned()]].concat();
        match Object::nested(value) {
            Some(inner) if path.len() < NESTING => collect_paths(&inner, &path, at, paths)?,
            _ => paths.push(path),
        }
        limits::check_columns(at, paths.len())?;
    }
    Ok(())
}
