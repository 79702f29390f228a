//! A kind of GPU or CPU machine, as the catalog's files describe it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::shape::Format;
use crate::{Constants, Engine, Precision};

const HOURS_PER_YEAR: f64 = 8766.0;

/// Devices of one generation share their fitted constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Generation {
    Ampere,
    Ada,
    Hopper,
    Blackwell,
    Cdna3,
    /// Any other GPU.
    Other,
    Cpu,
}

/// The constants that `flowrig bench` has fitted for one engine on one device, and what it ran for that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Calibration {
    pub model: String,
    pub precision: Precision,
    /// The number of the model's weights that one token is multiplied with.
    pub active_weights: u64,
    pub has_experts: bool,
    pub devices: usize,
    pub max_clients: usize,
    pub max_sequence_len: usize,
    /// The largest relative difference between a workload's measured and fitted throughput.
    pub residual: f64,
    pub constants: Constants,
}

/// A device as one file states it. Missing fields come from the entry that it overrides, or from defaults.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Entry {
    pub like: Option<String>,
    generation: Option<Generation>,
    fp16_tflops: Option<Positive>,
    fp8_tflops: Option<Positive>,
    fp4_tflops: Option<Positive>,
    int8_tops: Option<Positive>,
    memory_gib: Option<Positive>,
    bandwidth_gb_s: Option<Positive>,
    link_gb_s: Option<Positive>,
    network_gb_s: Option<Positive>,
    per_node: Option<std::num::NonZeroU16>,
    threads: Option<std::num::NonZeroU16>,
    watts: Option<Positive>,
    usd_per_hour: Option<Positive>,
    purchase_usd: Option<Positive>,
    lifetime_years: Option<Positive>,
    price_source: Option<String>,
    price_date: Option<Date>,
    supply: Option<u32>,
    #[serde(default)]
    calibrated: BTreeMap<Engine, Calibration>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub(super) struct Positive(pub f64);

impl TryFrom<f64> for Positive {
    type Error = &'static str;

    fn try_from(value: f64) -> Result<Self, Self::Error> {
        (1e-6..=1e9).contains(&value).then_some(Self(value)).ok_or("expected a number from 0.000001 to a billion")
    }
}

#[derive(Clone, Deserialize)]
#[serde(untagged)]
enum Date {
    Quoted(String),
    Bare(toml_edit::Datetime),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub name: String,
    pub generation: Generation,
    pub fp16_tflops: f64,
    pub fp8_tflops: Option<f64>,
    pub fp4_tflops: Option<f64>,
    pub int8_tops: Option<f64>,
    pub memory_gib: f64,
    pub bandwidth_gb_s: f64,
    /// The bandwidth to the other devices of a node, in one direction.
    pub link_gb_s: f64,
    /// The bandwidth to other nodes, for each device.
    pub network_gb_s: f64,
    pub per_node: usize,
    /// The number of threads that a CPU was measured with.
    pub threads: Option<usize>,
    pub watts: Option<f64>,
    pub usd_per_hour: Option<f64>,
    /// The source and the date of the price.
    pub price_note: String,
    /// The number of these devices that can be had, if it is limited.
    pub supply: Option<usize>,
    pub calibrated: BTreeMap<Engine, Calibration>,
}

impl Entry {
    /// Fills in this entry from `base`. An hourly or purchase price replaces both kinds, and their source and date.
    pub fn over(self, base: Self) -> Self {
        let has_price = self.usd_per_hour.or(self.purchase_usd).is_some();
        let price = if has_price { Self::default() } else { base.clone() };
        Self {
            like: None,
            generation: self.generation.or(base.generation),
            fp16_tflops: self.fp16_tflops.or(base.fp16_tflops),
            fp8_tflops: self.fp8_tflops.or(base.fp8_tflops),
            fp4_tflops: self.fp4_tflops.or(base.fp4_tflops),
            int8_tops: self.int8_tops.or(base.int8_tops),
            memory_gib: self.memory_gib.or(base.memory_gib),
            bandwidth_gb_s: self.bandwidth_gb_s.or(base.bandwidth_gb_s),
            link_gb_s: self.link_gb_s.or(base.link_gb_s),
            network_gb_s: self.network_gb_s.or(base.network_gb_s),
            per_node: self.per_node.or(base.per_node),
            threads: self.threads.or(base.threads),
            watts: self.watts.or(base.watts),
            usd_per_hour: self.usd_per_hour.or(price.usd_per_hour),
            purchase_usd: self.purchase_usd.or(price.purchase_usd),
            lifetime_years: self.lifetime_years.or(base.lifetime_years),
            price_source: self.price_source.or(price.price_source),
            price_date: self.price_date.or(price.price_date),
            supply: self.supply.or(base.supply),
            calibrated: base.calibrated.into_iter().chain(self.calibrated).collect(),
        }
    }

