//! Writes predictions and plans as text for a terminal.

use super::summary::{plural, rental, replicas};
use super::{Answer, dollars, figure, percent};
use crate::replica::GIB;
use crate::statistics::PERCENTILES;
use crate::{Confidence, Group, Pool, Prediction};

/// Lays out a table whose first `labels` columns are flush left, and whose others are flush right.
fn table<const COLUMNS: usize>(rows: &[[String; COLUMNS]], labels: usize) -> Vec<String> {
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; COLUMNS]| {
        let cells = row.iter().zip(widths).enumerate().map(|(column, (cell, width))| {
            if column < labels { format!("{cell:width$}") } else { format!("{cell:>width$}") }
        });
        Vec::from_iter(cells).join("   ")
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
    format!("{}, as {}\n{}", rental(&prediction.deployment), replicas(&prediction.deployment), details(prediction))
}

fn details(prediction: &Prediction) -> String {
    let Prediction { completed, refused, seconds, .. } = *prediction;
    let refused = if refused > 0 { format!(", and {refused} refused as too long") } else { String::new() };
    let [requests, all, output] =
        [completed, prediction.all_tokens(), prediction.output_tokens].map(|count| figure(count as f64 / seconds));
    let mut lines = cost_lines(prediction);
    lines.push(format!("{} in {} s{refused}", plural(completed, "request"), figure(seconds)));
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
        table(&rows, 1).into_iter().chain(group_lines(prediction)).chain(confidence_lines(&prediction.confidence)),
    );
    indented(lines)
}

impl Answer<'_> {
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
        let summary = self.summary().into_iter().map(|(label, text)| format!("{label:9}{text}"));
        let mut parts = vec![format!("{}\n{}", self.headline(), indented(summary))];
        parts.extend(left_out);
        let Some((best, others)) = self.plan.ranking.split_first() else {
            parts.push(format!("What stands in the way:\n{obstacles}"));
            return parts.join("\n");
        };
        parts.push(format!("The prediction:\n{}", details(best)));
        if !others.is_empty() {
            let rows = Vec::from_iter(
                std::iter::once(self.comparison_head()).chain(others.iter().map(|other| self.comparison(other))),
            );
            let has_mark = others.iter().any(|other| !other.confidence.outside.is_empty());
            let mark = has_mark.then(|| "* Outside what was measured; --json says how".into());
            parts.push(format!("Runners-up:\n{}", indented(table(&rows, 2).into_iter().chain(mark))));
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
