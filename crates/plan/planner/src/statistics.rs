//! The statistics of latencies, under the names that `vllm bench serve` gives them.

use serde_json::Value;

pub(crate) const PERCENTILES: [(&str, f64); 3] = [("median", 0.5), ("p90", 0.9), ("p99", 0.99)];
/// A latency's bin is its exponent and the first seven bits of its mantissa, which is precise to within 1%.
const DROPPED_BITS: u32 = f64::MANTISSA_DIGITS - 1 - 7;
/// To find its bin, a latency is clamped to between about a microsecond and twelve days.
const LIMITS: [f64; 2] = [1.0 / (1 << 20) as f64, (1 << 20) as f64];

/// Returns the index of the quantile `share` among `count` sorted values.
pub(crate) fn rank(share: f64, count: usize) -> usize {
    (share * count.saturating_sub(1) as f64).round() as usize
}

/// Latencies in seconds and in rising order, each with how often it has occurred.
#[derive(Clone, Debug)]
pub struct Latencies(Vec<(f64, usize)>);

impl Latencies {
    pub fn of(seconds: impl Iterator<Item = f64>) -> Self {
        let mut all = Vec::from_iter(seconds.map(|seconds| (seconds, 1)));
        all.sort_unstable_by(|one, other| one.0.total_cmp(&other.0));
        Self(all)
    }

    fn count(&self) -> usize {
        self.0.iter().map(|(_, count)| count).sum()
    }

    /// Returns the mean of `value` over the latencies. With no latencies it is zero, as in vLLM.
    fn mean_of(&self, value: impl Fn(f64) -> f64) -> f64 {
        self.0.iter().map(|&(seconds, count)| value(seconds) * count as f64).sum::<f64>() / self.count().max(1) as f64
    }

    pub fn mean(&self) -> f64 {
        self.mean_of(|seconds| seconds)
    }

    pub fn at(&self, share: f64) -> f64 {
        let wanted = rank(share, self.count());
        let mut passed = 0;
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
            // Adding zero turns the -0.0 of an empty sum into 0.0.
            figures[format!("{statistic}_{name}_ms")] = (1e3 * seconds + 0.0).into();
        }
    }
}

/// Collects latencies that are too many to keep. Each bin holds their sum and their count.
#[derive(Clone, Debug, Default)]
pub(crate) struct Histogram(Vec<(f64, usize)>);

impl Histogram {
    pub fn add(&mut self, seconds: f64, count: usize) {
        let bin = ((seconds.clamp(LIMITS[0], LIMITS[1]).to_bits() - LIMITS[0].to_bits()) >> DROPPED_BITS) as usize;
        if bin >= self.0.len() {
            self.0.resize(bin + 1, (0.0, 0));
        }
        self.0[bin] = (self.0[bin].0 + seconds * count as f64, self.0[bin].1 + count);
    }

    pub fn sorted(&self) -> Latencies {
        let used = self.0.iter().filter(|(_, count)| *count > 0);
        Latencies(used.map(|&(sum, count)| (sum / count as f64, count)).collect())
    }
}
