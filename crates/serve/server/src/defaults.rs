//! A model's default sampling settings. A request and `generation_config.json` name these alike, so one reader serves
//! both.

use flowrig_protocol::{ApiError, Fields};
use flowrig_scheduler::Sampling;
use serde::Serialize;
use serde_json::Value;

/// The settings for the fields that a request leaves out, and the most that it may ask for.
#[derive(Clone, Debug)]
pub struct GenerationDefaults {
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
    /// No reply is longer than this, whatever its request asks for.
    pub max_tokens_cap: Option<usize>,
    pub end_tokens: Vec<u32>,
    /// These tokens are never sampled.
    pub suppressed_tokens: Vec<u32>,
    /// A request may ask for this many alternatives beside each token.
    pub max_logprobs: usize,
    /// If this is set, logprobs spell their tokens as `token_id:N`.
    pub returns_tokens_as_ids: bool,
}

impl Default for GenerationDefaults {
    fn default() -> Self {
        Self {
            sampling: Sampling::default(),
            max_tokens: None,
            max_tokens_cap: None,
            end_tokens: Vec::new(),
            suppressed_tokens: Vec::new(),
            max_logprobs: Self::MAX_LOGPROBS,
            returns_tokens_as_ids: false,
        }
    }
}

impl GenerationDefaults {
    /// The default of `max_logprobs` is the limit of OpenAI's API.
    pub const MAX_LOGPROBS: usize = 20;

    pub fn from_config(config: &Value) -> Result<Self, ApiError> {
        let json = config.to_string();
        let fields = Fields::parse(json.as_bytes())?;
        Ok(Self {
            sampling: read_sampling(&fields, &Sampling::default())?,
            max_tokens: fields.count("max_new_tokens", 1..=usize::MAX)?,
            end_tokens: fields.list("eos_token_id")?,
            suppressed_tokens: fields.list("suppress_tokens")?,
            ..Self::default()
        })
    }
}

/// The settings with which the page and `flowrig chat` ask a model that names none. A reply that is drawn from the
/// whole vocabulary at temperature 1 soon derails. The API still does that by default, as vLLM's does.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ChatSampling {
    pub(crate) temperature: f64,
    pub(crate) top_p: f64,
    pub(crate) top_k: usize,
}

impl ChatSampling {
    /// Returns nothing if a generation config names a temperature or a cutoff, since such settings are tuned together.
    pub fn unless_named_in(config: &Value) -> Option<Self> {
        let names_none = ["temperature", "top_p", "top_k", "min_p"].iter().all(|name| config[name].is_null());
        names_none.then_some(Self { temperature: 0.6, top_p: 0.9, top_k: 20 })
    }
}

pub(crate) fn read_sampling(fields: &Fields, default: &Sampling) -> Result<Sampling, ApiError> {
    let temperature = fields.checked("temperature", "at least 0", |value| (0.0..=f32::MAX).contains(value))?;
    let top_k =
        fields.checked("top_k", "a whole number, or 0 or -1 for all", |&k: &f64| k.fract() == 0.0 && k >= -1.0)?;
    let top_p = fields.checked("top_p", "above 0 and at most 1", |&value: &f32| value > 0.0 && value <= 1.0)?;
    let repetition =
        fields.checked("repetition_penalty", "above 0", |&value: &f32| value > 0.0 && value.is_finite())?;
    Ok(Sampling {
        temperature: temperature.unwrap_or(default.temperature),
        top_k: top_k.map_or(default.top_k, |top_k| top_k as usize),
        top_p: top_p.unwrap_or(default.top_p),
        min_p: fields.within("min_p", 0.0..=1.0)?.unwrap_or(default.min_p),
        repetition_penalty: repetition.unwrap_or(default.repetition_penalty),
        presence_penalty: fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(default.presence_penalty),
        frequency_penalty: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(default.frequency_penalty),
        ..default.clone()
    })
}
