//! Sorts the requests into cells by their lengths, and finds the device that serves each cell most cheaply.

use std::collections::BTreeMap;

use super::Question;
use super::estimate::Duty;
use super::single::DeviceSearch;
use super::traffic::{RequestSize, Traffic};

#[derive(Clone, Debug, PartialEq)]
pub struct Cell {
    /// A cell covers the lengths from these up to twice as much. The lowest cells also cover all below.
    pub input: usize,
    pub output: usize,
    pub requests: usize,
    /// Each device that meets the target in this cell offers its best setup, priced at full use. The cheapest is first.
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

pub(super) fn cells(question: &Question, traffic: &Traffic, searches: &[DeviceSearch]) -> Vec<Cell> {
    let mut places = BTreeMap::<_, Vec<RequestSize>>::new();
    for size in &traffic.sizes {
        let place = (1 << size.input.max(LEAST_INPUT).ilog2(), 1 << size.output.max(LEAST_OUTPUT).ilog2());
        places.entry(place).or_default().push(*size);
    }
    let cell = |((input, output), sizes): (_, Vec<RequestSize>)| {
        let tokens = sizes.iter().map(|size| size.input + size.output).sum::<usize>() as f64 / sizes.len() as f64;
        let mean = traffic.mean_of(sizes)?;
        let by_price = |one: &Offer, other: &Offer| one.usd_per_million_tokens.total_cmp(&other.usd_per_million_tokens);
        let best = |search: &DeviceSearch| {
            let offers = search.replicas.iter().filter_map(|replica| {
                let rate = replica.sustains(&mean, &question.target, Duty::Both).ok()?;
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
        Some(Cell { input, output, requests: mean.requests, offers })
    };
    places.into_iter().filter_map(cell).collect()
}
