//! Where the traffic lies by its lengths, and which device serves each place most cheaply.

use std::collections::BTreeMap;

use super::Question;
use super::estimate::Duty;
use super::single::Search;
use super::traffic::{Size, Traffic};

#[derive(Clone, Debug, PartialEq)]
pub struct Cell {
    /// Each reaches to twice as much, and the lowest down to one token.
    pub input: usize,
    pub output: usize,
    pub requests: usize,
    /// The setups of the devices that meet the target here, with dollars for a million tokens at full use, cheapest first.
    pub offers: Vec<Offer>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub device: String,
    pub setup: String,
    pub usd_per_million_tokens: f64,
}

pub const LEAST_INPUT: usize = 32;
pub const LEAST_OUTPUT: usize = 8;

pub(super) fn cells(question: &Question, traffic: &Traffic, searches: &[Search]) -> Vec<Cell> {
    let mut places = BTreeMap::<_, Vec<Size>>::new();
    for size in &traffic.sizes {
        let place = (1 << size.input.max(LEAST_INPUT).ilog2(), 1 << size.output.max(LEAST_OUTPUT).ilog2());
        places.entry(place).or_default().push(*size);
    }
    let cell = |((input, output), sizes): (_, Vec<Size>)| {
        let tokens = sizes.iter().map(|size| size.input + size.output).sum::<usize>() as f64 / sizes.len() as f64;
        let lengths = traffic.lengths(sizes)?;
        let by_price = |one: &Offer, other: &Offer| one.usd_per_million_tokens.total_cmp(&other.usd_per_million_tokens);
        let best = |search: &Search| {
            let offers = search.replicas.iter().filter_map(|replica| {
                let rate = replica.sustains(&lengths, &question.target, Duty::Both).ok()?;
                let usd_per_million_tokens = replica.usd_per_hour()? / 3600.0 / (rate * tokens) * 1e6;
                Some(Offer {
                    device: search.device.name.clone(),
                    setup: replica.setup.to_string(),
                    usd_per_million_tokens,
                })
            });
            offers.min_by(by_price)
        };
        let mut offers = Vec::from_iter(searches.iter().filter_map(best));
        offers.sort_by(by_price);
        Some(Cell { input, output, requests: lengths.requests, offers })
    };
    places.into_iter().filter_map(cell).collect()
}
