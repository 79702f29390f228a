//! The flags for models that embed, rerank or classify.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use flowrig_runtime::settings::{Convert, PoolingSettings, PoolingType, Runner};
use serde_json::{Value, json};

use super::values::parse_object;

#[derive(Args)]
#[command(next_help_heading = "Embeddings and reranking")]
pub struct PoolingOptions {
    /// Whether the model generates text, or pools each prompt into an embedding or a score
    #[arg(long, alias = "task", default_value = "auto")]
    runner: RunnerName,
    /// What a model that was published for generating text is made into
    #[arg(long, value_name = "TASK", default_value = "auto")]
    convert: ConvertName,
    /// Changes how the model pools: pooling_type (CLS, MEAN or LAST), use_activation, dimensions, logit_mean and
    /// logit_sigma
    #[arg(long, value_name = "JSON", alias = "override-pooler-config", value_parser = parse_pooler_config)]
    pooler_config: Option<PoolingSettings>,
    /// Read the token ids in requests as OpenAI's, which LangChain sends by default; FILE is cl100k_base.tiktoken
    #[arg(long, value_name = "FILE")]
    tiktoken_vocabulary: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum RunnerName {
    /// What the model's files say
    Auto,
    Generate,
    Pooling,
    // These are values of `--task`, which older versions of vLLM have in place of both flags.
    #[value(hide = true, alias = "embedding")]
    Embed,
    #[value(hide = true)]
    Classify,
    #[value(hide = true)]
    Score,
}

#[derive(Clone, Copy, ValueEnum)]
enum ConvertName {
    Auto,
    None,
    Embed,
    Classify,
}

impl PoolingOptions {
    pub fn settings(&self) -> PoolingSettings {
        let config = self.pooler_config.clone().unwrap_or_default();
        let convert = match (self.convert, self.runner) {
            (ConvertName::Embed, _) | (ConvertName::Auto, RunnerName::Embed) => Convert::Embed,
            (ConvertName::Classify, _) | (ConvertName::Auto, RunnerName::Classify) => Convert::Classify,
            (ConvertName::None, _) => Convert::None,
            (ConvertName::Auto, _) => config.convert,
        };
        let runner = match self.runner {
            RunnerName::Auto if matches!(convert, Convert::Auto | Convert::None) => Runner::Auto,
            RunnerName::Generate => Runner::Generate,
            _ => Runner::Pooling,
        };
        PoolingSettings { runner, convert, tiktoken_vocabulary: self.tiktoken_vocabulary.clone(), ..config }
    }

    /// Returns each flag's name with the value that a batch's output is pinned to, which is null for a default. Files
    /// that users keep depend on these values.
    pub fn pinned(&self) -> [(&'static str, Value); 4] {
        let PoolingSettings {
            runner, convert, pooling_type, use_activation, dimensions, logit_mean, logit_sigma, ..
        } = self.settings();
        let convert = match convert {
            Convert::Auto | Convert::None => None,
            Convert::Embed => Some("embed"),
            Convert::Classify => Some("classify"),
        };
        let pooling_type = pooling_type.map(|pooling_type| match pooling_type {
            PoolingType::Cls => "CLS",
            PoolingType::Mean => "MEAN",
            PoolingType::Last => "LAST",
        });
        let config = json!([pooling_type, use_activation, dimensions, logit_mean, logit_sigma]);
        [
            ("runner", (runner == Runner::Pooling).then_some("pooling").into()),
            ("convert", convert.into()),
            ("pooler_config", self.pooler_config.as_ref().map(|_| config).into()),
            ("tiktoken_vocabulary", self.tiktoken_vocabulary.as_ref().map(|_| true).into()),
        ]
    }
}

fn parse_pooler_config(text: &str) -> Result<PoolingSettings, String> {
    let mut settings = PoolingSettings::default();
    for (key, value) in parse_object(text)?.iter().filter(|(_, value)| !value.is_null()) {
        let wrong = |expected: &str| format!("`{key}` is {value}, but it must be {expected}");
        let number = value.as_f64().map(|number| number as f32).filter(|number| number.is_finite());
        match key.as_str() {
            "pooling_type" | "seq_pooling_type" => {
                settings.pooling_type = Some(match value.as_str() {
                    Some("CLS") => PoolingType::Cls,
                    Some("MEAN") => PoolingType::Mean,
                    Some("LAST") => PoolingType::Last,
                    _ => return Err(wrong("CLS, MEAN or LAST")),
                });
            }
            "task" => {
                settings.convert = match value.as_str() {
                    Some("embed") => Convert::Embed,
                    Some("classify") => Convert::Classify,
                    _ => return Err(wrong("embed or classify")),
                };
            }
            "use_activation" | "normalize" => {
                settings.use_activation = Some(value.as_bool().ok_or_else(|| wrong("true or false"))?);
            }
            "dimensions" => settings.dimensions = Some(value.as_u64().ok_or_else(|| wrong("a count"))? as usize),
            "logit_mean" => settings.logit_mean = Some(number.ok_or_else(|| wrong("a number"))?),
            "logit_sigma" => {
                let sigma = number.filter(|&sigma| sigma != 0.0);
                settings.logit_sigma = Some(sigma.ok_or_else(|| wrong("a number other than 0"))?);
            }
            "enable_flash_late_interaction" => {}
            "enable_chunked_processing" if value == false => {}
            _ => return Err(format!("`{key}` is not supported")),
        }
    }
    Ok(settings)
}
