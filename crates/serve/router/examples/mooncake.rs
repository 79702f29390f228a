//! Compares the policies on a Mooncake trace: `cargo run --release -p flowrig-router --example mooncake TRACE`

#[path = "../tests/router/fleet.rs"]
mod fleet;

use std::error::Error;
use std::time::Duration;

use fleet::{Arrival, Figures, Fleet};
use flowrig_router::routing::Policy;
use serde_json::Value;

/// The part of the time that workers would compute prompts if nothing were cached.
const UTILISATIONS: [f64; 2] = [0.5, 0.9];

fn arrival(line: &str) -> Option<Arrival> {
    let line: Value = line.parse().ok()?;
    Some(Arrival {
        seconds: line["timestamp"].as_f64()? / 1000.0,
        blocks: serde_json::from_value(line["hash_ids"].clone()).ok()?,
        tokens: line["input_length"].as_u64()? as usize,
        output_tokens: line["output_length"].as_u64()? as usize,
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let trace = std::fs::read_to_string(std::env::args().nth(1).ok_or("give the path of a trace")?)?;
    let arrivals: Vec<_> = trace.lines().map(arrival).collect::<Option<_>>().ok_or("a line is not Mooncake's")?;
    let tokens: usize = arrivals.iter().map(|arrival| arrival.tokens).sum();
    let demand = tokens as f64 / arrivals.last().ok_or("the trace is empty")?.seconds;
    let dual_map = Policy::DualMap { first_token_target: Duration::from_secs(5) };
    let runs = [
        ("round-robin", Policy::RoundRobin, 1),
        ("least-loaded", Policy::LeastLoaded, 1),
        ("dualmap", dual_map, 1),
        ("dualmap", dual_map, 2),
    ];
    for (utilisation, cache_blocks) in UTILISATIONS.into_iter().flat_map(|share| [(share, 2000), (share, 20_000)]) {
        let fleet = Fleet { workers: 8, routers: 1, cache_blocks, tokens_per_second: demand / 8.0 / utilisation };
        println!("8 workers, each with {cache_blocks} blocks and {:.0} tokens a second", fleet.tokens_per_second);
        for (name, policy, routers) in runs {
            let Figures { hit_rate, peak_loads, p90_first_token_seconds } =
                Fleet { routers, ..fleet }.run(policy, &arrivals);
            println!(
                "  {name:12} routers {routers}, hits {hit_rate:.3}, peak loads {peak_loads:.2?}, p90 {p90_first_token_seconds:.1} s"
            );
        }
    }
    Ok(())
}
