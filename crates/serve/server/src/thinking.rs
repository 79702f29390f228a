//! Holds a reply's thought to its budget, with masks that close the thought once the budget is spent.

use std::sync::Arc;

use flowrig_engine::Guide;
use flowrig_scheduler::{Mask, Request};
use flowrig_text::{Syntax, ThinkingBudget};

use crate::{ApiError, Job, ServedModel};

/// The most tokens that a reply may think for.
pub(crate) struct Budget {
    /// The field that asked for it, which errors name.
    pub field: &'static str,
    pub tokens: usize,
    /// It says how thoughts are written. A completion's differs from the job's, since its thought stays in the text.
    pub syntax: Arc<Syntax>,
}

/// Returns the guide of `requests`: `grammar`, within the job's budget if a reply could exceed that.
pub(crate) fn limit(
    model: &ServedModel,
    job: &Job,
    requests: &[Request],
    grammar: Option<Arc<dyn Guide>>,
) -> Result<Option<Arc<dyn Guide>>, ApiError> {
    let can_run_out = |budget: &&Budget| requests.iter().any(|request| request.max_tokens > budget.tokens);
    let Some(Budget { field, tokens, syntax }) = job.thinking_budget.as_ref().filter(can_run_out) else {
        return Ok(grammar);
    };
    let refusal = |reason: String| ApiError::bad_field(field, format!("cannot be enforced: {reason}"));
    let budget = ThinkingBudget::new(&model.tokenizer, syntax, job.skip_special_tokens, *tokens).map_err(refusal)?;
    let Some(budget) = budget else { return Ok(grammar) };
    let closing = budget.closing_tokens();
    if model.limits.check_tokens(&closing).is_err() {
        return Err(refusal("the model cannot draw the tokens that end a thought".into()));
    }
    if job.sampling.allowed.as_ref().is_some_and(|allowed| !closing.iter().all(|&id| allowed.allows(id))) {
        return Err(refusal("`allowed_token_ids` lacks the tokens that end a thought".into()));
    }
    let anything = Mask(vec![u32::MAX; model.limits.vocab_size.div_ceil(32)].into());
    let grammar = grammar.map(|grammar| grammar.fork());
    Ok(Some(Arc::new(BudgetGuide { budget, grammar, anything })))
}

struct BudgetGuide {
    budget: ThinkingBudget,
    grammar: Option<Box<dyn Guide>>,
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
