//! The statistics of latencies, under the names that `vllm bench serve` gives them.

use serde_json::Value;

pub(crate) const PERCENTILES: [(&str, f64); 3] = [("median", 0.5), ("p90", 0.9), ("p99", 0.99)];
/// A bin is as wide as the seventh binary digit, and none lies outside about a microsecond and twelve days.
const DROPPED_BITS: u32 = f64::MANTISSA_DIGITS - 1 - 7;
const LIMITS: [f64; 2] = [1.0 / (1 << 20) as f64, (1 << 20) as f64];

/// Of the value that `share` of `count` sorted ones do not exceed.
pub(crate) fn rank(share: f64, count: usize) -> usize {
    (share * count.saturating_sub(1) as f64).round() as usize
}

/// Seconds, each with how often it has occurred.
#[derive(Clone, Debug)]
pub struct Sorted(Vec<(f64, usize)>);

impl Sorted {
    pub fn of(seconds: impl Iterator<Item = f64>) -> Self {
        let mut all = Vec::from_iter(seconds.map(|seconds| (seconds, 1)));
        all.sort_unstable_by(|one, other| one.0.total_cmp(&other.0));
        Self(all)
    }

    fn count(&self) -> usize {
        self.0.iter().map(|(_, count)| count).sum()
    }

    /// Zero if there are none, as in vLLM.
    fn mean_of(&self, value: impl Fn(f64) -> f64) -> f64 {
        self.0.iter().map(|&(seconds, count)| value(seconds) * count as f64).sum::<f64>() / self.count().max(1) as f64
    }

    pub fn mean(&self) -> f64 {
        self.mean_of(|seconds| seconds)
    }

    pub fn at(&self, share: f64) -> f64 {
        let (wanted, mut passed) = (rank(share, self.count()), 0);
        let reaches = |&&(_, count): &&(f64, usize)| {
            passed += count;
            passed > wanted
        };
        self.0.iter().find(reaches).map_or(0.0, |&(seconds, _)| seconds)
    }

    pub fn write(&self, name: &str, figures: &mut Value) {
        let mean = self.mean();
        let moments = [("mean", mean), ("std", self.mean_of(|seconds| (seconds - mean).powi(2)).sqrt())];
        for (statistic, seconds) in moments.into_iter().chain(PERCENTILES.map(|(name, share)| (name, self.at(share)))) {
            figures[format!("{statistic}_{name}_ms")] = (1e3 * seconds + 0.0).into();
        }
    }
}

/// For latencies that are too many to keep. Each bin has their sum and count.
#[derive(Clone, Debug, Default)]
pub(crate) struct Spread(Vec<(f64, usize)>);

impl Spread {
    pub fn add(&mut self, seconds: f64, count: usize) {
        let bin = ((seconds.clamp(LIMITS[0], LIMITS[1]).to_bits() - LIMITS[0].to_bits()) >> DROPPED_BITS) as usize;
        if bin >= self.0.len() {
            self.0.resize(bin + 1, (0.0, 0));
        }
        self.0[bin] = (self.0[bin].0 + seconds * count as f64, self.0[bin].1 + count);
    }

    pub fn sorted(&self) -> Sorted {
        let used = self.0.iter().filter(|(_, count)| *count > 0);
        Sorted(used.map(|&(sum, count)| (sum / count as f64, count)).collect())
    }
}
