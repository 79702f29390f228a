//! Finds the columns that hold the arrival times and the lengths.

use crate::Options;
use crate::error::{Fault, quote};
use crate::limits::NAME_BYTES;
use crate::names::{Certainty, Name, key};

const LISTED_NAMES: usize = 12;

pub(crate) struct Column {
    pub index: usize,
    pub name: String,
}

pub(crate) struct Columns {
    pub time: Column,
    pub date: Option<Column>,
    pub input: Column,
    pub output: Column,
    pub blocks: Option<Column>,
}

/// Tries rows of names in turn, and remembers the nearest miss for the message.
pub(crate) struct HeaderSearch<'a> {
    options: &'a Options,
    nearest: Option<(usize, Fault)>,
}

struct WantedColumn<'a> {
    meaning: &'static str,
    flag: &'static str,
    chosen: Option<&'a str>,
    fit: fn(&Name) -> Option<Certainty>,
}

impl<'a> HeaderSearch<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options, nearest: None }
    }

    /// Returns the columns if `names` is a header, and fails if two of them fit one purpose equally well.
    pub fn try_names(&mut self, at: usize, names: &[String]) -> Result<Option<Columns>, Fault> {
        let parsed: Vec<_> =
            names.iter().map(|name| Name::new(if name.len() > NAME_BYTES { "" } else { name })).collect();
        let roles = WantedColumn::all(self.options);
        let found = roles.each_ref().map(|role| role.best_columns(names, &parsed));
        if let Some(missing) = found.iter().position(Vec::is_empty) {
            // Among rows with no known name, a title has one cell and the header has more.
            let closeness = 2 * found.iter().filter(|best| !best.is_empty()).count() + usize::from(names.len() > 2);
            if self.nearest.as_ref().is_none_or(|(nearest, _)| closeness > *nearest) {
                self.nearest = Some((closeness, Fault::at(at, roles[missing].absence(names))));
            }
            return Ok(None);
        }
        for (WantedColumn { meaning, flag, .. }, best) in roles.iter().zip(&found) {
            if let [first, second, ..] = best[..] {
                let fix =
                    if names[first] == names[second] { "rename one".into() } else { format!("choose with {flag}") };
                let [first, second] = [first, second].map(|index| format!("{} ({})", index + 1, quote(&names[index])));
                return Err(Fault::at(at, format!("columns {first} and {second} could both be the {meaning}; {fix}")));
            }
        }
        let column = |index: usize| Column { index, name: names[index].clone() };
        let named = |leaf: &str| parsed.iter().position(|name| name.leaf == leaf).map(column);
        let [time, input, output] = found.map(|best| column(best[0]));
        let date = named("date").filter(|date| date.index != time.index);
        Ok(Some(Columns { time, date, input, output, blocks: named("hashids") }))
    }

    pub fn failure(self) -> Fault {
        self.nearest.map_or_else(|| Fault::of_file("it is empty; give a trace with one request a row"), |miss| miss.1)
    }
}

impl<'a> WantedColumn<'a> {
    fn all(options: &'a Options) -> [Self; 3] {
        let role =
            |meaning, flag, chosen: &'a Option<String>, fit| Self { meaning, flag, chosen: chosen.as_deref(), fit };
        [
            role("arrival time", "--time-column", &options.time_column, Name::as_time as fn(&Name) -> _),
            role("input length", "--input-column", &options.input_column, Name::as_input),
            role("output length", "--output-column", &options.output_column, Name::as_output),
        ]
    }

    fn best_columns(&self, names: &[String], parsed: &[Name]) -> Vec<usize> {
        let chosen = self.chosen.map(|chosen| (chosen.trim(), key(chosen)));
        let fit = |(text, name): (&String, &Name)| match &chosen {
            None => (self.fit)(name),
            Some((chosen, _)) if chosen == text => Some(Certainty::Verbatim),
            Some((_, key)) if key.is_empty() => None,
            Some((_, key)) if *key == name.whole => Some(Certainty::Clear),
            Some((_, key)) => (*key == name.leaf).then_some(Certainty::Vague),
        };
        let fits: Vec<_> = names.iter().zip(parsed).map(fit).collect();
        let best = fits.iter().flatten().max();
        (0..fits.len()).filter(|&index| best.is_some() && fits[index].as_ref() == best).collect()
    }

    fn absence(&self, names: &[String]) -> String {
        let Self { meaning, flag, .. } = self;
        let listed: Vec<_> = names.iter().take(LISTED_NAMES).map(|name| quote(name)).collect();
        let listed = listed.join(", ") + if names.len() > LISTED_NAMES { ", ..." } else { "" };
        match self.chosen {
            Some(chosen) => format!("there is no column {} among [{listed}]; correct {flag}", quote(chosen)),
            None => format!("no column among [{listed}] looks like the {meaning}; name it with {flag}"),
        }
    }
}