    pub fn resolve(self, name: &str, usd_per_kwh: f64) -> Result<Device, String> {
        let number = |value: Option<Positive>| value.map(|Positive(value)| value);
        let required = |value, field: &str| {
            number(value).ok_or_else(|| format!("`{field}` is missing; add it, or name another device in `like`"))
        };
        let (usd_per_hour, source) = match (number(self.usd_per_hour), number(self.purchase_usd)) {
            (Some(_), Some(_)) => return Err("it has both `usd_per_hour` and `purchase_usd`; keep one".into()),
            (None, Some(usd)) => {
                let years = number(self.lifetime_years).unwrap_or(4.0);
                let power = required(self.watts, "watts")? / 1e3 * usd_per_kwh;
                (Some(usd / years / HOURS_PER_YEAR + power), format!("${usd} over {years} years, and power"))
            }
            (hourly, None) => (hourly, "your catalog".into()),
        };
        let date = self.price_date.map_or("undated".into(), |date| match date {
            Date::Quoted(text) => text,
            Date::Bare(date) => date.to_string(),
        });
        let generation = self.generation.unwrap_or(Generation::Other);
        // The default network is Ethernet of 25 Gbit/s, and the default link is PCIe 4.
        let network_gb_s = number(self.network_gb_s).unwrap_or(3.0);
        Ok(Device {
            name: name.into(),
            generation,
            fp16_tflops: required(self.fp16_tflops, "fp16_tflops")?,
            fp8_tflops: number(self.fp8_tflops),
            fp4_tflops: number(self.fp4_tflops),
            int8_tops: number(self.int8_tops),
            memory_gib: required(self.memory_gib, "memory_gib")?,
            bandwidth_gb_s: required(self.bandwidth_gb_s, "bandwidth_gb_s")?,
            link_gb_s: number(self.link_gb_s).unwrap_or(32.0),
            network_gb_s,
            per_node: self
                .per_node
                .map_or(if generation == Generation::Cpu { 1 } else { 8 }, |count| count.get().into()),
            threads: self.threads.map(|count| count.get().into()),
            watts: number(self.watts),
            usd_per_hour,
            price_note: format!("{}, {date}", self.price_source.unwrap_or(source)).replace(char::is_control, " "),
            supply: self.supply.map(|supply| supply as usize),
            calibrated: self.calibrated,
        })
    }
}

impl Device {
    pub fn is_cpu(&self) -> bool {
        self.generation == Generation::Cpu
    }

    /// Returns whether flowrig runs on this device through CUDA, which needs NVIDIA's Ampere or a later generation.
    pub(crate) fn has_cuda(&self) -> bool {
        matches!(self.generation, Generation::Ampere | Generation::Ada | Generation::Hopper | Generation::Blackwell)
    }

    /// Returns the operations a second in products with such weights. A product runs at the rate of its wider operand,
    /// so a weight-only format gains nothing here, and weights that the device has no instructions for are widened to
    /// 16 bits.
    pub(crate) fn operations(&self, format: Format, engine: Engine) -> f64 {
        let int8_tops = self.int8_tops.or(self.fp8_tflops);
        let rate = match Precision::of(format).on(engine) {
            Precision::Bf16 => None,
            // flowrig quantizes the activations itself, whatever the checkpoint says.
            Precision::Int8 | Precision::Int4 if engine == Engine::Flowrig => int8_tops,
            _ if format.activation_bits > 8 => None,
            Precision::Int8 | Precision::Int4 => int8_tops,
            Precision::Fp8 => self.fp8_tflops,
            Precision::Fp4 if format.activation_bits > 4 => self.fp4_tflops.and(self.fp8_tflops),
            Precision::Fp4 => self.fp4_tflops,
        };
        rate.unwrap_or(self.fp16_tflops) * 1e12
    }
}
