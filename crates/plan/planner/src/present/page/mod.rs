//! Writes the report of a plan as one HTML page, with no script and nothing to fetch.

mod frontier;
mod maps;

use frontier::Point;

use super::Answer;
use super::summary::{rental, replicas};
use super::text::{confidence_lines, cost_lines, group_lines};
use crate::{Deployment, Prediction};

/// The first six are from Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [&str; 10] =
    ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c6d31", "#7b5cd6", "#b5b500", "#808890"];
const MIXED: &str = "A mix";

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn list(lines: impl IntoIterator<Item = String>) -> String {
    format!("<ul>{}</ul>", String::from_iter(lines.into_iter().map(|line| format!("<li>{}</li>", escape(&line)))))
}

fn kind(deployment: &Deployment) -> &str {
    deployment.sole_device().map_or(MIXED, |device| &device.name)
}

impl Answer<'_> {
    fn predictions(&self) -> impl Iterator<Item = &Prediction> {
        self.plan.ranking.iter().chain(&self.plan.neighbours)
    }

    fn frontiers<'a>(&self, colour: impl Fn(&str) -> &'a str) -> String {
        let chart = |name: &str, times: fn(&Prediction) -> &crate::statistics::Latencies, target: f64| {
            let point = |(index, prediction): (usize, &Prediction)| Point {
                label: format!("{}, as {}", rental(&prediction.deployment), replicas(&prediction.deployment)),
                colour: colour(kind(&prediction.deployment)),
                usd: prediction.deployment.usd_per_hour().unwrap_or_default(),
                milliseconds: 1e3 * times(prediction).at(self.target.share),
                meets_target: prediction.meets(&self.target),
                is_winner: index == 0,
            };
            let title = format!("{} {name}, in ms", self.percentile());
            frontier::chart(&title, self.predictions().enumerate().map(point).collect(), 1e3 * target)
        };
        let mut kinds = Vec::from_iter(self.predictions().map(|prediction| kind(&prediction.deployment)));
        kinds.sort_unstable();
        kinds.dedup();
        let keys = kinds
            .iter()
            .map(|name| format!(r#"<span class="key" style="background:{}"></span>{}"#, colour(name), escape(name)));
        format!(
            r#"<h2>Cost and latency</h2><p class="note">Each point is a simulation of all the traffic, with none to spare.
            A hollow one misses a target, the ringed one is the plan, and the line is the least latency found for a cost.</p>
            <p>{}</p><div class="pair">{}{}</div>"#,
            String::from_iter(keys),
            chart("time to the first token", |prediction| &prediction.ttft, self.target.ttft),
            chart("time for each further token", |prediction| &prediction.tpot, self.target.tpot),
        )
    }

    fn ranking(&self) -> String {
        let names = self.comparison_head();
        let head = String::from_iter(names.iter().map(|name| format!("<th>{name}</th>")));
        // A phone shows each row as a card, where every cell needs the name of its column.
        let cell = |(name, text): (&String, String)| format!(r#"<td data-name="{name}">{}</td>"#, escape(&text));
        let rows = String::from_iter(self.plan.ranking.iter().map(|prediction| {
            format!("<tr>{}</tr>", String::from_iter(names.iter().zip(self.comparison(prediction)).map(cell)))
        }));
        let mut outside =
            Vec::from_iter(self.plan.ranking.iter().flat_map(|prediction| &prediction.confidence.outside));
        outside.sort_unstable();
        outside.dedup();
        let notes = String::from_iter(outside.iter().map(|note| format!(r#"<p class="note">* {}</p>"#, escape(note))));
        format!(
            r#"<h2>The plan and its runners-up</h2><div class="scroll"><table class="ranking">
            <thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table></div>{notes}"#
        )
    }

    pub fn to_page(&self) -> String {
        let best_devices = self.plan.cells.iter().filter_map(|cell| Some(&*cell.offers.first()?.device));
        let mut names = Vec::new();
        for name in self.predictions().map(|prediction| kind(&prediction.deployment)).chain(best_devices) {
            names.extend((!names.contains(&name)).then_some(name));
        }
        let colour =
            |name: &str| COLOURS[names.iter().take_while(|&&known| known != name).count().min(COLOURS.len() - 1)];
        let model = escape(self.model);
        let cells = &self.plan.cells;
        let summary =
            self.summary().into_iter().map(|(label, text)| format!("<dt>{label}</dt><dd>{}</dd>", escape(&text)));
        let mut body = format!(
            r#"<h1>A plan for {model}</h1><div class="winner"><h2>{}</h2><dl>{}</dl></div>"#,
            escape(&self.headline()),
            String::from_iter(summary)
        );
        body.extend(self.describe_left_out().map(|sentence| format!("<p><strong>{sentence}</strong></p>")));
        if let Some(best) = self.plan.ranking.first() {
            let lines = [cost_lines(best), group_lines(best), confidence_lines(&best.confidence)];
            body +=
                &format!("<h2>The prediction</h2>{}{}{}", list(lines.concat()), self.frontiers(colour), self.ranking());
        }
        if !self.plan.obstacles.is_empty() {
            body += &format!(
                "<h2>Ruled out</h2>{}",
                list(self.plan.obstacles.iter().map(|(device, reason)| format!("{device}: {reason}")))
            );
        }
        body += &format!(
            r#"<h2>The traffic</h2><p class="note">Requests, by their tokens.</p>{}
            <h2>Where each device is cheapest</h2><p class="note">The cost of a million tokens on a replica that gets only such
            requests, evenly and as many as meet the target. Point at a cell for the other devices. The plan may choose
            otherwise, since it pays for whole replicas and for bursts.</p>{}"#,
            maps::heat(cells),
            maps::regions(cells, colour)
        );
        let commands = Some(self.commands().join("\n")).filter(|commands| !commands.is_empty());
        for (title, text) in [("To deploy it", commands), ("Helm values", self.helm_values())] {
            body.extend(text.map(|text| format!("<h2>{title}</h2><pre>{}</pre>", escape(&text))));
        }
        format!(
            r#"<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>flowrig plan: {model}</title><style>{}</style><body>{body}</body></html>
"#,
            include_str!("style.css")
        )
    }
}
