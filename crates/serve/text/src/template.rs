//! Renders a model's Jinja chat template as Transformers does, but with limits on the time and memory that it takes.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, escape_formatter};
use serde_json::{Map, Value};

const NAME: &str = "chat template";
/// The renderings of one request may run this many instructions, which takes up to a second and is enough for thousands
/// of messages. Bytes that are copied or searched count too.
pub(crate) const FUEL: u64 = 10_000_000;
/// Messages are limited too, since minijinja charges no fuel for skipping into a slice, which some templates do often.
const MAX_MESSAGES: usize = 10_000;
/// Output stays in memory, so it is charged more fuel than minijinja would take. That bounds what macros can gather.
const OUTPUT_BYTES_PER_FUEL: usize = 8;
/// A prompt, or any piece of one, is no longer than a request's body may be.
pub(crate) const MAX_PROMPT_BYTES: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum TemplateError {
    #[error("the conversation is too large for it; send fewer or shorter messages and tools")]
    TooCostly,
    #[error("it takes at most {MAX_MESSAGES} messages")]
    TooManyMessages,
    #[error("{0}")]
    Failed(Error),
}

impl From<Error> for TemplateError {
    fn from(error: Error) -> Self {
        if error.kind() == ErrorKind::OutOfFuel { Self::TooCostly } else { Self::Failed(error) }
    }
}

pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    /// Compiles a template. Each of the `special_tokens`, such as `bos_token`, becomes a variable.
    pub fn new(source: &str, special_tokens: &Map<String, Value>) -> Result<Self, TemplateError> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_formatter(|output, state, value| {
            state.consume_fuel((value.as_str().map_or(0, str::len) / OUTPUT_BYTES_PER_FUEL) as u64)?;
            if value.is_number() && !value.is_integer() {
                return Ok(output.write_str(&crate::tojson::python_float(value.clone().try_into()?))?);
            }
            escape_formatter(output, state, value)
        });
        // In debug mode, an error holds on to a copy of the variables that the template refers to.
        environment.set_debug(false);
        crate::python::imitate(&mut environment);
        environment.add_function("raise_exception", |message: String| -> Result<String, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now())
                .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), Serde(token));
        }
        // Jinja reads every line ending as a line feed.
        environment
            .add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n")))?;
        Ok(Self { environment })
    }

    /// Renders `messages`. `variables` holds `add_generation_prompt`, and whatever else the template should see.
    pub fn render(&self, messages: Vec<Value>, variables: Map<String, Value>) -> Result<String, TemplateError> {
        self.render_with_fuel(messages, variables, &mut { FUEL })
    }

    /// Like [`Self::render`], but subtracts the instructions that it runs from `fuel`, and fails if that runs out.
    pub(crate) fn render_with_fuel(
        &self,
        messages: Vec<Value>,
        mut variables: Map<String, Value>,
        fuel: &mut u64,
    ) -> Result<String, TemplateError> {
        if messages.len() > MAX_MESSAGES {
            return Err(TemplateError::TooManyMessages);
        }
        variables.insert("messages".into(), messages.into());
        for name in ["tools", "documents"] {
            variables.entry(name).or_insert(Value::Null);
        }
        let context = minijinja::Value::from(Serde(variables));
        // The clone is cheap, because it shares the compiled template.
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(*fuel));
        let rendering = environment.get_template(NAME)?.render_captured(context)?;
        *fuel = rendering.state().fuel_levels().map_or(0, |(_, remaining)| remaining);
        let text = rendering.into_output();
        if text.len() > MAX_PROMPT_BYTES { Err(TemplateError::TooCostly) } else { Ok(text) }
    }
}

/// Replaces `{% generation %}`, which marks text for training, with `{% with %}`, which only affects white space.
fn without_generation_tags(source: &str) -> String {
    let replace = |part: &str| match part.split_once("%}") {
        Some((tag, rest)) if ["generation", "endgeneration"].contains(&tag.trim_matches(['-', '+']).trim()) => {
            format!("{}%}}{rest}", tag.replace("generation", "with"))
        }
        _ => part.into(),
    };
    source.split("{%").map(replace).collect::<Vec<_>>().join("{%")
}

/// Returns the template `name` of a `tokenizer_config.json`, which holds a list of named ones or only the "default".
pub fn template_in_config<'a>(config: &'a Value, name: &str) -> Option<&'a str> {
    match &config["chat_template"] {
        Value::Array(named) => named.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
        template => template.as_str().filter(|_| name == "default"),
    }
}

/// Returns the `*_token` entries of a `tokenizer_config.json` or `special_tokens_map.json`, as strings.
pub fn special_tokens(config: &Value) -> Map<String, Value> {
    let entries = config.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
    entries
        .filter_map(|(name, token)| Some((name.clone(), token.get("content").unwrap_or(token).as_str()?.into())))
        .collect()
}
