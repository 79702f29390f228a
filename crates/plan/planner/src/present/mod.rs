//! Presents predictions and plans as text, as JSON, as a page, and as the commands that deploy them.

mod commands;
mod helm;
mod page;
mod summary;
mod text;

use serde_json::{Value, json};
pub use text::prediction_text;

use crate::plan::{Plan, milliseconds};
use crate::{Prediction, Shape, Target};

/// A plan, together with the model and the target that it was made for.
pub struct Answer<'a> {
    pub model: &'a str,
    /// The name or path that a server's command line gives for the model.
    pub served_as: &'a str,
    pub revision: Option<&'a str>,
    /// This is `--max-model-len`, if the user has given it.
    pub max_model_len: Option<usize>,
    pub shape: &'a Shape,
    /// How many requests were longer than the model's context. The plan is for the others.
    pub left_out: usize,
    pub target: Target,
    pub spare: f64,
    pub plan: &'a Plan,
}

/// Formats a number with about three digits, but never drops any of its whole part.
fn figure(value: f64) -> String {
    let decimals = if value.is_normal() { (2.0 - value.abs().log10().floor()).clamp(0.0, 6.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}

fn dollars(value: f64) -> String {
    if value >= 1.0 { format!("${value:.2}") } else { format!("${}", figure(value)) }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

impl Answer<'_> {
    /// Returns the name of the target's percentile, such as `p99`.
    fn percentile(&self) -> String {
        format!("p{}", milliseconds(self.target.share / 10.0))
    }

    fn describe_target(&self) -> String {
        let ttft = milliseconds(self.target.ttft);
        let tpot = milliseconds(self.target.tpot);
        let spare =
            if self.spare > 0.0 { format!(", also with {} more traffic", percent(self.spare)) } else { String::new() };
        format!("a {} of {ttft} ms to the first token and {tpot} ms for each further one{spare}", self.percentile())
    }

    /// Returns a note on the requests that were left out as too long, or `None` if there were none.
    fn describe_left_out(&self) -> Option<String> {
        let context = self.shape.max_positions.filter(|_| self.left_out > 0)?;
        let all = self.left_out + self.plan.cells.iter().map(|cell| cell.requests).sum::<usize>();
        Some(format!(
            "Left out as too long: {} of {all} requests, which exceed the context of {context} tokens. The figures are \
             for the others; --max-model-len changes the limit.",
            self.left_out
        ))
    }

    /// Returns one row of the table that compares deployments.
    fn comparison(&self, prediction: &Prediction) -> [String; 7] {
        let usd = prediction.deployment.usd_per_hour().unwrap_or_default();
        let share = self.target.share;
        let mark = if prediction.confidence.outside.is_empty() { "" } else { " *" };
        [
            summary::rental(&prediction.deployment),
            prediction.deployment.to_string(),
            dollars(usd),
            dollars(prediction.per_million(usd, prediction.all_tokens())),
            figure(1e3 * prediction.ttft.at(share)),
            figure(1e3 * prediction.tpot.at(share)),
            format!("{}{mark}", percent(prediction.confidence.errors.tpot[0])),
        ]
    }

    fn comparison_head(&self) -> [String; 7] {
        let [ttft, tpot] = ["TTFT", "TPOT"].map(|name| format!("{} {name}, ms", self.percentile()));
        ["Rent".into(), "Replicas".into(), "An hour".into(), "1M tokens".into(), ttft, tpot, "TPOT error".into()]
    }

    /// The winner's figures are at the top level, under the same keys as in `flowrig simulate`.
    pub fn to_json(&self) -> Value {
        let plan = self.plan;
        let Target { ttft, tpot, share } = self.target;
        let mut answer = plan.ranking.first().map_or(json!({}), Prediction::to_json);
        let obstacles = plan.obstacles.iter().map(|(device, reason)| json!({"gpu": device, "reason": reason}));
        let more = json!({
            "model_id": self.model, "meets_target": !plan.ranking.is_empty(),
            "left_out_as_too_long": self.left_out,
            "target": {
                "ttft_ms": milliseconds(ttft), "tpot_ms": milliseconds(tpot), "percentile": milliseconds(share / 10.0),
                "spare": self.spare,
            },
            "traffic": plan.traffic, "risk": self.risk_json(),
            "passed_over": plan.passed_over().map(Prediction::to_json),
            "saving_over_best_single_type": plan.saving(),
            "best_single_type": plan.best_single_type().map(Prediction::to_json),
            "runners_up": Vec::from_iter(plan.ranking.iter().skip(1).map(Prediction::to_json)),
            "obstacles": Vec::from_iter(obstacles), "commands": self.commands(), "helm_values": self.helm_values(),
        });
        more.as_object().into_iter().flatten().for_each(|(key, value)| answer[key] = value.clone());
        answer
    }
}
