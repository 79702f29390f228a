//! Writes predictions and plans as text for a terminal.

use super::{Answer, dollars, figure, percent};
use crate::replica::GIB;
use crate::statistics::PERCENTILES;
use crate::{Confidence, Group, Pool, Prediction};

/// Lays out a table whose first column is flush left, and whose others are flush right.
fn table<const COLUMNS: usize>(rows: &[[String; COLUMNS]]) -> Vec<String> {
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; COLUMNS]| {
        let cells = row.iter().zip(widths).skip(1).map(|(cell, width)| format!("   {cell:>width$}"));
        format!("{:1$}{2}", row[0], widths[0], String::from_iter(cells))
    };
    rows.iter().map(line).collect()
}

fn indented(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| format!("  {line}\n")).collect()
}

pub(super) fn cost_lines(prediction: &Prediction) -> Vec<String> {
    let cost = prediction.deployment.usd_per_hour().map(|usd| {
        let [all, output] = [prediction.all_tokens(), prediction.output_tokens]
            .map(|tokens| dollars(prediction.per_million(usd, tokens)));
        format!("{} an hour: {all} for a million tokens, or {output} for a million of output", dollars(usd))
    });
    let energy = prediction.watts().map(|watts| {
        let kwh = prediction.per_million(watts / 1e3, prediction.all_tokens());
        format!("About {} W for the devices alone: {} kWh for a million tokens", figure(watts), figure(kwh))
    });
    cost.into_iter().chain(energy).collect()
}

pub(super) fn group_lines(prediction: &Prediction) -> Vec<String> {
    let line = |((role, group), usage): ((Option<&str>, &Group), _)| {
        let setup = &group.replica.setup;
        let busy = percent(prediction.busy_share(group, usage));
        let price =
            setup.device.usd_per_hour.map(|usd| format!("; {} a device ({})", dollars(usd), setup.device.price_note));
        let tokens = group.replica.cache_tokens();
        let price = price.unwrap_or_default();
        let role = role.map(|role| format!(" for {role}")).unwrap_or_default();
        format!(
            "{setup} with {}{role}: busy {busy} of the time; {} GiB of weights on a device; {tokens} tokens of {} \
             KV cache{price}",
            setup.engine,
            figure(group.replica.weight_bytes / GIB),
            setup.cache
        )
    };
    prediction.deployment.pools.iter().flat_map(Pool::roles).zip(&prediction.usage).map(line).collect()
}

pub(super) fn confidence_lines(Confidence { errors, outside }: &Confidence) -> Vec<String> {
    let [tpot, most_tpot] = errors.tpot.map(percent);
    let [ttft, most_ttft] = errors.ttft.map(percent);
    let error = format!(
        "Expected error: {tpot} for each token and {ttft} to the first; in one case of ten, over {most_tpot} and {most_ttft}"
    );
    std::iter::once(error).chain(outside.iter().map(|note| format!("Outside what was measured: {note}"))).collect()
}

pub fn prediction_text(prediction: &Prediction) -> String {
    let Prediction { completed, refused, seconds, .. } = *prediction;
    let refused = if refused > 0 { format!(", and {refused} refused as too long") } else { String::new() };
    let [requests, all, output] =
        [completed, prediction.all_tokens(), prediction.output_tokens].map(|count| figure(count as f64 / seconds));
    let mut lines = cost_lines(prediction);
    let plural = if completed == 1 { "" } else { "s" };
    lines.push(format!("{completed} request{plural} in {} s{refused}", figure(seconds)));
    lines.push(format!("{requests} requests/s; {all} tokens/s, of which {output} are output"));
    let [median, p90, p99] = PERCENTILES.map(|(name, _)| name.into());
    let mut rows = vec![["Milliseconds".into(), "mean".into(), median, p90, p99]];
    for (label, times) in [
        ("to the first token", &prediction.ttft),
        ("for each further one", &prediction.tpot),
        ("between tokens", &prediction.itl),
        ("to the last token", &prediction.e2el),
    ] {
        let [median, p90, p99] = PERCENTILES.map(|(_, share)| figure(1e3 * times.at(share)));
        rows.push([format!("  {label}"), figure(1e3 * times.mean()), median, p90, p99]);
    }
    lines.extend(
        table(&rows).into_iter().chain(group_lines(prediction)).chain(confidence_lines(&prediction.confidence)),
    );
    format!("{}\n{}", prediction.deployment, indented(lines))
}

impl Answer<'_> {
    pub(super) fn describe_saving(&self) -> String {
        match self.plan.best_single_type().zip(self.plan.saving()) {
            Some((single, saving)) if saving > 0.0 => {
                format!("This mix saves {:.1}% over the best single type, {}.", 100.0 * saving, single.deployment)
            }
            Some(_) => "This is the best single type: no mix of types was found that saves anything over it.".into(),
            None => "No single type meets the target by itself.".into(),
        }
    }

    /// Says what stands in the way on the device that comes closest to the target.
    pub fn nearest_obstacle(&self) -> String {
        self.plan
            .obstacles
            .first()
            .map_or("there is no device".into(), |(device, reason)| format!("on {device}, {reason}"))
    }

    pub fn to_text(&self) -> String {
        let obstacles = indented(self.plan.obstacles.iter().map(|(device, reason)| format!("{device}: {reason}")));
        let left_out = self.describe_left_out().map(|sentence| format!("{sentence}\n"));
        let Some((best, others)) = self.plan.ranking.split_first() else {
            let refusal = format!("Nothing meets {}. What stands in the way:\n{obstacles}", self.describe_target());
            return Vec::from_iter([refusal].into_iter().chain(left_out)).join("\n");
        };
        let mut parts =
            vec![format!("The cheapest deployment found for {}:\n", self.describe_target()), prediction_text(best)];
        parts.extend(left_out);
        parts.push(format!("{}\n", self.describe_saving()));
        if !others.is_empty() {
            let rows = Vec::from_iter(
                std::iter::once(self.comparison_head()).chain(others.iter().map(|other| self.comparison(other))),
            );
            let has_mark = others.iter().any(|other| !other.confidence.outside.is_empty());
            let mark = has_mark.then(|| "* Outside what was measured; --json says how".into());
            parts.push(format!("Runners-up:\n{}", indented(table(&rows).into_iter().chain(mark))));
        }
        parts.extend((!obstacles.is_empty()).then(|| format!("Ruled out:\n{obstacles}")));
        parts.push(format!("To deploy it:\n{}", indented(self.commands())));
        parts.extend(
            self.helm_values().map(|values| {
                format!("Or as values for the Helm chart:\n{}", indented(values.lines().map(String::from)))
            }),
        );
        parts.join("\n")
    }
}
