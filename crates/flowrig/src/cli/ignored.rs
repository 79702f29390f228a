//! vLLM's flags for things that flowrig does not have. One that would change the results is refused by name.

use anyhow::{Result, bail};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

#[derive(Clone, Copy)]
enum Kind {
    /// The flag takes no value and is ignored. It also has a form that begins with `no-`.
    Switch,
    /// The flag takes any value and is ignored.
    Value,
    /// Only these values are accepted, for this reason.
    Only(&'static [&'static str], &'static str),
    /// The flag is an error, for this reason.
    Refused(&'static str),
}

const NO_LORA: Kind = Kind::Refused("LoRA adapters are not supported; merge the adapter into the model");

/// Each entry has a flag's name, its alias or an empty string, and what is done with it.
const FLAGS: &[(&str, &str, Kind)] = &[
    ("async-scheduling", "", Kind::Switch),
    ("attention-backend", "", Kind::Value),
    ("compilation-config", "cc", Kind::Value),
    ("config", "", Kind::Refused("a file of flags is not read; put them on the command line")),
    ("data-parallel-size", "dp", Kind::Only(&["1"], "a server runs one copy of its model")),
    ("disable-custom-all-reduce", "", Kind::Switch),
    ("disable-log-requests", "", Kind::Switch),
    ("disable-log-stats", "", Kind::Switch),
    ("disable-uvicorn-access-log", "", Kind::Switch),
    ("distributed-executor-backend", "", Kind::Value),
    ("download-dir", "", Kind::Refused("set HF_HUB_CACHE instead")),
    ("enable-chunked-prefill", "", Kind::Switch),
    ("enable-log-requests", "", Kind::Switch),
    ("enable-lora", "", NO_LORA),
    ("enable-prompt-tokens-details", "", Kind::Switch),
    ("enable-tokenizer-info-endpoint", "", Kind::Switch),
    ("enforce-eager", "", Kind::Switch),
    ("guided-decoding-backend", "", Kind::Value),
    ("lora-modules", "", NO_LORA),
    ("mm-encoder-attn-backend", "", Kind::Value),
    ("mm-encoder-tp-mode", "", Kind::Value),
    ("mm-processor-cache-gb", "", Kind::Value),
    ("mm-processor-cache-type", "", Kind::Value),
    ("moe-backend", "", Kind::Value),
    ("reasoning-parser-plugin", "", Kind::Value),
    ("skip-mm-profiling", "", Kind::Switch),
    ("swap-space", "", Kind::Value),
    ("tokenizer", "", Kind::Refused("the tokenizer is the model's own, also in a GGUF file")),
    ("tokenizer-mode", "", Kind::Value),
    ("tool-parser-plugin", "tool-call-parser-plugin", Kind::Value),
    ("trust-remote-code", "", Kind::Switch),
    ("uvicorn-log-level", "", Kind::Value),
];

/// The flags that were given, each with its value.
pub struct IgnoredOptions(Vec<(&'static str, Kind, String)>);

impl IgnoredOptions {
    /// Logs each flag that has no effect, and fails at the first that is refused.
    pub fn check(&self) -> Result<()> {
        for (name, kind, value) in &self.0 {
            match kind {
                Kind::Refused(reason) => bail!("--{name}: {reason}"),
                Kind::Only(values, reason) if !values.contains(&value.as_str()) => {
                    bail!("--{name} is {value:?}, but {reason}; use {}", values.join(" or "))
                }
                _ => tracing::info!("--{name} has no effect"),
            }
        }
        Ok(())
    }
}

impl Args for IgnoredOptions {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.iter().map(|&(name, alias, kind)| {
            let flag = Arg::new(name).long(name).hide(true).aliases(Some(alias).filter(|alias| !alias.is_empty()));
            match kind {
                Kind::Switch => flag.alias(format!("no-{name}")).num_args(0).default_missing_value(""),
                Kind::Refused(_) => flag.num_args(0..).default_missing_value(""),
                Kind::Value | Kind::Only(..) => flag,
            }
            .short((name == "compilation-config").then_some('O'))
            .action(ArgAction::Set)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for IgnoredOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |&(name, _, kind): &(_, _, _)| Some((name, kind, matches.get_one::<String>(name)?.clone()));
        Ok(Self(FLAGS.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|options| *self = options)
    }
}
