//! Reads a command line as vLLM does, finds all of its mistakes, and rewrites it for clap.
//!
//! clap stops at the first mistake, and knows only the flags that are implemented. So each flag is first looked up and
//! judged alone here, and clap gets a line in which each has its long name and its value attached.

mod config_file;
mod dotted;
mod known;
mod table;
mod verdicts;

use std::ffi::OsString;
use std::path::Path;

use clap::Command;
pub use known::WITHOUT_EFFECT;
use known::{Known, Shape};
use serde_json::Value;
pub use verdicts::cause;

/// These flags protect a server, so no message may show their values.
const SECRETS: [&str; 2] = ["api-key", "cluster-secret"];

/// A flag as it was given.
struct Flag {
    known: Known,
    values: Vec<OsString>,
}

/// The flags of one source, which is the command line or a file.
struct Line<'a> {
    command: &'a Command,
    flags: Vec<Flag>,
    /// The objects that dotted flags have built so far.
    objects: Vec<(Known, Value)>,
    /// The words that go to clap as they are, such as the model's name.
    others: Vec<OsString>,
    mistakes: Vec<String>,
}

/// Returns the words for clap, or a message with every mistake. `words` are those after the name of `command`, which
/// must have been built.
pub fn rewrite(command: &Command, words: Vec<OsString>) -> Result<Vec<OsString>, String> {
    let mut line = Line::new(command);
    line.add_words(words.clone());
    if line.flags.iter().any(|flag| flag.known.name == "help") {
        // clap's help is shorter for `-h`.
        return Ok(vec![if words.iter().any(|word| word == "-h") { "-h" } else { "--help" }.into()]);
    }
    line.finish_objects();
    line.add_config_file();
    let Line { flags, others, mut mistakes, .. } = line;
    let mut rewritten = Vec::new();
    for flag in &flags {
        match verdicts::judge(command, flag) {
            Ok(words) => rewritten.extend(words),
            Err(mistake) if mistakes.contains(&mistake) => {}
            Err(mistake) => mistakes.push(mistake),
        }
    }
    rewritten.extend(others);
    // A file of flags may put anything into a message.
    let mistakes: Vec<_> = mistakes.iter().map(|mistake| mistake.replace(char::is_control, " ")).collect();
    match mistakes.as_slice() {
        [] => Ok(rewritten),
        [mistake] => Err(mistake.clone()),
        _ => Err(format!("{} flags cannot be used:\n  {}", mistakes.len(), mistakes.join("\n  "))),
    }
}

/// Whether a word names a flag. A negative number or a lone hyphen is a value.
fn is_flag(word: &OsString) -> bool {
    matches!(word.as_encoded_bytes(), [b'-', next, ..] if !next.is_ascii_digit() && *next != b'.')
}

impl<'a> Line<'a> {
    fn new(command: &'a Command) -> Self {
        Self { command, flags: Vec::new(), objects: Vec::new(), others: Vec::new(), mistakes: Vec::new() }
    }

    fn add_words(&mut self, words: Vec<OsString>) {
        let mut words = words.into_iter().peekable();
        while let Some(word) = words.next() {
            if word == "--" {
                self.others.push(word);
                self.others.extend(words);
                return;
            }
            let Some(text) = word.to_str().filter(|_| is_flag(&word)) else {
                self.others.push(word);
                continue;
            };
            let (written, attached) = self.split(text);
            let is_known = Known::find(self.command, written.split('.').next().unwrap_or(written)).is_some();
            if let Some(Known { name, .. }) = self.flags.last().map(|flag| &flag.known)
                && SECRETS.contains(&name.as_str())
                && !is_known
            {
                self.mistakes.push(format!(
                    "a word after --{name} is no flag; if it is a value that begins with a hyphen, write --{name}=VALUE"
                ));
                continue;
            }
            let Some((known, path)) = self.look_up(written) else { continue };
            let max_values = match known.shape {
                Shape::Switch => 0,
                Shape::Value | Shape::Object => 1,
                Shape::List => usize::MAX,
            };
            let values = match attached {
                Some(value) => vec![value.into()],
                None => std::iter::from_fn(|| words.next_if(|word| !is_flag(word))).take(max_values).collect(),
            };
            self.add(Flag { known, values }, path);
        }
    }

