//! Judges from a column's name whether it holds times or lengths, and in which unit.

use crate::TimeUnit;

#[rustfmt::skip]
const TIMES: &[&str] = &[
    "timestamp", "timestamps", "ts", "datetime", "arrival", "arrivals", "arrivaltime", "arrivaltimestamp", "arrived",
    "arrivedat", "createdat", "createdtime", "creationtime", "receivedat", "requestedat", "requesttimestamp", "sentat",
    "sendtime", "submittedat", "submittime", "startedat", "starttime", "starttimestamp", "eventtime", "timegenerated",
];
/// These can also be durations, or something else.
const VAGUE_TIMES: &[&str] = &["time", "t", "created", "start", "offset", "timeoffset", "requesttime", "epoch"];
const TIME_FILLERS: &[&str] = &["in", "unix", "utc"];
const INPUTS: &[&str] = &["input", "prompt", "prefill", "in"];
const OUTPUTS: &[&str] = &["output", "completion", "generated", "generation", "gen", "decode", "response", "out"];
const TOKENS: &[&str] = &["tokens", "token", "toks", "tokencount", "tokenscount", "tokenlength", "tokenlen"];
const LENGTHS: &[&str] = &["length", "len", "lengths", "lens", "seqlen", "sequencelength"];

/// Says how certain a name makes its column's meaning, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Certainty {
    LastResort,
    Vague,
    Clear,
    Verbatim,
}

pub(crate) struct Name {
    /// The name's letters and digits, in lower case.
    pub whole: String,
    /// The letters and digits after the name's last dot, which is the innermost key of a JSON path.
    pub leaf: String,
    /// The leaf without a unit of time.
    stem: String,
    pub unit: Option<TimeUnit>,
}

impl Name {
    pub fn new(name: &str) -> Self {
        let leaf = name.trim_end_matches('.').rsplit('.').next().unwrap_or(name).to_lowercase();
        let mut words: Vec<_> = leaf.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
        words.retain(|word| !TIME_FILLERS.contains(word));
        let unit = words.last().and_then(|word| unit_word(word));
        let stem = words[..words.len() - usize::from(unit.is_some())].concat();
        let (stem, unit) = match joined_unit(&stem) {
            Some((stem, joined)) if unit.is_none() => (stem.to_owned(), Some(joined)),
            _ => (stem, unit.or_else(|| camel_case_unit(name))),
        };
        Self { whole: key(name), leaf: key(&leaf), stem, unit }
    }

    pub fn as_time(&self) -> Option<Certainty> {
        match self.stem.as_str() {
            stem if TIMES.contains(&stem) => Some(Certainty::Clear),
            stem if VAGUE_TIMES.contains(&stem) => Some(Certainty::Vague),
            "date" => Some(Certainty::LastResort),
            "" => self.unit.map(|_| Certainty::LastResort),
            _ => None,
        }
    }

    pub fn as_input(&self) -> Option<Certainty> {
        match self.leaf.as_str() {
            "isl" | "contexttokens" | "requesttokens" => Some(Certainty::Clear),
            "contextlength" | "contextlen" | "promptevalcount" => Some(Certainty::Vague),
            _ => self.as_length(INPUTS),
        }
    }

    pub fn as_output(&self) -> Option<Certainty> {
        match self.leaf.as_str() {
            "osl" | "candidatestokencount" => Some(Certainty::Clear),
            "evalcount" => Some(Certainty::Vague),
            _ => self.as_length(OUTPUTS),
        }
    }

    fn as_length(&self, sides: &[&str]) -> Option<Certainty> {
        let fit = |key: &str, prefix: &str, side: &str| match key.strip_prefix(prefix)?.strip_prefix(side)? {
            "" if prefix == "tokens" => Some(Certainty::Clear),
            "" => Some(Certainty::LastResort),
            rest if TOKENS.contains(&rest) || LENGTHS.contains(&rest) => Some(Certainty::Clear),
            _ => None,
        };
        let forms = ["", "n", "num", "usage", "tokens"].into_iter().flat_map(|p| sides.iter().map(move |s| (p, s)));
        forms.filter_map(|(prefix, side)| fit(&self.leaf, prefix, side).max(fit(&self.whole, prefix, side))).max()
    }
}

pub(crate) fn key(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

pub(crate) fn unit_word(word: &str) -> Option<TimeUnit> {
    match word {
        "days" => Some(TimeUnit::Days),
        "s" | "sec" | "secs" | "second" | "seconds" => Some(TimeUnit::Seconds),
        "ms" | "msec" | "milli" | "millis" | "milliseconds" => Some(TimeUnit::Milliseconds),
        "us" | "\u{b5}s" | "\u{3bc}s" | "usec" | "micro" | "micros" | "microseconds" => Some(TimeUnit::Microseconds),
        "ns" | "nsec" | "nano" | "nanos" | "nanoseconds" => Some(TimeUnit::Nanoseconds),
        _ => None,
    }
}

/// Splits off a unit that is joined to a name, as in `timems`. A lone `s` there is a plural.
fn joined_unit(stem: &str) -> Option<(&str, TimeUnit)> {
    TIMES.iter().chain(VAGUE_TIMES).find_map(|&time| {
        let word = stem.strip_prefix(time).filter(|&word| word != "s")?;
        Some((time, unit_word(word)?))
    })
}

/// Finds a unit at the end of a name in camel case, as in `enqueuedMs`.
fn camel_case_unit(name: &str) -> Option<TimeUnit> {
    let (before, word) = name.split_at(name.rfind(char::is_uppercase)?);
    unit_word(&word.to_lowercase()).filter(|_| before.ends_with(char::is_lowercase))
}
