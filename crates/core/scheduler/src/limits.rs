//! The limits beyond which a request could never finish, and is refused on arrival.

use crate::{Grid, ImageEncoder, Request, Transfer};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub max_model_len: usize,
    /// The longest sequence that the KV cache holds.
    pub cache_tokens: usize,
    pub vocab_size: usize,
    /// Whether the model takes only requests for pooled vectors. Otherwise it takes none.
    pub pools: bool,
    pub image_encoder: Option<ImageEncoder>,
    pub max_step_tokens: usize,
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
    #[error("This model gives embeddings or scores, and does not generate text.")]
    CannotGenerate,
    #[error("This model generates text, and gives no embeddings or scores.")]
    CannotPool,
    #[error("This model takes no images.")]
    CannotSee,
    #[error("An image does not match its placeholder tokens in the prompt.")]
    MisplacedCrop,
    #[error(
        "An image has {tokens} tokens, but this server's image encoder takes at most {limit}. Make it smaller, or have \
         it scaled down with an option in `mm_processor_kwargs`, such as Qwen's `max_pixels`."
    )]
    CropSize { tokens: usize, limit: usize },
    #[error(
        "An image has {tokens} tokens, which this model must compute in one step, but a step has only {limit}. Start \
         the server with a larger --max-num-batched-tokens."
    )]
    CropExceedsStep { tokens: usize, limit: usize },
}

impl Limits {
    /// Returns the most tokens that a prompt and its output may have together.
    pub fn max_sequence_len(&self) -> usize {
        self.max_model_len.min(self.cache_tokens)
    }

    pub fn check(&self, request: &Request) -> Result<(), Refusal> {
        let (prompt, output) = (request.prompt.len(), request.max_tokens.max(request.generated.len()));
        self.check_task(request)?;
        if prompt == 0 {
            return Err(Refusal::EmptyPrompt);
        }
        if prompt.saturating_add(output) > self.max_model_len {
            return Err(Refusal::ContextLength { prompt, output, limit: self.max_model_len });
        }
        if prompt + output > self.cache_tokens {
            return Err(Refusal::CacheSize { prompt, output, limit: self.cache_tokens });
        }
        self.check_crops(request)?;
        self.check_tokens(&request.prompt)?;
        self.check_tokens(&request.logprob_ids)?;
        self.check_tokens(&request.generated)
    }

    fn check_task(&self, request: &Request) -> Result<(), Refusal> {
        let only_pools = request.pooling.is_some()
            && request.max_tokens == 0
            && request.generated.is_empty()
            && request.prompt_logprobs.is_none()
            && !matches!(request.transfer, Transfer::Export { .. });
        match self.pools {
            true if !only_pools => Err(Refusal::CannotGenerate),
            false if request.pooling.is_some() => Err(Refusal::CannotPool),
            _ => Ok(()),
        }
    }

    /// Checks the size of a crop, which is known before its picture is decoded.
    pub fn check_grid(&self, grid: Grid) -> Result<(), Refusal> {
        let encoder = self.image_encoder.ok_or(Refusal::CannotSee)?;
        let tokens = grid.tokens();
        if tokens > encoder.max_crop_tokens {
            return Err(Refusal::CropSize { tokens, limit: encoder.max_crop_tokens });
        }
        if encoder.is_bidirectional && tokens > self.max_step_tokens {
            return Err(Refusal::CropExceedsStep { tokens, limit: self.max_step_tokens });
        }
        Ok(())
    }

    fn check_crops(&self, request: &Request) -> Result<(), Refusal> {
        let mut free = 0..request.prompt.len();
        for placed in &request.crops {
            self.check_grid(placed.crop.grid)?;
            if !free.contains(&placed.start) || placed.positions().is_empty() || placed.positions().end > free.end {
                return Err(Refusal::MisplacedCrop);
            }
            free.start = placed.positions().end;
        }
        Ok(())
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
