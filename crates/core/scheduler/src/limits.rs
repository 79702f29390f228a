//! The limits beyond which a request could never finish, and is refused on arrival.

use crate::Request;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub max_model_len: usize,
    /// The longest sequence that the KV cache holds.
    pub cache_tokens: usize,
    pub vocab_size: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("The prompt is empty.")]
    EmptyPrompt,
    #[error("Token id {token} is out of range: the model has {vocab_size} tokens.")]
    UnknownToken { token: u32, vocab_size: usize },
    // Clients recognise these two by their first words.
    #[error("This model's maximum context length is {limit} tokens, but the prompt has at least {prompt}. Shorten it.")]
    PromptLength { prompt: usize, limit: usize },
    #[error(
        "This model's maximum context length is {limit} tokens, but the request has {prompt} prompt tokens and needs \
         room for {output} more. Shorten the prompt or lower max_tokens."
    )]
    ContextLength { prompt: usize, output: usize, limit: usize },
    #[error(
        "The KV cache holds {limit} tokens, but the request has {prompt} prompt tokens and needs room for {output} \
         more. Shorten the request, or start the server with a larger --kv-cache-memory-bytes."
    )]
    CacheSize { prompt: usize, output: usize, limit: usize },
}

impl Limits {
    /// Returns the most tokens that a prompt and its output may have together.
    pub fn max_sequence_len(&self) -> usize {
        self.max_model_len.min(self.cache_tokens)
    }

    pub fn check(&self, request: &Request) -> Result<(), Refusal> {
        let (prompt, output) = (request.prompt.len(), request.max_tokens.max(request.generated.len()));
        if prompt == 0 {
            return Err(Refusal::EmptyPrompt);
        }
        if prompt.saturating_add(output) > self.max_model_len {
            return Err(Refusal::ContextLength { prompt, output, limit: self.max_model_len });
        }
        if prompt + output > self.cache_tokens {
            return Err(Refusal::CacheSize { prompt, output, limit: self.cache_tokens });
        }
        self.check_tokens(&request.prompt)?;
        self.check_tokens(&request.logprob_ids)?;
        self.check_tokens(&request.generated)
    }

    pub fn check_tokens(&self, tokens: &[u32]) -> Result<(), Refusal> {
        // A search that may stop early is not vectorised, so it runs only if a pass over all tokens finds a fault.
        let vocab_size = u32::try_from(self.vocab_size).unwrap_or(u32::MAX);
        let has_unknown = tokens.iter().fold(false, |found, &token| found | (token >= vocab_size));
        match has_unknown.then(|| tokens.iter().find(|&&token| token >= vocab_size)).flatten() {
            Some(&token) => Err(Refusal::UnknownToken { token, vocab_size: self.vocab_size }),
            None => Ok(()),
        }
    }
}
