//! The one internal request, which every API's body is read into, and its translation into the engine's requests.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use flowrig_engine::Guide;
use flowrig_protocol::cluster::Mark;
use flowrig_protocol::{ApiError, Lineage};
use flowrig_scheduler::{BannedRuns, Claim, Mask, Request, Sampling, Transfer};
use flowrig_text::{Calls, Constraint, Matcher, Shape, Stops, Syntax};

use crate::error::{bad_marks, from_refusal};
use crate::model::Prompt;
use crate::pictures::UnplacedPictures;
use crate::repetition::Repetition;
use crate::split::import::PrefillPeer;
use crate::thinking::Budget;
use crate::{ChatSampling, ServedModel};

/// These limits are over all choices of one job. They bound the memory that one request can take.
pub(crate) const MAX_PROMPT_TOKENS: usize = 1 << 23;
const MAX_LOGPROB_ENTRIES: usize = 1 << 22;
/// This limits the entries of `logit_bias` over all choices, since every step applies them all and sends them to any
/// GPU.
const MAX_BIAS_ENTRIES: usize = 1 << 18;
const MAX_GRAMMAR_BYTES: usize = 512 << 20;

#[derive(Default)]
pub struct Job {
    pub(crate) prompts: Vec<Prompt>,
    /// Until these have been placed, a chat's one prompt has only a token for each of them.
    pub(crate) pictures: Option<Box<UnplacedPictures>>,
    pub(crate) choices_per_prompt: usize,
    pub(crate) sampling: Sampling,
    pub(crate) seed: Option<u64>,
    /// This is the request's own limit, which must fit in the context.
    pub(crate) max_tokens: Option<usize>,
    /// This applies to a request without `max_tokens`, as far as the context has room.
    pub(crate) default_max_tokens: usize,
    pub(crate) min_tokens: usize,
    /// These are the tokens of the request's `bad_words`.
    pub(crate) banned_runs: Arc<BannedRuns>,
    pub(crate) stops: Arc<Stops>,
    pub(crate) stop_tokens: Vec<u32>,
    pub(crate) repetition: Option<Repetition>,
    pub(crate) thinking_budget: Option<Budget>,
    pub(crate) ignore_end_tokens: bool,
    pub(crate) skip_special_tokens: bool,
    /// Each output token gets its logprob and this many alternatives.
    pub(crate) logprobs: Option<usize>,
    /// If there are any, output tokens get these as their alternatives instead of the likeliest.
    pub(crate) logprob_ids: Arc<[u32]>,
    pub(crate) prompt_logprobs: Option<usize>,
    /// If this is set, each choice begins with its prompt.
    pub(crate) echo: bool,
    pub(crate) cache_salt: String,
    /// This is where the last turn of a chat's one prompt begins, as [`Request::turn_start`] explains.
    pub(crate) turn_start: usize,
    pub(crate) priority: i64,
    /// This says how the model writes thoughts and calls, and which tools it may call.
    pub(crate) syntax: Arc<Syntax>,
    /// If this is set, a grammar forces a tool call.
    pub(crate) must_call: bool,
    /// If this is set, a grammar keeps the model from calling any tool.
    pub(crate) must_answer: bool,
    /// If this is set, the prompt shows some tools that a grammar must keep the model from calling.
    pub(crate) has_forbidden_tools: bool,
    /// This is the structured output that was asked for, with the name of the field that did so.
    pub(crate) constraint: Option<(&'static str, Constraint)>,
    /// This estimates the memory of the job's tools and settings, here and in the reply's writer.
    pub(crate) settings_bytes: usize,
    pub(crate) origin: Origin,
}

/// The parts of a job that come from a router or from the store of responses, and not from the request's body.
#[derive(Default)]
pub(crate) struct Origin {
    /// A router fixes the reply's id and time, so that they are the same on every worker.
    pub id_and_created: Option<(u128, u64)>,
    /// These hold the tokens that other workers have already given to the reply.
    pub marks: Vec<Mark>,
    /// This is the digest of the pictures that the reply was begun with, here or on another worker.
    pub pictures_digest: Option<u64>,
    pub prefill_peer: Option<PrefillPeer>,
    pub lineage: Lineage,
}

/// A job as the engine takes it: one request for each choice, and the guide that masks their tokens.
pub(crate) struct Submission {
    pub requests: Vec<Request>,
    pub guide: Option<Arc<dyn Guide>>,
    /// This estimates the most memory that the job holds, apart from its output.
    pub bytes: usize,
}

impl Job {
    /// Returns a job with the model's default settings.
    pub(crate) fn new(model: &ServedModel, prompts: Vec<Prompt>) -> Self {
        Self {
            prompts,
            choices_per_prompt: 1,
            sampling: model.defaults.sampling.clone(),
            default_max_tokens: model.defaults.max_tokens.unwrap_or(usize::MAX),
            banned_runs: Arc::new(model.suppressed_runs().collect()),
            skip_special_tokens: true,
            ..Self::default()
        }
    }

