//! Enforces a thinking budget: counts a reply's reasoning tokens, and then says which tokens to force to close it.

use std::sync::Arc;

use super::{Parts, ReplyParser, State, Syntax};
use crate::messages::{CHANNEL, MESSAGE, START, TO};
use crate::{Tokenizer, ToolFormat};

/// The budget of one reply. It runs its own copy of the reply's parser, so the two agree on what is reasoning.
#[derive(Clone)]
pub struct ThinkingBudget {
    tokenizer: Arc<Tokenizer>,
    skips_special: bool,
    parser: ReplyParser,
    tokens_left: usize,
    /// The token sequences that each end the reasoning.
    closings: Arc<[Vec<u32>]>,
    /// The latest tokens, as far as they begin a closing. A marker that the model has begun is finished, not repeated.
    begun: Vec<u32>,
}

impl ThinkingBudget {
    /// Returns `None` if a reply in this syntax has no thought.
    pub fn new(
        tokenizer: &Arc<Tokenizer>,
        syntax: &Arc<Syntax>,
        skips_special: bool,
        tokens: usize,
    ) -> Result<Option<Self>, String> {
        let Some(format) = syntax.thought.format() else { return Ok(None) };
        let texts = if let Some(protocol) = syntax.format.protocol() {
            // The next message's header is forced too, or the model could open another thought.
            let mut headers = match syntax.format {
                ToolFormat::Harmony => Vec::from_iter(syntax.tools.first().map(|_| format!("{CHANNEL}commentary"))),
                _ => Vec::from_iter(syntax.tools.iter().map(|tool| format!(" {TO}{}{MESSAGE}", tool.name))),
            };
            headers.push(format!("{}{MESSAGE}", protocol.answer));
            headers.iter().map(|header| format!("{}{START}assistant{header}", protocol.thought.close)).collect()
        } else {
            vec![format.close.to_owned()]
        };
        let encode = |text: &String| {
            let tokens = tokenizer.encode(text, false).ok();
            let tokens = tokens.filter(|tokens| tokenizer.decode(tokens).contains(format.close));
            tokens.ok_or_else(|| format!("the model has no tokens for `{}`", format.close))
        };
        Ok(Some(Self {
            closings: texts.iter().map(encode).collect::<Result<_, _>>()?,
            tokenizer: Arc::clone(tokenizer),
            parser: ReplyParser::new(Arc::clone(syntax)),
            tokens_left: tokens,
            begun: Vec::new(),
            skips_special,
        }))
    }

    /// Returns every token that [`forced`](Self::forced) could name.
    pub fn closing_tokens(&self) -> Vec<u32> {
        self.closings.concat()
    }

    /// Whether the reply can no longer think. In a series of messages it can until it ends.
    pub fn has_ended(&self) -> bool {
        !matches!(self.parser.state, State::Opening(_) | State::Thought(_) | State::Channels(_))
    }

    pub fn push(&mut self, token: u32) {
        if self.has_ended() {
            return;
        }
        self.tokens_left = self.tokens_left.saturating_sub(usize::from(self.parser.is_thinking()));
        // The markers of thoughts are ASCII, so a character that is split between tokens need not be put together.
        let text = String::from_utf8_lossy(self.parser.syntax.shown(&self.tokenizer, token, self.skips_special));
        self.parser.push(&text, &mut Parts::default());
        self.begun.push(token);
        while self.continuations().next().is_none() {
            self.begun.remove(0);
        }
    }

    /// Returns the tokens of which the next must be one. The list is empty while the model may choose freely.
    pub fn forced(&self) -> Vec<u32> {
        let is_closing = self.parser.is_thinking() || !self.begun.is_empty() && self.is_between_messages();
        self.continuations().filter(|_| self.tokens_left == 0 && is_closing).collect()
    }

    fn is_between_messages(&self) -> bool {
        matches!(&self.parser.state, State::Channels(channels) if channels.is_in_header())
    }

    fn continuations(&self) -> impl Iterator<Item = u32> {
        self.closings.iter().filter_map(|closing| closing.strip_prefix(&self.begun[..])?.first().copied())
    }
}