    /// Separates a flag from a value in the same word, as in `--port=80`, `-O3` and `-qint8`.
    fn split<'w>(&self, word: &'w str) -> (&'w str, Option<&'w str>) {
        let (written, value) = word.split_once('=').map_or((word, None), |(written, value)| (written, Some(value)));
        let find = |written| Known::find(self.command, written);
        let is_whole = find(written.split('.').next().unwrap_or(written)).is_some();
        let is_short = |short| short == "-O" || find(short).is_some_and(|flag| flag.verdict.is_none());
        match word.split_at_checked(2) {
            Some((short, value)) if !is_whole && is_short(short) => (short, Some(value)),
            _ => (written, value),
        }
    }

    /// Returns the flag and the keys after its first dot, or notes that there is no such flag.
    fn look_up<'w>(&mut self, written: &'w str) -> Option<(Known, Option<&'w str>)> {
        let (name, path) = written.split_once('.').map_or((written, None), |(name, path)| (name, Some(path)));
        let known = Known::find(self.command, name);
        if known.is_none() {
            let hint = known::suggestion(self.command, name).map(|close| format!("; did you mean --{close}?"));
            self.mistakes.push(format!("{name}: there is no such flag{}", hint.unwrap_or_default()));
        }
        Some((known?, path))
    }

    fn add(&mut self, flag: Flag, path: Option<&str>) {
        let name = &flag.known.name;
        let Some(path) = path else {
            // The last word about a switch counts.
            self.flags.retain(|earlier| earlier.known.shape != Shape::Switch || earlier.known.name != *name);
            return self.flags.push(flag);
        };
        let result = match flag.values.first() {
            _ if flag.known.shape != Shape::Object => Err("only a flag that takes JSON has keys"),
            None => Err("it needs a value"),
            Some(value) => dotted::set(self.object_of(&flag.known), path, &value.to_string_lossy()),
        };
        self.mistakes.extend(result.err().map(|reason| format!("--{name}.{path}: {reason}")));
    }

    fn object_of(&mut self, known: &Known) -> &mut Value {
        let index = self.objects.iter().position(|(other, _)| other.name == known.name).unwrap_or_else(|| {
            self.objects.push((known.clone(), Value::Null));
            self.objects.len() - 1
        });
        &mut self.objects[index].1
    }

    /// Adds the objects last, each with the other keys of the same flag's JSON, if that was given too.
    fn finish_objects(&mut self) {
        for (known, mut object) in std::mem::take(&mut self.objects) {
            let whole = self.flags.iter().rfind(|flag| flag.known.name == known.name);
            let whole = whole.and_then(|flag| serde_json::from_str(flag.values.first()?.to_str()?).ok());
            dotted::fill(&mut object, whole.unwrap_or_default());
            self.flags.push(Flag { known, values: vec![object.to_string().into()] });
        }
    }

    /// Puts the flags of `--config` first, without those that the command line has too.
    fn add_config_file(&mut self) {
        let is_config = |flag: &&Flag| flag.known.name == "config";
        let paths: Vec<_> = self.flags.iter().filter(is_config).flat_map(|flag| &flag.values).collect();
        let fields = match paths[..] {
            [] => return,
            [path] => config_file::read(Path::new(path)),
            _ => Err("only one file can be given".into()),
        };
        let mut file = Line::new(self.command);
        match fields {
            Ok(fields) => fields.into_iter().for_each(|(key, value)| file.add_field(&key, value)),
            Err(reason) => file.mistakes.push(reason),
        }
        if file.flags.iter().any(|flag| is_config(&flag)) {
            file.mistakes.push("a file cannot name another".into());
        }
        file.finish_objects();
        self.mistakes.extend(file.mistakes.iter().map(|mistake| format!("--config: {mistake}")));
        let has_model = !self.others.is_empty();
        let is_replaced =
            |name: &str| (name == "model" && has_model) || self.flags.iter().any(|flag| flag.known.name == name);
        file.flags.retain(|flag| !is_replaced(&flag.known.name));
        self.flags.splice(..0, file.flags);
    }
}
