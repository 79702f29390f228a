//! The one internal request, and its output as text. Nothing here knows a wire format.

use std::sync::Arc;

use flowrig_engine::Generation;
use flowrig_scheduler::{Event, Finish, Request, Sampling, Token};
use flowrig_text::{OutputText, Stops};

use crate::{ApiError, Prompt, ServedModel};

/// Over all choices of one job. They bound the memory that one request can take.
const MAX_PROMPT_TOKENS: usize = 1 << 23;
const MAX_LOGPROB_ENTRIES: usize = 1 << 22;

pub struct Job {
    pub(crate) prompts: Vec<Prompt>,
    pub(crate) choices_per_prompt: usize,
    pub(crate) sampling: Sampling,
    /// The caller's own number, which must fit.
    pub(crate) max_tokens: Option<usize>,
    /// Applies otherwise, as far as there is room.
    pub(crate) default_max_tokens: usize,
    pub(crate) stops: Arc<Stops>,
    pub(crate) stop_tokens: Vec<u32>,
    pub(crate) ignore_end_tokens: bool,
    pub(crate) skip_special_tokens: bool,
    pub(crate) logprobs: Option<usize>,
    /// Whether each choice begins with its prompt.
    pub(crate) echo: bool,
    pub(crate) cache_salt: String,
}

impl Job {
    /// With the model's own settings, and a random seed.
    pub fn new(model: &ServedModel, prompts: Vec<Prompt>) -> Self {
        Self {
            prompts,
            choices_per_prompt: 1,
            sampling: Sampling { seed: rand::random(), ..model.defaults.sampling },
            max_tokens: None,
            default_max_tokens: model.defaults.max_tokens.unwrap_or(usize::MAX),
            stops: Arc::default(),
            stop_tokens: Vec::new(),
            ignore_end_tokens: false,
            skip_special_tokens: true,
            logprobs: None,
            echo: false,
            cache_salt: String::new(),
        }
    }

