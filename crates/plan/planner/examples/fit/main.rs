//! Fits the built-in constants to published measurements, writes them into the crate, and prints how well they predict.
//!
//! `cargo run --release -p flowrig-planner --example fit FOLDER`

mod cases;
mod training;
mod validation;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use cases::{Case, Software};
use flowrig_planner::fit::{Errors, Evidence, Figure, Fitted, Range};
use flowrig_planner::{Engine, Generation};
use toml_edit::{DocumentMut, Item, Table};
use training::Training;
use validation::{Miss, quantile, sizes};

const OUTPUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/fitted.toml");
const GENERATIONS: [Generation; 6] = [
    Generation::Ampere,
    Generation::Ada,
    Generation::Hopper,
    Generation::Blackwell,
    Generation::Cdna3,
    Generation::Other,
];

fn errors(misses: &[&Miss]) -> Errors {
    let of = |figure| sizes(misses.iter().copied().filter(|miss| miss.figure == figure), |_| 1.0);
    Errors { tpot: of(Figure::MeanTpot), ttft: of(Figure::MeanTtft) }
}

fn grouped<'a, Key: Ord>(
    misses: &'a [Miss],
    key: impl Fn(&'a Case) -> Option<Key>,
) -> BTreeMap<Key, Vec<&'a Miss<'a>>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (key, miss) in misses.iter().filter_map(|miss| Some((key(miss.case)?, miss))) {
        groups.entry(key).or_default().push(miss);
    }
    groups
}

fn evidence(((engine, device), mut misses): ((Engine, &String), Vec<&Miss>)) -> Evidence {
    let is_served = misses.iter().any(|miss| miss.case.is_served());
    misses.retain(|miss| !is_served || matches!(miss.case.software, Software::Current(_)));
    let cases = || misses.iter().map(|miss| miss.case);
    let range = |size: fn(&Case) -> usize| -> Range {
        [cases().map(size).min(), cases().map(size).max()].map(Option::unwrap_or_default)
    };
    let precisions = std::collections::BTreeSet::from_iter(cases().map(|case| case.setup.weights));
    Evidence {
        engine,
        device: device.clone(),
        is_served,
        batch_error: (!is_served).then(|| sizes(misses.iter().copied(), |_| 1.0)),
        has_dense: cases().any(|case| !case.shape.has_experts()),
        has_experts: cases().any(|case| case.shape.has_experts()),
        has_latent: cases().any(|case| case.shape.has_latent_attention()),
        precisions: precisions.into_iter().collect(),
        active_weights: range(|case| case.shape.active_weights() as usize),
        clients: range(|case| case.requests.clients.unwrap_or(case.requests.requests).min(case.setup.max_running)),
        input: range(|case| case.requests.input as usize),
        output: range(|case| case.requests.output as usize),
        tensor_parallel: range(|case| case.setup.tensor_parallel)[1],
        pipeline_parallel: range(|case| case.setup.pipeline_parallel)[1],
    }
}

fn print_tables(misses: &[Miss]) {
    let percent = |share: f64| format!("{:.0}%", 100.0 * share);
    let row = |name: &str, misses: &[&Miss]| {
        let Errors { tpot, ttft } = errors(misses);
        let runs = misses.iter().filter(|miss| miss.figure == Figure::MeanTpot);
        let bias = quantile(runs.clone().map(|miss| (miss.error, 1.0)).collect(), 0.5);
        println!("| {name} | {} | {} | {:+.0}% | {} |", runs.count(), percent(tpot[0]), 100.0 * bias, percent(ttft[0]));
    };
    println!("| Left out of the fit | Runs | TPOT error | Its bias | TTFT error |\n|---|---|---|---|---|");
    for (has_experts, name) in [(false, "**Dense models**"), (true, "**Mixtures of experts**")] {
        let pairs =
            grouped(misses, |case| (case.is_served() && case.shape.has_experts() == has_experts).then(|| case.pair()));
        pairs.iter().for_each(|((model, gpu), misses)| row(&format!("{model} on {gpu}"), misses));
        row(name, &pairs.into_values().flatten().collect::<Vec<_>>());
    }
    println!("\n| Whole batches on | Release | Pairs | Runs | Error in their time |\n|---|---|---|---|---|");
    let key = |case: &'_ Case| {
        (!case.is_served()).then(|| (matches!(case.software, Software::Old(_)), case.setup.device.name.clone()))
    };
    for ((is_old, gpu), misses) in grouped(misses, key) {
        let pairs = std::collections::BTreeSet::from_iter(misses.iter().map(|miss| miss.case.pair())).len();
        let release = if is_old { "Older" } else { "Current" };
        let error = percent(sizes(misses.iter().copied(), |_| 1.0)[0]);
        println!("| {gpu} | {release} | {pairs} | {} | {error} |", misses.len());
    }
}

/// Turns inline tables into ordinary ones, so that a new fit shows line by line in a diff.
fn unfold(table: &mut Table) {
    for (_, item) in table.iter_mut() {
        *item = std::mem::take(item)
            .into_table()
            .map_or_else(|item| item.into_array_of_tables().map_or_else(|item| item, Item::ArrayOfTables), Item::Table);
        if let Some(inner) = item.as_table_mut() {
            inner.set_implicit(true);
            unfold(inner);
        }
    }
    table.fmt();
}

fn main() -> Result<()> {
    let folder = std::env::args_os().nth(1).context("give the folder that holds measurements.csv and models.json")?;
    let cases = cases::read(folder.as_ref())?;
    let training = Training::new(&cases);
    eprintln!("{} of {} setups fit into memory and are used", training.cases.len(), cases.len());
    let fit = training.fit(|_| true);
    let misses = validation::by_pair(&training);
    let classes = grouped(&misses, |case| case.is_served().then_some(case.shape.has_experts()));
    let [dense, experts] = [false, true].map(|class| classes.get(&class).map(|misses| errors(misses)));
    let constants = |engine| {
        (
            engine,
            GENERATIONS.map(|generation| (generation, fit.constants(&Software::Current(engine), generation))).into(),
        )
    };
    let fitted = Fitted {
        dense: dense.context("no dense model was timed by clients")?,
        experts: experts.context("no mixture of experts was timed by clients")?,
        new_generation: validation::by_generation(&training),
        evidence: grouped(&misses, |case| Some((case.named_engine?, &case.setup.device.name)))
            .into_iter()
            .map(evidence)
            .collect(),
        constants: [Engine::Vllm, Engine::Sglang, Engine::Trtllm].map(constants).into(),
    };
    let mut document: DocumentMut = toml_edit::ser::to_document(&fitted)?;
    unfold(&mut document);
    std::fs::write(
        OUTPUT,
        format!("# Written by the `fit` example. `constants.rs` says what each constant is.\n{document}"),
    )?;
    print_tables(&misses);
    Ok(())
}
