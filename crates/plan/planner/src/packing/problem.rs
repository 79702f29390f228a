//! The packing problem and its solution. A *bucket* is a class of requests, which is cut into equal *slices*, and each
//! slice goes to one *kind* of instance. A *supply* is a limited resource, such as the GPUs of one type.

/// A limit on the work of [`Problem::solve`] that takes about 20 ms in a release build.
pub const QUICK: u64 = THOROUGH / 75;
/// A limit on the work of [`Problem::solve`] that takes about 1.5 s in a release build.
pub const THOROUGH: u64 = 230_000_000;

/// One bucket may fill at most this many instances. Beyond that, rounding errors would be worth whole instances.
pub(crate) const MAX_LOAD: f64 = 1e9;

#[derive(Clone, Debug, PartialEq)]
pub struct Kind {
    /// The cost of one instance.
    pub cost: f64,
    /// For each bucket, the instances that the whole bucket would fill, or `None` if this kind cannot serve it.
    ///
    /// A load that is not from 0 to 10^9 counts as `None`. A load of 0 still needs an instance to run on.
    pub loads: Vec<Option<f64>>,
    /// An index into [`Problem::supplies`], and the units of it that one instance takes.
    pub takes: Option<(usize, u64)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub kinds: Vec<Kind>,
    /// The number of equal slices that each bucket is cut into.
    pub slices: u32,
    /// The units there are of each supply. Several kinds may draw on one.
    pub supplies: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Solution {
    /// The instances of each kind: its summed load rounded up, forgiving an excess of one part in 10^11.
    pub counts: Vec<u64>,
    /// `slices[bucket][kind]` is the number of the bucket's slices that go to that kind.
    pub slices: Vec<Vec<u32>>,
    pub cost: f64,
    /// No solution is cheaper than this. It equals `cost` if optimality was proved, to one part in 10^7.
    pub lower_bound: f64,
}

impl Problem {
    pub(crate) fn buckets(&self) -> usize {
        self.kinds.first().map_or(0, |kind| kind.loads.len())
    }

    pub(super) fn is_well_formed(&self) -> bool {
        self.slices > 0
            && self.kinds.iter().all(|kind| {
                (0.0..f64::INFINITY).contains(&kind.cost)
                    && kind.loads.len() == self.buckets()
                    && kind.takes.is_none_or(|(supply, _)| supply < self.supplies.len())
            })
    }
}
