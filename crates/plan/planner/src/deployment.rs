//! A deployment is one or more pools of replicas behind a router.

use std::collections::BTreeMap;
use std::fmt;

use flowrig_router::routing::{Policy, SizeRoute};

use crate::confidence::is_measured;
use crate::{Device, Replica};

/// A number of identical replicas. A replica is one copy of the model, on one or more devices.
#[derive(Clone, Debug)]
pub struct Group {
    pub replica: Replica,
    pub count: usize,
}

/// A named set of replicas that the router can send a request to.
#[derive(Clone, Debug)]
pub struct Pool {
    pub name: String,
    pub workers: Group,
    /// In split serving, these replicas compute the prompts of `workers`.
    pub prefill: Option<Group>,
}

#[derive(Clone, Debug)]
pub struct Deployment {
    /// There is at least one pool.
    pub pools: Vec<Pool>,
    /// These send prompts to pools by their length. A prompt that none covers goes to the first pool.
    pub routes: Vec<SizeRoute>,
    pub policy: Policy,
}

impl Group {
    pub fn devices(&self) -> usize {
        self.count * self.replica.setup.devices()
    }
}

impl Pool {
    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        std::iter::once(&self.workers).chain(&self.prefill)
    }

    /// Returns the pool's groups, each with its role if the pool is split.
    pub fn roles(&self) -> impl Iterator<Item = (Option<&'static str>, &Group)> {
        ["decode", "prefill"].into_iter().map(|role| self.prefill.as_ref().map(|_| role)).zip(self.groups())
    }
}

impl Deployment {
    pub fn of_one_pool(workers: Group, prefill: Option<Group>, policy: Policy) -> Self {
        Self { pools: vec![Pool { name: "default".into(), workers, prefill }], routes: Vec::new(), policy }
    }

    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.pools.iter().flat_map(Pool::groups)
    }

    fn groups_mut(&mut self) -> impl Iterator<Item = &mut Group> {
        self.pools.iter_mut().flat_map(|pool| std::iter::once(&mut pool.workers).chain(&mut pool.prefill))
    }

    /// Returns each type of device, with how many of it all the replicas take together.
    pub(crate) fn devices(&self) -> Vec<(&Device, usize)> {
        let mut devices: Vec<(&Device, usize)> = Vec::new();
        for group in self.groups() {
            let device = &group.replica.setup.device;
            match devices.iter_mut().find(|(known, _)| known.name == device.name) {
                Some((_, count)) => *count += group.devices(),
                None => devices.push((device, group.devices())),
            }
        }
        devices
    }

    pub(crate) fn device_counts(&self) -> BTreeMap<&str, usize> {
        self.devices().into_iter().map(|(device, count)| (&*device.name, count)).collect()
    }

    /// Returns whether each group's engine has been measured on its device.
    pub(crate) fn is_measured(&self) -> bool {
        self.groups().all(|group| is_measured(&group.replica.setup.device, group.replica.setup.engine))
    }

    /// Returns the type of device that all groups use, or `None` for a mix.
    pub fn sole_device(&self) -> Option<&Device> {
        let first = &self.pools[0].workers.replica.setup.device;
        self.groups().all(|group| group.replica.setup.device.name == first.name).then_some(first)
    }

    /// Returns whether it has neither a pipeline nor split serving.
    pub(crate) fn is_plain(&self) -> bool {
        self.pools.iter().all(|pool| pool.prefill.is_none() && pool.workers.replica.setup.pipeline_parallel == 1)
    }

    pub(crate) fn with_counts(&self, counts: &[usize]) -> Self {
        let mut deployment = self.clone();
        deployment.groups_mut().zip(counts).for_each(|(group, &count)| group.count = count);
        deployment
    }

    /// Returns the deployment with steps that take `factor` times as long.
    pub(crate) fn slowed(&self, factor: f64) -> Self {
        let mut deployment = self.clone();
        deployment.groups_mut().for_each(|group| group.replica.cost.slowdown *= factor);
        deployment
    }

    pub(crate) fn counts(&self) -> Vec<usize> {
        self.groups().map(|group| group.count).collect()
    }

    /// Returns whether the deployment uses no more devices of any type than the catalog says can be had.
    pub(crate) fn is_within_supply(&self) -> bool {
        self.devices().into_iter().all(|(device, count)| device.supply.is_none_or(|supply| count <= supply))
    }

    /// Returns the hourly cost, or `None` if a device has no price.
    pub fn usd_per_hour(&self) -> Option<f64> {
        self.groups().map(|group| Some(group.replica.usd_per_hour()? * group.count as f64)).sum()
    }

    /// Returns the hourly cost without the rounding error of a sum of prices.
    pub(crate) fn rounded_usd_per_hour(&self) -> Option<f64> {
        self.usd_per_hour().map(|usd| (usd * 1e6).round() / 1e6)
    }
}

impl fmt::Display for Deployment {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let group = |group: &Group| format!("{} x {}", group.count, group.replica.setup);
        let pool = |pool: &Pool| match &pool.prefill {
            Some(prefill) => format!("{} for prefill + {} for decode", group(prefill), group(&pool.workers)),
            None => group(&pool.workers),
        };
        formatter.write_str(&Vec::from_iter(self.pools.iter().map(pool)).join(" + "))
    }
}
