//! Draws the traffic as HTML tables with prompt lengths across and reply lengths up.

use super::escape;
use crate::plan::map::{Cell, LEAST_INPUT, LEAST_OUTPUT};
use crate::present::dollars;

/// Returns the label of the row or column that starts at `start` tokens.
fn span(least: usize, start: usize) -> String {
    let short = |tokens: usize| if tokens >= 1024 { format!("{}K", tokens / 1024) } else { tokens.to_string() };
    if start == least {
        format!("&lt; {}", short(2 * start))
    } else {
        format!("{}–{}", short(start), short(2 * start))
    }
}

fn map(cells: &[Cell], show: impl Fn(&Cell) -> String) -> String {
    let starts = |start: fn(&Cell) -> usize| {
        let powers = || cells.iter().map(move |cell| start(cell).ilog2());
        Vec::from_iter((powers().min().unwrap_or(1)..=powers().max().unwrap_or(0)).map(|power| 1 << power))
    };
    let inputs = starts(|cell| cell.input);
    let outputs = starts(|cell| cell.output);
    let head = String::from_iter(inputs.iter().map(|&input| format!("<th>{}</th>", span(LEAST_INPUT, input))));
    let row = |&output: &usize| {
        let cell = |&input: &usize| {
            cells.iter().find(|cell| (cell.input, cell.output) == (input, output)).map_or("<td></td>".into(), &show)
        };
        format!("<tr><th>{}</th>{}</tr>", span(LEAST_OUTPUT, output), String::from_iter(inputs.iter().map(cell)))
    };
    let rows = String::from_iter(outputs.iter().rev().map(row));
    format!(r#"<div class="scroll"><table class="map">{rows}<tr><th>reply ↑ prompt →</th>{head}</tr></table></div>"#)
}

pub(super) fn heat(cells: &[Cell]) -> String {
    let most = cells.iter().map(|cell| cell.requests).max().unwrap_or(1);
    map(cells, |cell| {
        let depth = 0.06 + 0.7 * (cell.requests as f64 / most as f64).sqrt();
        format!(r#"<td style="background:rgb(230 110 20/{depth:.2})">{}</td>"#, cell.requests)
    })
}

pub(super) fn regions<'a>(cells: &[Cell], colour: impl Fn(&str) -> &'a str) -> String {
    map(cells, |cell| {
        let Some(best) = cell.offers.first() else {
            return r#"<td title="Nothing meets the target here">none</td>"#.into();
        };
        let offers =
            cell.offers.iter().map(|offer| format!("{}: {}", offer.setup, dollars(offer.usd_per_million_tokens)));
        let tip = escape(&Vec::from_iter(offers).join("\n"));
        let name = escape(&best.device);
        let price = dollars(best.usd_per_million_tokens);
        format!(r#"<td style="background:{}66" title="{tip}">{name}<small>{price}</small></td>"#, colour(&best.device))
    })
}
