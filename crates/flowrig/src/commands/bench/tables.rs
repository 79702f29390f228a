//! Prints the report as tables. They are made from the report in JSON, so the two cannot disagree.

use std::io::{Result, Write};

use serde_json::Value;

use super::figures::PERCENTILES;

/// Phases and kernels that take a smaller share of the time are left out.
pub const MIN_SHOWN_SHARE: f64 = 0.002;

pub fn machine(out: &mut impl Write, machine: &Value) -> Result<()> {
    let rates = ["int8", "f16", "bf16", "f32"]
        .map(|name| Some(format!("{:.0} {name}", machine[format!("{name}_gops")].as_f64()?)));
    let subject = match ["name", "api", "driver"].map(|key| machine["gpu"][key].as_str()) {
        [Some(name), Some(api), Some(driver)] => format!("{name}, through {api} and {driver}"),
        _ => format!("This machine, with {} threads", machine["threads"]),
    };
    writeln!(
        out,
        "{subject}: GOP/s of {}; {:.1} GB/s from memory",
        Vec::from_iter(rates.into_iter().flatten()).join(", "),
        number(machine, "read_gb_s")
    )
}

pub fn workload(out: &mut impl Write, figures: &Value) -> Result<()> {
    let name = figures["name"].as_str().unwrap_or_default();
    let seconds = number(figures, "duration");
    if let Some(reason) = figures["skipped"].as_str() {
        return writeln!(out, "\n{name}: skipped, since {reason}");
    }
    if let Some(replay) = figures.get("replay") {
        return super::replay::print(out, name, replay);
    }
    let [requests, clients] = ["completed", "max_concurrency"].map(|key| &figures[key]);
    writeln!(out, "\n{name}: {requests} requests, {clients} at a time, in {seconds:.2} s")?;
    let [total, output] = ["total_token_throughput", "output_throughput"].map(|key| number(figures, key));
    writeln!(out, "  {total:.1} tokens/s, of which {output:.1} are output")?;
    if let Some(bound) = figures["bound_by"].as_str() {
        writeln!(out, "  {:.0}% of the limit that {bound} sets", 100.0 * number(figures, "share_of_limit"))?;
    }
    if let Some(bound) = figures["nanoflow_bound"].as_f64() {
        let percent = 100.0 * number(figures, "share_of_nanoflow_bound");
        writeln!(out, "  {percent:.0}% of NanoFlow's bound of {bound:.0} tokens/s")?;
    }
    row(out, "Milliseconds", PERCENTILES.map(|(name, _)| name.into()))?;
    for (label, key) in [("to the first token", "ttft"), ("between tokens", "itl"), ("to the last token", "e2el")] {
        let cell =
            |(name, _)| figures[format!("{name}_{key}_ms")].as_f64().map_or("-".into(), |time| format!("{time:.1}"));
        row(out, &format!("  {label}"), PERCENTILES.map(cell))?;
    }
    figures["kernels"].as_array().map_or(Ok(()), |all| kernels(out, all))?;
    let Some(operations) = figures["operations"].as_array() else { return Ok(()) };
    row(out, "Share of the time", ["spent", "at limit", "lost"].map(String::from))?;
    for operation in operations {
        let [spent, least] = ["seconds", "limit_seconds"].map(|key| number(operation, key) / seconds);
        if spent >= MIN_SHOWN_SHARE {
            let label = format!("  {}", operation["name"].as_str().unwrap_or_default());
            row(out, &label, [spent, least, spent - least].map(|share| format!("{:.1}%", 100.0 * share)))?;
        }
    }
    Ok(())
}

fn kernels(out: &mut impl Write, all: &[Value]) -> Result<()> {
    if all.is_empty() {
        return writeln!(out, "  This GPU has no clock to time its kernels with");
    }
    let names = all.iter().filter_map(|kernel| kernel["name"].as_str());
    let width = names.map(|name| name.len() + 2).fold(46, usize::max);
    let mut line = |label: &str, cells: [String; 5]| {
        writeln!(out, "  {label:<width$}{}", cells.map(|cell| format!("{cell:>10}")).concat())
    };
    line("Kernels, in a second run", ["of time", "of limit", "us a call", "GB/s", "GOP/s"].map(String::from))?;
    let total: f64 = all.iter().map(|kernel| number(kernel, "seconds")).sum();
    for kernel in all.iter().filter(|kernel| number(kernel, "seconds") >= MIN_SHOWN_SHARE * total) {
        let [seconds, calls, share, gb_s, gops] =
            ["seconds", "calls", "share_of_limit", "gb_s", "gops"].map(|key| number(kernel, key));
        let [of_time, of_limit] = [seconds / total, share].map(|share| format!("{:.1}%", 100.0 * share));
        let [micros, gb_s, gops] = [1e6 * seconds / calls, gb_s, gops].map(|figure| format!("{figure:.1}"));
        line(&format!("  {}", kernel["name"].as_str().unwrap_or_default()), [of_time, of_limit, micros, gb_s, gops])?;
    }
    Ok(())
}

fn row(out: &mut impl Write, label: &str, [first, second, third]: [String; 3]) -> Result<()> {
    writeln!(out, "  {label:<28}{first:>10}{second:>10}{third:>10}")
}

pub fn number(object: &Value, key: &str) -> f64 {
    object[key].as_f64().unwrap_or(f64::NAN)
}
