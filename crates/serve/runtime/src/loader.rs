//! Loads models onto the hardware that their settings choose.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use flowrig_cpu::machine;
use flowrig_device::backend::{DeviceOptions, Hardware, Memory, Placement, show_bytes};
use flowrig_device::{CacheSettings, Device, Settings};
use flowrig_quant::WeightFormat;
use flowrig_ranks::Group;
use flowrig_runner::{LoadError, Peers, Runner, SingleSequence};
use flowrig_weights::{LinearWeights, Weights};

use crate::automatic::Search;
use crate::budget::Budget;
use crate::files::ModelFiles;
use crate::model::ModelToLoad;
use crate::progress::Progress;
use crate::settings::{DEFAULT_MAX_NUM_SEQS, ModelSettings, WorkerShare};

const MILLION: usize = 1_000_000;

/// A model's settings together with the hardware that it will run on.
pub struct ModelLoader<'a> {
    pub settings: &'a ModelSettings,
    pub hardware: Box<dyn Hardware>,
    pub(crate) group: Option<Arc<Group>>,
    /// This is set while the hardware is an accelerator that `--device auto` has chosen, and may yet give up.
    pub(crate) search: Option<Search>,
}

/// Picks out the settings that backends see.
pub(crate) fn device_options(settings: &ModelSettings, group: Option<&Group>) -> DeviceOptions {
    let has_isa = std::env::var_os(machine::ISA_VARIABLE).is_some_and(|name| !name.is_empty());
    let cache_variable = settings.cpu_kv_cache_bytes.map(|_| "VLLM_CPU_KVCACHE_SPACE");
    DeviceOptions {
        threads: settings.threads,
        float_format: settings.dtype,
        cache_format: settings.kv_cache_dtype,
        cache_bytes: settings.cache_bytes(),
        memory_share: settings.gpu_memory_utilization,
        cpu_variable: cache_variable.or(has_isa.then_some(machine::ISA_VARIABLE)),
        placement: placement(group, settings.ranks.worker),
    }
}

/// Returns this process's place on its host. The ranks of all workers are numbered through, one worker after another.
fn placement(group: Option<&Group>, worker: Option<WorkerShare>) -> Option<Placement> {
    let in_group = group.map(|group| Placement {
        rank: group.rank(),
        on_host: (group.host_rank, group.host_ranks),
        on_cores: (group.cores.index, group.cores.count),
    });
    let Some(worker) = worker else { return in_group };
    let among_workers = |(index, count)| (worker.index * count + index, worker.count * count);
    let on_host = among_workers(in_group.map_or((0, 1), |own| own.on_host));
    Some(Placement { rank: on_host.0, on_host, on_cores: among_workers(in_group.map_or((0, 1), |own| own.on_cores)) })
}

impl<'a> ModelLoader<'a> {
    pub(crate) fn new(settings: &'a ModelSettings, group: Option<Arc<Group>>) -> Result<Self> {
        let hardware = settings.device.choose(&device_options(settings, group.as_deref()))?;
        Ok(Self { settings, hardware, group, search: None })
    }

    /// Returns the most sequences that run at once.
    pub fn max_sequences(&self) -> usize {
        self.settings.max_num_seqs.or(self.hardware.default_sequences()).unwrap_or(DEFAULT_MAX_NUM_SEQS)
    }

    /// Loads the model without an engine, for one sequence of at most `len` tokens.
    pub fn load_single_sequence(&self, files: &ModelFiles, len: usize) -> Result<SingleSequence> {
        let tensors = files.folder.tensors()?;
        let weights = Weights::find(&files.spec, &tensors)?;
        let model = ModelToLoad { max_len: len, ..ModelToLoad::served(self.settings, &weights, &files.model) };
        let sequence = SingleSequence::new(self.load(&[model], 1, false)?.remove(0));
        let held = sequence.max_len();
        ensure!(len <= held, "the KV cache holds {held} tokens, but {len} are needed; raise --kv-cache-memory-bytes");
        Ok(sequence)
    }

