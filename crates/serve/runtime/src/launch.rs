//! A process's place among the ranks that an MPI launcher has started, if any. Rank 0 runs the command, and the others
//! load their shards and repeat its steps.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use flowrig_checkpoint::Folder;
use flowrig_device::ExpertCounter;
use flowrig_ranks::{ExpertCount, Group, GroupSettings, Load, launched_ranks};
use flowrig_spec::Shard;
use flowrig_weights::Weights;
use tracing::{info, warn};

use crate::expert_counts::{self, CountsFile, Recorder};
use crate::files::ModelFiles;
use crate::head::HeadFiles;
use crate::loader::ModelLoader;
use crate::model::ModelToLoad;
use crate::settings::ModelSettings;
use crate::{dummy, terms};

/// This process's membership of an MPI job, if it has one. It has to outlive the engine, since the ranks can leave MPI
/// only once the engine has stopped.
#[derive(Default)]
pub struct Launch {
    pub(crate) group: Option<Arc<Group>>,
    recorder: OnceLock<Recorder>,
}

/// What a command needs of its ranks.
#[derive(Clone, Copy)]
pub struct LaunchOptions {
    /// Ranks wait this long for each other within a step.
    pub step_timeout: Duration,
    /// Whether rank 0 finishes its requests after a stop signal, for which it needs the others.
    pub drains: bool,
    /// Whether the model exchanges KV with other workers.
    pub transfers_kv: bool,
}

impl Launch {
    /// Runs `lead` on rank 0, or where there are no ranks. The others follow it until it has ended.
    pub fn run(
        &mut self,
        settings: &ModelSettings,
        LaunchOptions { step_timeout, drains, transfers_kv }: LaunchOptions,
        lead: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let launched = launched_ranks();
        let layout = settings.ranks.layout(launched.unwrap_or(1));
        if layout.ranks() == 1 {
            if let Some(ranks @ 2..) = launched {
                warn!("each of these {ranks} ranks runs a model of its own; --tensor-parallel-size {ranks} shares one");
            }
            return lead(self);
        }
        // The ranks compare their settings (the *terms*) as they join. Under tensor parallelism their hardware must
        // match too, since which rank computes a row depends on the batch. Pipeline stages may have different hardware,
        // except in split serving, where workers compare only the hardware of rank 0.
        let terms = terms::of_ranks(settings, layout.tensor > 1 || transfers_kv)?;
        let max_silence = settings.ranks.timeout;
        let group = Arc::new(Group::join(GroupSettings { settings: terms, max_silence, step_timeout, drains })?);
        self.group = Some(Arc::clone(&group));
        if group.rank() > 0 {
            follow(&group, settings).unwrap_or_else(|error| group.fail(format!("{error:#}")));
            return Ok(());
        }
        if let Some(difference) = group.difference() {
            bail!("{difference}; make them the same");
        }
        let wanted = settings.ranks.layout(group.size()).ranks();
        ensure!(group.size() == wanted, "{}, but MPI has {}; make them the same", asking_for(wanted), group.size());
        lead(self)
    }

    /// Says whether another rank has had a stop signal.
    pub fn is_asked_to_stop(&self) -> bool {
        self.group.as_ref().is_some_and(|group| group.is_asked_to_stop())
    }

    /// Has the other ranks load their shards, and returns the shard of rank 0.
    pub(crate) fn spread(&self, files: &ModelFiles, settings: &ModelSettings) -> Result<Option<Shard>> {
        let ranks = &settings.ranks;
        let layout = ranks.layout(self.group.as_ref().map_or(1, |group| group.size()));
        if ranks.expert_parallel && !(files.spec.has_experts() && layout.spreads_experts) {
            info!("--enable-expert-parallel has nothing to spread: that needs experts, and several ranks in a stage");
        }
        let counts = ranks.expert_counts.as_ref().map(|path| expert_counts::read(path, &files.spec)).transpose()?;
        let Some(group) = &self.group else { return Ok(None) };
        let fingerprint = fingerprint(&files.folder, files.head.as_ref())?;
        let shard = files.spec.shard(layout, group.rank(), counts.as_ref())?;
        let max_len = files.model.limits.max_model_len;
        group.order_load(Load { fingerprint, max_len, counts, wants_counts: ranks.record_expert_counts.is_some() })?;
        Ok(Some(shard))
    }

    /// Keeps `file` up to date with this rank's `counters` and with what the other ranks report.
    pub(crate) fn record_expert_counts(&self, file: CountsFile, counters: Vec<ExpertCounter>) {
        let group = self.group.clone();
        let read = move || {
            counters.iter().flat_map(ExpertCount::of).chain(group.iter().flat_map(|group| group.counts())).collect()
        };
        self.recorder.get_or_init(|| file.keep_updated(read));
    }

    /// Leaves MPI. If a rank has failed, this ends all of them, and does not return.
    pub fn end(self) {
        self.group.iter().for_each(|group| group.leave());
    }
}

fn asking_for(ranks: usize) -> String {
    format!("--tensor-parallel-size, or its default, times --pipeline-parallel-size asks for {ranks} ranks")
}

/// Returns what the ranks compare to know that they have the same weights.
fn fingerprint(folder: &Folder, head: Option<&HeadFiles>) -> Result<String> {
    Ok(folder.fingerprint()? + &head.map(HeadFiles::identity).transpose()?.unwrap_or_default())
}

/// Loads this rank's shard when rank 0 says so, and repeats its steps until it stops.
fn follow(group: &Arc<Group>, settings: &ModelSettings) -> Result<()> {
    let Some(load) = group.await_load()? else { return Ok(()) };
    let name = &settings.model;
    let (folder, spec, _) = dummy::locate(settings)?;
    let spec = spec.up_to(load.max_len);
    let head = HeadFiles::read(settings, &folder, &spec, load.max_len)?;
    ensure!(
        fingerprint(&folder, head.as_ref())? == load.fingerprint,
        "the files of {name:?} are not those of rank 0; give all ranks the same model and --revision, and the \
         same head in --speculative-config"
    );
    let tensors = folder.tensors()?;
    let shard = spec.shard(settings.ranks.layout(group.size()), group.rank(), load.counts.as_ref())?;
    let weights = Weights::find(&spec, &tensors)?.cut(&shard);
    let weights = &head.iter().try_fold(weights, |weights, head| head.attach(weights, &tensors))?;
    // Only rank 0 samples, so the others need no tokenizer.
    let quantization = settings.quantization;
    let model = ModelToLoad {
        role: "model",
        name,
        weights,
        tower: None,
        quantization,
        max_len: load.max_len,
        tokenizer_len: 0,
    };
    let loader = ModelLoader::new(settings, Some(Arc::clone(group)))?;
    let runner = loader.load(&[model], loader.max_sequences(), load.wants_counts)?.remove(0);
    loader.hardware.thread_setup()();
    Ok(group.follow(runner, &load)?)
}
