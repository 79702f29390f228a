//! A command's place among the ranks that a launcher has started, if any.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use flowrig_checkpoint::Folder;
use flowrig_cpu::machine;
use flowrig_model::{Tally, Weights, read_spec};
use flowrig_ranks::{Count, Group, Load, Terms, launched_ranks};
use flowrig_spec::{Layout, ModelSpec, Shard};
use tracing::{info, warn};

use super::counts::{self, Record, Recorder};
use super::{Hardware, Part, SmallFiles, card};
use crate::cli::{DeviceKind, ModelOptions};

/// It outlives the command's engine.
#[derive(Default)]
pub struct Launch {
    pub group: Option<Arc<Group>>,
    recorder: OnceLock<Recorder>,
}

impl Launch {
    /// Runs `lead` on rank 0, or where there are no ranks. The others follow it until it has ended.
    pub fn run(
        &mut self,
        options: &ModelOptions,
        step_timeout: Duration,
        drains: bool,
        lead: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let launched = launched_ranks();
        let wanted = options.ranks.count(launched.unwrap_or(1));
        if wanted == 1 {
            if let Some(ranks @ 2..) = launched {
                warn!("each of these {ranks} ranks runs a model of its own; --tensor-parallel-size {ranks} shares one");
            }
            return lead(self);
        }
        ensure!(
            launched.is_some(),
            "{}, so start flowrig with `mpiexec -n {wanted} flowrig ...`; `pip install mpich` installs that",
            asking_for(wanted)
        );
        let (settings, max_silence) = (settings(options)?, options.ranks.distributed_timeout_seconds);
        let group = Arc::new(Group::join(Terms { settings, max_silence, step_timeout, drains })?);
        self.group = Some(Arc::clone(&group));
        if group.rank() > 0 {
            follow(&group, options).unwrap_or_else(|error| group.fail(format!("{error:#}")));
            return Ok(());
        }
        if let Some(difference) = group.difference() {
            bail!("{difference}; make them the same");
        }
        let (size, wanted) = (group.size(), options.ranks.count(group.size()));
        ensure!(size == wanted, "{}, but MPI has {size}; make them the same", asking_for(wanted));
        lead(self)
    }

    /// Has the other ranks load their shards, and returns that of rank 0.
    pub(super) fn spread(&self, files: &SmallFiles, options: &ModelOptions) -> Result<Option<Shard>> {
        let has_experts = files.spec.layers.iter().any(|layer| layer.feed_forward.routing.is_some());
        let is_spread = self.group.as_ref().is_some_and(|group| layout(options, group).spreads_experts);
        if options.ranks.enable_expert_parallel && !(has_experts && is_spread) {
            info!("--enable-expert-parallel has nothing to spread: that needs experts, and several ranks in a stage");
        }
        let counts = options.ranks.expert_counts.as_ref().map(|path| counts::read(path, &files.spec)).transpose()?;
        let Some(group) = &self.group else { return Ok(None) };
        let load = Load {
            fingerprint: files.folder.fingerprint()?,
            max_len: files.model.limits.max_model_len,
            counts,
            wants_counts: options.ranks.record_expert_counts.is_some(),
        };
        let shard = shard(&files.spec, options, group, &load)?;
        group.order_load(load)?;
        Ok(Some(shard))
    }

    pub(super) fn record(&self, record: Record, tallies: Vec<Tally>) {
        let group = self.group.clone();
        let read =
            move || tallies.iter().flat_map(Count::of).chain(group.iter().flat_map(|group| group.counts())).collect();
        self.recorder.get_or_init(|| record.keep(read));
    }

    /// If a rank has failed, this ends all of them, and does not return.
    pub fn end(self) {
        self.group.iter().for_each(|group| group.leave());
    }
}

/// What a line of the log starts with.
pub(super) fn rank_prefix(group: Option<&Group>) -> String {
    group.map(|group| format!("rank {}: ", group.rank())).unwrap_or_default()
}

fn asking_for(ranks: usize) -> String {
    format!("--tensor-parallel-size, or its default, times --pipeline-parallel-size asks for {ranks} ranks")
}

fn layout(options: &ModelOptions, group: &Group) -> Layout {
    let (tensor, pipeline) = (options.ranks.tensor_size(group.size()), options.ranks.pipeline_parallel_size);
    Layout { tensor, pipeline, spreads_experts: options.ranks.enable_expert_parallel && tensor > 1 }
}

fn shard(spec: &ModelSpec, options: &ModelOptions, group: &Group, load: &Load) -> Result<Shard> {
    Ok(spec.shard(layout(options, group), group.rank(), load.counts.as_ref())?)
}

/// What decides a shard or its arithmetic. Threads, memory and the model's path may differ from host to host.
fn settings(options: &ModelOptions) -> Result<Vec<(String, String)>> {
    fn name(value: impl ValueEnum) -> Option<String> {
        Some(value.to_possible_value()?.get_name().to_owned())
    }
    let (number, ranks) = (|number: usize| Some(number.to_string()), &options.ranks);
    let is_cut = ranks.tensor_size(launched_ranks().unwrap_or(1)) > 1;
    let gpu = if let DeviceKind::Gpu(index) = options.device {
        Some(card::adapters(options, index)?.remove(0))
    } else {
        None
    };
    let settings = [
        ("--device", Some(if gpu.is_some() { "gpu" } else { "cpu" }.into())),
        // Each rank of a stage routes every row.
        ("the GPU", gpu.filter(|_| is_cut).map(|adapter| adapter.identity())),
        ("--tensor-parallel-size", ranks.tensor_parallel_size.and_then(number)),
        ("--pipeline-parallel-size", number(ranks.pipeline_parallel_size)),
        ("--enable-expert-parallel", ranks.enable_expert_parallel.then(|| "set".into())),
        ("--quantization", options.quantization.and_then(name)),
        ("--dtype", name(options.dtype)),
        ("--kv-cache-dtype", name(options.kv_cache_dtype)),
        ("--max-model-len", options.max_model_len.and_then(number)),
        ("--max-num-seqs", number(options.max_num_seqs)),
        ("--max-num-batched-tokens", options.max_num_batched_tokens.and_then(number)),
        ("--block-size", number(options.block_size)),
        // Which rank of a stage computes a row depends on the batch.
        ("the instruction set (FLOWRIG_ISA)", is_cut.then_some(machine::isa()?.name().into())),
    ];
    Ok(settings.map(|(name, value)| (name.into(), value.unwrap_or_else(|| "not set".into()))).into())
}

fn follow(group: &Arc<Group>, options: &ModelOptions) -> Result<()> {
    let Some(load) = group.await_load()? else { return Ok(()) };
    let folder = Folder::locate(options.name(), options.revision.as_deref())?;
    ensure!(
        folder.fingerprint()? == load.fingerprint,
        "the files of {:?} are not those of rank 0; give all ranks the same model and --revision",
        options.name()
    );
    let (spec, tensors) = (read_spec(&folder)?.up_to(load.max_len), folder.tensors()?);
    let shard = shard(&spec, options, group, &load)?;
    let weights = &Weights::find(&spec, &tensors)?.cut(&shard);
    let (name, quantization, max_len) = (options.name(), options.quantization, load.max_len);
    let part = Part { role: "model", name, weights, quantization, max_len, tokenizer_len: 0 };
    Hardware::choose(options, Some(group))?.follow(options, part, group, &load)
}
