//! A model's chat template, rendered as Transformers renders it.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};

const NAME: &str = "chat template";
/// Instructions for one rendering: enough for thousands of messages, and under a second.
const FUEL: u64 = 10_000_000;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TemplateError(#[from] Error);

pub struct ChatTemplate {
    environment: Environment<'static>,
    knows_developer_role: bool,
}

impl ChatTemplate {
    /// `special_tokens` become variables, such as `bos_token`.
    pub fn new(source: &str, special_tokens: &Map<String, Value>) -> Result<Self, TemplateError> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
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
        Ok(Self { environment, knows_developer_role: source.contains("developer") })
    }

    /// `variables` holds `add_generation_prompt`, and whatever else the template should see.
    pub fn render(&self, mut messages: Vec<Value>, mut variables: Map<String, Value>) -> Result<String, TemplateError> {
        // OpenAI's newer name for the system role.
        for role in messages.iter_mut().filter_map(|message| message.get_mut("role")) {
            if *role == "developer" && !self.knows_developer_role {
                *role = "system".into();
            }
        }
        variables.insert("messages".into(), messages.into());
        for name in ["tools", "documents"] {
            variables.entry(name).or_insert(Value::Null);
        }
        Ok(self.environment.get_template(NAME)?.render(Serde(&variables))?)
    }
}

/// `{% generation %}` marks text for training. As a `with` block it keeps its effect on white space, and no other.
fn without_generation_tags(source: &str) -> String {
    let replace = |part: &str| match part.split_once("%}") {
        Some((tag, rest)) if ["generation", "endgeneration"].contains(&tag.trim_matches(['-', '+']).trim()) => {
            format!("{}%}}{rest}", tag.replace("generation", "with"))
        }
        _ => part.into(),
    };
    source.split("{%").map(replace).collect::<Vec<_>>().join("{%")
}

/// A template of a `tokenizer_config.json`, which holds the one named "default", or a list of named ones.
pub fn template_in_config<'a>(config: &'a Value, name: &str) -> Option<&'a str> {
    match &config["chat_template"] {
        Value::Array(named) => named.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
        template => template.as_str().filter(|_| name == "default"),
    }
}

/// The `*_token` entries of a `tokenizer_config.json` or `special_tokens_map.json`, as strings.
pub fn special_tokens(config: &Value) -> Map<String, Value> {
    let entries = config.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
    entries
        .filter_map(|(name, token)| Some((name.clone(), token.get("content").unwrap_or(token).as_str()?.into())))
        .collect()
}