    pub fn start(self, model: &Arc<ServedModel>) -> Result<Output, ApiError> {
        let limits = model.engine.limits();
        let end_tokens = if self.ignore_end_tokens { &[][..] } else { &model.defaults.end_tokens };
        let (mut requests, mut prompt_tokens, mut entries) = (Vec::new(), 0, 0);
        for prompt in &self.prompts {
            let room = limits.max_sequence_len().saturating_sub(prompt.tokens.len()).max(1);
            let request = Request {
                prompt: prompt.tokens.clone(),
                max_tokens: self.max_tokens.unwrap_or(self.default_max_tokens.min(room)),
                stop_tokens: [end_tokens, &self.stop_tokens].concat(),
                logprobs: self.logprobs,
                prompt_logprobs: self.logprobs.filter(|_| self.echo),
                cache_salt: self.cache_salt.clone(),
                ..Request::default()
            };
            // Before it is copied for each choice.
            limits.check(&request)?;
            let scored = request.max_tokens + if self.echo { prompt.tokens.len() } else { 0 };
            prompt_tokens += self.choices_per_prompt * prompt.tokens.len();
            entries += self.choices_per_prompt * scored * self.logprobs.map_or(0, |top| top + 1);
            if prompt_tokens > MAX_PROMPT_TOKENS {
                return Err(ApiError::bad_field(
                    "n",
                    format!("times the prompt tokens is above {MAX_PROMPT_TOKENS}; split the request"),
                ));
            }
            if entries > MAX_LOGPROB_ENTRIES {
                let problem = format!("could have over {MAX_LOGPROB_ENTRIES} entries; lower it, `max_tokens` or `n`");
                return Err(ApiError::bad_field("logprobs", problem));
            }
            let sampling = |choice| Arc::new(Sampling { choice, ..self.sampling });
            requests.extend(
                (0..self.choices_per_prompt as u32)
                    .map(|choice| Request { sampling: sampling(choice), ..request.clone() }),
            );
        }
        let choice =
            |_| Choice { text: OutputText::new(Arc::clone(&self.stops)), scored: Vec::new(), output_tokens: 0 };
        Ok(Output {
            choices: (0..requests.len()).map(choice).collect(),
            generation: model.engine.submit(requests)?,
            usage: Usage { prompt: self.prompts.iter().map(|prompt| prompt.tokens.len()).sum(), ..Usage::default() },
            model: Arc::clone(model),
            job: self,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    /// One of the model's own end tokens.
    EndToken,
    StopToken(u32),
    StopString(String),
    Length,
}

/// What one choice has gained. A whole choice is the sum of its deltas.
#[derive(Debug, Default)]
pub struct Delta {
    pub text: String,
    /// Set in a choice's last delta.
    pub ending: Option<Ending>,
    pub(crate) choice: usize,
    pub(crate) is_first: bool,
    /// The prompt's tokens, in the first delta of a job that echoes.
    pub(crate) echoed: Vec<Token>,
    pub(crate) tokens: Vec<Token>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub output: usize,
}

struct Choice {
    text: OutputText,
    scored: Vec<Token>,
    output_tokens: usize,
}

/// A running job, which is cancelled when this is dropped.
pub struct Output {
    model: Arc<ServedModel>,
    job: Job,
    generation: Generation,
    choices: Vec<Choice>,
    usage: Usage,
}

impl Output {
    pub(crate) fn usage(&self) -> Usage {
        self.usage
    }

    pub(crate) fn choice_count(&self) -> usize {
        self.choices.len()
    }

    pub(crate) fn prompt(&self, choice: usize) -> &Prompt {
        &self.job.prompts[choice / self.job.choices_per_prompt]
    }

    /// One delta for each output token. `None` when every choice has ended.
    pub async fn next(&mut self) -> Result<Option<Delta>, ApiError> {
        while let Some((choice, event)) = self.generation.next().await? {
            match event {
                // A prompt is counted once, however many choices it has.
                Event::Started { cached_tokens } if choice % self.job.choices_per_prompt == 0 => {
                    self.usage.cached += cached_tokens;
                }
                Event::Started { .. } => {}
                Event::Scored(token) => self.choices[choice].scored.push(token),
                Event::Sampled(token, finish) => return Ok(Some(self.delta(choice, Some(token), finish))),
                Event::Finished(Finish::NotFinite) => {
                    return Err(ApiError::internal("The model's output is not finite. Its weights may be damaged."));
                }
                Event::Finished(finish) => return Ok(Some(self.delta(choice, None, Some(finish)))),
            }
        }
        Ok(None)
    }

    /// Each choice whole, in order.
    pub(crate) async fn collect(&mut self) -> Result<Vec<Delta>, ApiError> {
        let mut choices: Vec<Delta> = self.choices.iter().map(|_| Delta::default()).collect();
        while let Some(delta) = self.next().await? {
            let whole = &mut choices[delta.choice];
            if delta.is_first {
                *whole = delta;
            } else {
                whole.text += &delta.text;
                whole.tokens.extend(delta.tokens);
                whole.ending = delta.ending;
            }
        }
        Ok(choices)
    }

    fn delta(&mut self, index: usize, token: Option<Token>, finish: Option<Finish>) -> Delta {
        let (job, tokenizer, choice) = (&self.job, &self.model.tokenizer, &mut self.choices[index]);
        let id = token.as_ref().map(|token| token.id);
        let stop_token = id.filter(|_| finish == Some(Finish::StopToken));
        let is_shown = |&id: &u32| {
            (stop_token.is_none() || job.stops.keep) && !(job.skip_special_tokens && tokenizer.is_special(id))
        };
        let (text, stop) =
            choice.text.push(id.filter(is_shown).map_or(&[], |id| tokenizer.bytes(id)), finish.is_some());
        let ending = match (stop, stop_token) {
            (Some(stop), _) => Some(Ending::StopString(stop.into())),
            (None, Some(id)) if job.stop_tokens.contains(&id) => Some(Ending::StopToken(id)),
            (None, Some(_)) => Some(Ending::EndToken),
            (None, None) => finish.map(|_| Ending::Length),
        };
        if ending.is_some() {
            self.generation.cancel(index);
        }
        let is_first = choice.output_tokens == 0;
        let mut delta =
            Delta { text, ending, choice: index, is_first, echoed: Vec::new(), tokens: Vec::from_iter(token) };
        choice.output_tokens += delta.tokens.len();
        self.usage.output += delta.tokens.len();
        if is_first && job.echo {
            self.echo(&mut delta);
        }
        delta
    }

    fn echo(&mut self, delta: &mut Delta) {
        let scored = std::mem::take(&mut self.choices[delta.choice].scored);
        let Prompt { tokens, text } = self.prompt(delta.choice);
        delta.text.insert_str(0, &text.clone().unwrap_or_else(|| self.model.tokenizer.decode(tokens)));
        let unscored = &tokens[..tokens.len() - scored.len()];
        delta.echoed = unscored.iter().map(|&id| Token { id, logprobs: None }).chain(scored).collect();
    }
}