    /// Gives the job the model's [`ChatSampling`], if it has any.
    pub fn with_chat_sampling(mut self, model: &ServedModel) -> Self {
        if let Some(ChatSampling { temperature, top_p, top_k }) = model.chat_sampling {
            self.sampling = Sampling { temperature: temperature as f32, top_p: top_p as f32, top_k, ..self.sampling };
        }
        self
    }

    pub(crate) fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|prompt| prompt.tokens.len()).sum()
    }

    /// Checks all that starting the job would, short of decoding its pictures. Returns its prompt tokens, and the most
    /// output tokens that it could have.
    pub fn check(mut self, model: &ServedModel) -> Result<(usize, usize), ApiError> {
        self.place_pictures(model)?;
        let requests = self.prepare(model, 0, Claim::default(), &AtomicBool::new(false))?.requests;
        Ok((self.prompt_tokens(), requests.iter().map(|request| request.max_tokens).sum()))
    }

    /// Checks the limits and compiles the grammar. `seed` applies unless the job has its own.
    pub(crate) fn prepare(
        &self,
        model: &ServedModel,
        seed: u64,
        claim: Claim,
        is_cancelled: &AtomicBool,
    ) -> Result<Submission, ApiError> {
        if self.choices_per_prompt * self.prompt_tokens() > MAX_PROMPT_TOKENS {
            let problem = format!("times the prompt tokens is above {MAX_PROMPT_TOKENS}; split the request");
            return Err(ApiError::bad_field("n", problem));
        }
        if self.prompts.len() * self.choices_per_prompt * self.sampling.logit_bias.len() > MAX_BIAS_ENTRIES {
            let problem = format!("has over {MAX_BIAS_ENTRIES} entries over all choices; split the request");
            return Err(ApiError::bad_field("logit_bias", problem));
        }
        let shape = self.shape();
        // A grammar allows nothing after its end token, so `ignore_eos` does not apply with one.
        let end_tokens = if self.ignore_end_tokens && shape.is_none() { &[][..] } else { &model.defaults.end_tokens };
        let prompt_logprobs = self.prompt_logprobs.max(self.logprobs.filter(|_| self.echo));
        let mut requests = Vec::new();
        let mut entries = 0;
        for prompt in &self.prompts {
            let room = model.limits.max_sequence_len().saturating_sub(prompt.tokens.len()).max(1);
            let max_tokens = self.max_tokens.unwrap_or(self.default_max_tokens.min(room));
            let request = Request {
                prompt: prompt.tokens.clone(),
                crops: Vec::new(),
                pooling: None,
                generated: Vec::new(),
                max_tokens: max_tokens.min(model.defaults.max_tokens_cap.unwrap_or(usize::MAX)),
                stop_tokens: [end_tokens, &self.stop_tokens].concat(),
                min_tokens: self.min_tokens,
                banned_runs: Arc::clone(&self.banned_runs),
                sampling: Arc::default(),
                logprobs: self.logprobs.map(|top| if self.logprob_ids.is_empty() { top } else { 0 }),
                logprob_ids: Arc::clone(&self.logprob_ids),
                prompt_logprobs,
                cache_salt: self.cache_salt.clone(),
                turn_start: self.turn_start,
                may_retract: false,
                claim,
                transfer: Transfer::None,
            };
            model.limits.check(&request).map_err(from_refusal)?;
            if self.min_tokens > request.max_tokens {
                let problem = format!("must be at most `max_tokens`, which is {}", request.max_tokens);
                return Err(ApiError::bad_field("min_tokens", problem));
            }
            let count = |tokens: usize, top: Option<usize>| tokens * top.map_or(0, |top| top + 1);
            entries += count(request.max_tokens, request.logprobs.map(|top| top + self.logprob_ids.len()));
            entries += count(prompt.tokens.len(), prompt_logprobs);
            if self.choices_per_prompt * entries > MAX_LOGPROB_ENTRIES {
                let problem = format!("could have over {MAX_LOGPROB_ENTRIES} entries; lower it, `max_tokens` or `n`");
                return Err(ApiError::bad_field("logprobs", problem));
            }
            for (choice, request) in (0..).zip(std::iter::repeat_n(request, self.choices_per_prompt)) {
                let sampling = Arc::new(Sampling { seed: self.seed.unwrap_or(seed), choice, ..self.sampling.clone() });
                let claim = Claim { sibling: requests.len() as u32, ..claim };
                requests.push(Request { sampling, claim, ..request });
            }
        }
        self.apply_origin(model, &mut requests)?;
        let matcher = shape.map(|shape| self.compile(model, shape, is_cancelled)).transpose()?;
        let grammar_bytes = matcher.as_ref().map_or(0, |matcher| requests.len() * matcher.memory_bytes());
        if grammar_bytes > MAX_GRAMMAR_BYTES {
            return Err(ApiError::bad_field("n", "is too large for a grammar of this size; split the request"));
        }
        let texts = self.prompts.iter().filter_map(|prompt| prompt.text.as_ref()).map(String::len).sum::<usize>();
        let bytes = self.settings_bytes
            + grammar_bytes
            + texts
            + size_of_val(&self.origin.marks[..])
            + (self.choices_per_prompt + 1) * size_of::<u32>() * self.prompt_tokens();
        let grammar = matcher.map(|matcher| Arc::new(Grammar(matcher)) as _);
        let can_run_out = |budget: &&Budget| requests.iter().any(|request| request.max_tokens > budget.tokens);
        let guide = match self.thinking_budget.as_ref().filter(can_run_out) {
            Some(budget) => budget.enforce(model, &self.sampling, self.skip_special_tokens, grammar)?,
            None => grammar,
        };
        Ok(Submission { requests, guide, bytes })
    }

    /// Makes each request go on from where another worker has left it, and take its KV from the prefill worker.
    fn apply_origin(&self, model: &ServedModel, requests: &mut [Request]) -> Result<(), ApiError> {
        for &Mark(choice, token, halt) in &self.origin.marks {
            let request = requests.get_mut(choice as usize).ok_or_else(bad_marks)?;
            request.generated.extend(token);
            // The prompt's logprobs have already gone out with the choice's first delta.
            request.prompt_logprobs = None;
            if halt.is_some() {
                request.max_tokens = 0;
            }
        }
        for request in requests {
            if !request.generated.is_empty() {
                model.limits.check(request).map_err(from_refusal)?;
            }
            if let Some(peer) = &self.origin.prefill_peer {
                request.transfer = peer.transfer(request.prompt.len() + request.generated.len());
            }
        }
        Ok(())
    }

    pub(crate) fn has_grammar(&self) -> bool {
        self.shape().is_some()
    }

    /// Returns what a grammar must enforce on the reply, or `None` if the model may write anything.
    fn shape(&self) -> Option<Shape<'_>> {
        let Syntax { thought, format, ref tools, max_calls } = *self.syntax;
        let answer = self.constraint.as_ref().map(|(_, constraint)| constraint).filter(|_| !self.must_call);
        // A JSON constraint applies to the final answer, so tool calls stay allowed. Any other applies to the whole
        // reply.
        let has_calls = match answer {
            Some(answer) => matches!(answer, Constraint::Json(_)) && !tools.is_empty(),
            None if tools.is_empty() => false,
            None => self.must_call || self.has_forbidden_tools || tools.iter().any(|tool| tool.is_strict),
        };
        let calls = has_calls.then_some(Calls { tools, max_calls, are_required: self.must_call });
        (has_calls || answer.is_some() || self.must_answer).then_some(Shape { thought, format, answer, calls })
    }

    fn compile(&self, model: &ServedModel, shape: Shape, is_cancelled: &AtomicBool) -> Result<Matcher, ApiError> {
        let field = self.constraint.as_ref().filter(|_| shape.answer.is_some()).map_or("tools", |(field, _)| field);
        if self.sampling.allowed.is_some() {
            return Err(ApiError::bad_field("allowed_token_ids", format!("cannot be combined with `{field}`")));
        }
        let matcher = model.grammars().and_then(|grammars| grammars.compile(&model.tokenizer, shape, is_cancelled));
        matcher.map_err(|reason| ApiError::bad_field(field, format!("cannot be enforced: {reason}")))
    }
}

/// Lets the engine take its masks from a compiled grammar.
struct Grammar(Matcher);

impl Guide for Grammar {
    fn fork(&self) -> Box<dyn Guide> {
        Box::new(Self(self.0.fork()))
    }

    fn advance(&mut self, tokens: &[u32]) -> Result<Mask, String> {
        self.0.advance(tokens).map(Mask)
    }
}
