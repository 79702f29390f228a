//! The cores that a model runs on.

use std::sync::Arc;

use anyhow::Result;
use flowrig_cpu::{CoreShare, Cpu, Isa, machine};
use flowrig_model::{Decoder, Settings, Weights};
use flowrig_ranks::{Group, Team};
use tracing::info;

use super::launch::rank_prefix;

pub struct Cores {
    pub isa: Isa,
    pub threads: usize,
    share: CoreShare,
    pub group: Option<Arc<Group>>,
}

impl Cores {
    pub fn choose(threads: Option<usize>, group: Option<&Arc<Group>>) -> Result<Self> {
        let share = group.map_or(CoreShare::ALL, |group| group.cores);
        let threads = threads.unwrap_or_else(|| (machine::threads() / share.count).max(1));
        Ok(Self { isa: machine::isa()?, threads, share, group: group.cloned() })
    }

    pub fn start(&self) -> Result<Cpu> {
        let rank = rank_prefix(self.group.as_deref());
        info!("{rank}kernels: {}, threads: {}", self.isa.name(), self.threads);
        Ok(Cpu::on_share(self.isa, self.threads, self.share)?)
    }

    pub fn load(&self, mut cpu: Cpu, weights: &Weights, settings: Settings) -> Result<Decoder<Cpu>> {
        let Some((group, shard)) = self.group.as_ref().zip(weights.shard) else {
            return Ok(Decoder::load(cpu, weights, settings)?);
        };
        let team = Team::new(group, &mut cpu, shard, settings.max_step_tokens)?;
        Ok(Decoder::load_shard(cpu, weights, settings, Box::new(team))?)
    }
}
