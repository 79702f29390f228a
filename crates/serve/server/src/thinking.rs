//! Holds a reply's thought to its budget, with masks that close the thought once the budget is spent.

use std::sync::Arc;

use flowrig_engine::Guide;
use flowrig_protocol::ApiError;
use flowrig_scheduler::{Mask, Sampling};
use flowrig_text::{Syntax, ThinkingBudget};

use crate::ServedModel;

/// The most tokens that a reply may think for.
pub(crate) struct Budget {
    /// Errors name this field, which asked for the budget.
    pub field: &'static str,
    pub tokens: usize,
    /// This says how thoughts are written. For a text completion it differs from the job's, whose thought stays in the
    /// text.
    pub syntax: Arc<Syntax>,
}

impl Budget {
    /// Wraps `grammar` in a [`Guide`], the engine's source of token masks, that also enforces this budget. If the reply
    /// cannot think, `grammar` is returned as it is.
    pub fn enforce(
        &self,
        model: &ServedModel,
        sampling: &Sampling,
        skips_special_tokens: bool,
        grammar: Option<Arc<dyn Guide>>,
    ) -> Result<Option<Arc<dyn Guide>>, ApiError> {
        let refusal = |reason: String| ApiError::bad_field(self.field, format!("cannot be enforced: {reason}"));
        let budget = ThinkingBudget::new(&model.tokenizer, &self.syntax, skips_special_tokens, self.tokens);
        let Some(budget) = budget.map_err(refusal)? else { return Ok(grammar) };
        let closing = budget.closing_tokens();
        if model.limits.check_tokens(&closing).is_err() {
            return Err(refusal("the model cannot draw the tokens that end a thought".into()));
        }
        if sampling.allowed.as_ref().is_some_and(|allowed| !closing.iter().all(|&id| allowed.allows(id))) {
            return Err(refusal("`allowed_token_ids` lacks the tokens that end a thought".into()));
        }
        let anything = Mask(vec![u32::MAX; model.limits.vocab_size.div_ceil(32)].into());
        let grammar = grammar.map(|grammar| grammar.fork());
        Ok(Some(Arc::new(BudgetGuide { budget, grammar, anything })))
    }
}

struct BudgetGuide {
    budget: ThinkingBudget,
    grammar: Option<Box<dyn Guide>>,
    /// This mask allows every token.
    anything: Mask,
}

impl Guide for BudgetGuide {
    fn fork(&self) -> Box<dyn Guide> {
        let grammar = self.grammar.as_ref().map(|grammar| grammar.fork());
        Box::new(Self { budget: self.budget.clone(), grammar, anything: self.anything.clone() })
    }

    fn advance(&mut self, tokens: &[u32]) -> Result<Mask, String> {
        tokens.iter().for_each(|&token| self.budget.push(token));
        let allowed = match &mut self.grammar {
            Some(grammar) => grammar.advance(tokens)?,
            None => self.anything.clone(),
        };
        let mut forced = self.budget.forced();
        // The budget gives way to the grammar, which may first have to finish a character.
        forced.retain(|&id| allowed.allows(id));
        Ok(if forced.is_empty() { allowed } else { Mask::allowing(&forced) })
    }

    fn has_ended(&self) -> bool {
        self.grammar.is_none() && self.budget.has_ended()
    }
}
