//! Routing by size: which pool of workers gets a prompt of some length.

use std::fmt;
use std::str::FromStr;

const MAX_WEIGHT: u32 = 1_000_000;
const MAX_NAME_BYTES: usize = 63;

/// Prompts from `min_tokens` up to the next route's go to these pools. A flag writes it as `TOKENS:POOL[=WEIGHT],...`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SizeRoute {
    pub min_tokens: usize,
    /// Each pool has its name and its weight. There is at least one, and no weight is zero.
    pub pools: Vec<(String, u32)>,
}

pub fn is_pool_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

impl FromStr for SizeRoute {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let pool = |text: &str| {
            let (name, weight) = text.split_once('=').unwrap_or((text, "1"));
            let weight = weight.parse().ok().filter(|weight| (1..=MAX_WEIGHT).contains(weight))?;
            is_pool_name(name).then(|| (name.into(), weight))
        };
        let route = text.split_once(':').and_then(|(tokens, pools)| {
            Some(Self { min_tokens: tokens.parse().ok()?, pools: pools.split(',').map(pool).collect::<Option<_>>()? })
        });
        route.ok_or("expected TOKENS:POOL, or with shares from 1 to 1000000 as in 1024:small=1,large=3")
    }
}

impl fmt::Display for SizeRoute {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let pools = match &self.pools[..] {
            [(name, _)] => name.clone(),
            pools => Vec::from_iter(pools.iter().map(|(name, weight)| format!("{name}={weight}"))).join(","),
        };
        write!(formatter, "{}:{pools}", self.min_tokens)
    }
}

#[derive(Default)]
pub struct SizeRouter {
    /// The routes are sorted by length. Each comes with one credit counter for each of its pools, which drive a smooth
    /// weighted round robin as in nginx.
    routes: Vec<(SizeRoute, Vec<i64>)>,
}

impl SizeRouter {
    pub fn new(routes: &[SizeRoute]) -> Self {
        let mut routes = Vec::from_iter(routes.iter().map(|route| (route.clone(), vec![0; route.pools.len()])));
        routes.sort_by_key(|(route, _)| route.min_tokens);
        Self { routes }
    }

    /// Returns the pool whose turn it is, or `None` if no route starts this low.
    pub fn choose(&mut self, tokens: usize) -> Option<&str> {
        let (route, credits) = self.routes.iter_mut().rfind(|(route, _)| route.min_tokens <= tokens)?;
        let weights = route.pools.iter().map(|&(_, weight)| i64::from(weight));
        credits.iter_mut().zip(weights.clone()).for_each(|(credit, weight)| *credit += weight);
        let next = (0..credits.len()).rev().max_by_key(|&pool| credits[pool])?;
        credits[next] -= weights.sum::<i64>();
        Some(&route.pools[next].0)
    }
}