    /// Loads models that take turns on the hardware, each with a cache for `sequences` running sequences. The served
    /// model comes last, after any draft model.
    pub(crate) fn load(&self, models: &[ModelToLoad], sequences: usize, counts_experts: bool) -> Result<Vec<Runner>> {
        let hardware = &*self.hardware;
        let cache_sizes = self.divide_memory(models)?;
        hardware.announce();
        let device = hardware.open().map_err(LoadError::Device)?;
        let load = |(model, max_bytes): (&ModelToLoad, usize)| {
            let block_size = self.settings.rounded_block_size();
            // Unless its size is set, the cache is no larger than the running sequences can fill.
            let max_blocks = match self.settings.cache_bytes() {
                Some(_) => usize::MAX,
                None => sequences * (model.max_len.div_ceil(block_size) + 1),
            };
            let format = model.cache_format(hardware);
            let settings = Settings {
                weight_format: model.weight_format(hardware),
                cache: CacheSettings { format, block_size, max_bytes, max_blocks, max_sequences: sequences },
                max_step_tokens: model.step_tokens(hardware, self.settings),
                tokenizer_len: model.tokenizer_len,
                counts_experts,
                tunes: true,
            };
            // The tower comes first, since the cache may take all memory that is left.
            let tower = model.tower.map(|tower| tower.load(hardware, &*device, settings.weight_format, format));
            let tower = tower.transpose().map_err(|error| self.explain(error.into(), model))?.flatten();
            let peers = self.group.as_ref().map(|group| group.peers(model.weights, &settings));
            let runner = self.load_weights(&*device, model.weights, &settings, peers);
            let mut runner = runner.map_err(|error| self.explain(error, model))?;
            tower.into_iter().for_each(|tower| runner.add_tower(tower));
            Ok(runner)
        };
        models.iter().zip(cache_sizes).map(load).collect()
    }

    /// Reads the weights onto the device, and shows how far that has come.
    fn load_weights(
        &self,
        device: &dyn Device,
        weights: &Weights,
        settings: &Settings,
        peers: Option<Box<dyn Peers>>,
    ) -> Result<Runner, LoadError> {
        let order = || {
            let found = AtomicUsize::new(0);
            let position = || found.load(Ordering::Relaxed);
            let work = || weights.ordered_for_int4(self.settings.threads, &found);
            Progress::watch("layers examined for int4", weights.int4_order_count(), position, work)
        };
        let ordered = (settings.weight_format == Some(WeightFormat::Int4)).then(order).transpose()?;
        let weights = ordered.as_ref().unwrap_or(weights);
        let count = weights.linears().map(LinearWeights::weight_count).sum::<usize>() / MILLION;
        let position = || weights.weights_opened() / MILLION;
        Progress::watch("million weights loaded", count, position, || Runner::load(device, weights, settings, peers))
    }

    /// Logs the models, and returns the most memory for the cache of each.
    pub(crate) fn divide_memory(&self, models: &[ModelToLoad]) -> Result<Vec<usize>> {
        let sizes = models.iter().map(|model| model.announce(&*self.hardware, self.settings));
        let budget = Budget {
            weight_bytes: sizes.sum::<Result<usize>>()?,
            memory: self.hardware.memory(),
            host_bytes: self.host_bytes(),
            cache_bytes: self.settings.cache_bytes(),
        };
        let values_per_token = Vec::from_iter(models.iter().map(|model| model.weights.program.kv_values_per_token()));
        budget.divide(&values_per_token, models[models.len() - 1].smaller_weights())
    }

    /// Returns this process's part of the host's memory.
    fn host_bytes(&self) -> usize {
        match (self.settings.ranks.worker, &self.group) {
            (Some(worker), group) => worker.memory / group.as_ref().map_or(1, |group| group.host_ranks),
            (None, Some(group)) => group.memory,
            (None, None) => machine::available_memory(),
        }
    }

    /// Adds advice to the error of an accelerator that has run out of memory.
    fn explain(&self, error: LoadError, model: &ModelToLoad) -> anyhow::Error {
        let is_out_of_memory = matches!(&error, LoadError::Device(error) if error.kind() == ErrorKind::OutOfMemory);
        if !is_out_of_memory || self.hardware.memory() == Memory::Host {
            return error.into();
        }
        anyhow::Error::from(error).context(format!(
            "the model does not fit into the free memory of {}: its weights alone need {}; use {}, more ranks, or --device cpu",
            self.hardware.name(),
            show_bytes(model.weight_bytes(&*self.hardware)),
            model.smaller_weights()
        ))
    }
}
