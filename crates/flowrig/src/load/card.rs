//! The GPU that a model runs on.

use std::io::ErrorKind;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flowrig_gpu::{Adapter, Gpu, Kind, weight_bytes};
use flowrig_model::{Decoder, LoadError, Settings, Weights};
use flowrig_quant::{CacheFormat, FloatFormat};
use flowrig_ranks::{Group, Mediated};
use tracing::{info, warn};

use super::hardware::smaller_weights;
use super::launch::rank_prefix;
use crate::cli::ModelOptions;
use crate::sizes::show_bytes;

pub struct Card {
    pub adapter: Adapter,
    pub group: Option<Arc<Group>>,
}

/// The one with this index, or else those that are like the best. A GPU may be listed once for each API.
pub(super) fn adapters(options: &ModelOptions, index: Option<usize>) -> Result<Vec<Adapter>> {
    let mut all = Adapter::all(options.gpu_memory_share()?)?;
    let (count, best) = (all.len(), all[0].to_string());
    let Some(index) = index else {
        all.retain(|adapter| adapter.to_string() == best);
        return Ok(all);
    };
    let found = all.into_iter().nth(index).map(|adapter| vec![adapter]);
    found.with_context(|| format!("there is no gpu:{index}; `flowrig devices` lists gpu:0 to gpu:{}", count - 1))
}

impl Card {
    /// The ranks of a host take its GPUs in turn.
    pub fn choose(options: &ModelOptions, index: Option<usize>, group: Option<&Arc<Group>>) -> Result<Self> {
        if let Some(format @ (CacheFormat::Int8 | CacheFormat::Int4)) = options.kv_cache_dtype.format() {
            bail!("a GPU has no {format} KV cache; drop --kv-cache-dtype, or use --device cpu");
        }
        let (mut alike, (rank, ranks)) =
            (adapters(options, index)?, group.map_or((0, 1), |group| (group.host_rank, group.host_ranks)));
        ensure!(
            index.is_some()
                || ranks <= alike.len()
                || alike[0].kind() != Kind::Discrete
                || options.cache_bytes().is_some(),
            "{ranks} ranks share {} GPUs, and the first cache would take all that is free; start fewer, or set --kv-cache-memory-bytes",
            alike.len()
        );
        Ok(Self { adapter: alike.swap_remove(rank % alike.len()), group: group.cloned() })
    }

    pub fn announce(&self, options: &ModelOptions) {
        let rank = rank_prefix(self.group.as_deref());
        info!("{rank}GPU: {}", self.adapter);
        let asked = [options.dtype.format().map(CacheFormat::Float), options.kv_cache_dtype.format()];
        if asked.into_iter().flatten().any(|format| format != FloatFormat::F16.into()) {
            warn!("--dtype and --kv-cache-dtype have no effect on a GPU, which uses f16");
        }
    }

    pub fn load(
        &self,
        options: &ModelOptions,
        weights: &Weights,
        settings: Settings,
        keeps_tallies: bool,
    ) -> Result<Decoder<Gpu>> {
        let load = || {
            let mut gpu = Gpu::new(&self.adapter)?.with_tallies(keeps_tallies);
            let Some((group, shard)) = self.group.as_ref().zip(weights.shard) else {
                return Decoder::load(gpu, weights, settings);
            };
            let peers = Mediated::new(group, &mut gpu, shard, settings.max_step_tokens)?;
            Decoder::load_shard(gpu, weights, settings, Box::new(peers))
        };
        load().map_err(|error| match error {
            LoadError::Device(error) if error.kind() == ErrorKind::OutOfMemory => anyhow!(
                "the model does not fit into the free memory of {}: its weights alone need {}; use {}, more ranks, or --device cpu",
                self.adapter.name(),
                show_bytes(weight_bytes(weights, settings.weight_format)),
                smaller_weights(options, weights)
            ),
            error => error.into(),
        })
    }
}
