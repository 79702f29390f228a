//! `--device auto` takes the first accelerator that is sure to be faster, on which the model fits, passes its [`Trial`]
//! and loads. If there is none, it takes the CPU.

use std::collections::VecDeque;
use std::io::ErrorKind;

use anyhow::{Result, anyhow, ensure};
use flowrig_cpu::machine;
use flowrig_device::backend::{Backend, Candidates, DeviceOptions, Hardware, show_bytes};
use flowrig_runner::LoadError;
use flowrig_weights::Weights;
use tracing::{info, warn};

use crate::backends::{ACCELERATORS, DeviceChoice, HOST};
use crate::budget::DRAFT_CACHE_BYTES;
use crate::draft::DraftFiles;
use crate::files::ModelFiles;
use crate::loader::{ModelLoader, device_options};
use crate::model::ModelToLoad;
use crate::settings::{DraftMethod, ModelSettings, Speculation};
use crate::trial::{Trial, is_hang};

/// A model fits if there is room for a KV cache of this many tokens, or of its whole context if that is shorter.
const MIN_CACHE_TOKENS: usize = 8192;
/// If this variable is 1, a GPU that `--device` names gets no trial.
const SKIP_VARIABLE: &str = "FLOWRIG_SKIP_GPU_CHECK";

impl ModelLoader<'_> {
    /// Makes the choice for `--device auto`, or checks the accelerator that the settings name against the CPU. Both
    /// need the model's files.
    pub fn settle(mut self, files: &ModelFiles) -> Result<Self> {
        if let DeviceChoice::Auto = self.settings.device {
            self.search = Some(Search { backends: ACCELERATORS.iter().copied().collect(), ..Search::default() });
            self.take_next(files)?;
        } else if self.hardware.needs_trial() {
            self.check(files)?;
        }
        Ok(self)
    }

    /// Calls `load`. If that fails on an accelerator that `--device auto` has chosen, it is called again with the next.
    pub fn retrying<T>(&mut self, files: &ModelFiles, mut load: impl FnMut(&Self) -> Result<T>) -> Result<T> {
        loop {
            let error = match load(self) {
                Err(error) => error,
                loaded => return loaded,
            };
            let Some((search, cause)) = self.search.as_mut().zip(error.downcast_ref::<LoadError>()) else {
                return Err(error);
            };
            warn!("--device auto leaves out {}: {error:#}", self.hardware);
            let lacks_room = !matches!(cause, LoadError::Device(cause) if cause.kind() != ErrorKind::OutOfMemory);
            if lacks_room || is_hang(&error) {
                search.ruled_out.push(self.hardware.name());
            }
            self.take_next(files)?;
        }
    }

    /// Moves on to the next usable accelerator, or for good to the CPU.
    fn take_next(&mut self, files: &ModelFiles) -> Result<()> {
        let options = device_options(self.settings, self.group.as_deref());
        // This lets go of the accelerator before, which the next may be by another name.
        self.hardware = HOST.choose(None, &options)?;
        let mut search = self.search.take().unwrap_or_default();
        if let Some(chosen) = search.next(files, self.settings, &options)? {
            info!("--device auto takes {}: the model fits, and its check agrees with the CPU", chosen.name());
            self.hardware = chosen;
            self.search = Some(search);
        } else {
            search.reasons.dedup();
            info!("--device auto takes the CPU, since {}", search.reasons.join(", and "));
        }
        Ok(())
    }

    /// Gives the accelerator that the settings name its trial.
    fn check(&mut self, files: &ModelFiles) -> Result<()> {
        let is_binding = self.hardware.must_pass_trial();
        let is_skipped = std::env::var_os(SKIP_VARIABLE).is_some_and(|value| value == "1");
        if is_skipped || self.group.is_some() && !is_binding {
            return Ok(());
        }
        let mut configurations = self.hardware.configurations();
        if self.group.is_some() {
            // Only rank 0 gets here, and the ranks have agreed on the first configuration.
            configurations.truncate(1);
        }
        match Trial::default().first_passing(configurations, files, self.settings) {
            Ok(hardware) => self.hardware = hardware,
            Err(reason) if is_binding => {
                let advice = format!("use another --device, or set {SKIP_VARIABLE}=1 and risk wrong tokens");
                return Err(anyhow!("{reason:#}; {advice}"));
            }
            Err(reason) => warn!("{reason:#}; this GPU may give wrong tokens, and --device cpu is safe"),
        }
        Ok(())
    }
}

/// What `--device auto` has yet to try, and what it has learnt.
#[derive(Default)]
pub(crate) struct Search {
    backends: VecDeque<&'static dyn Backend>,
    candidates: VecDeque<Box<dyn Hardware>>,
    /// These name the GPUs that lack the memory or run a kernel that hangs, which another backend must not try again.
    ruled_out: Vec<String>,
    /// These say why each backend so far has nothing to offer.
    reasons: Vec<String>,
    trial: Trial,
}

impl Search {
    /// Returns the next candidate that has room for the model, in the first of its configurations that passes the
    /// trial.
    fn next(
        &mut self,
        files: &ModelFiles,
        settings: &ModelSettings,
        options: &DeviceOptions,
    ) -> Result<Option<Box<dyn Hardware>>> {
        loop {
            let Some(candidate) = self.candidates.pop_front() else {
                let Some(backend) = self.backends.pop_front() else { return Ok(None) };
                let Candidates { hardware, reason } = backend.candidates(options)?;
                self.candidates.extend(hardware.into_iter().filter(|one| !self.ruled_out.contains(&one.name())));
                self.reasons.extend(Some(reason).filter(|reason| !reason.is_empty()));
                continue;
            };
            if let Err(reason) = self.check_room(&*candidate, needed_bytes(&*candidate, files, settings)?) {
                warn!("--device auto leaves out {candidate}: {reason:#}");
                continue;
            }
            match self.trial.first_passing(candidate.configurations(), files, settings) {
                Ok(hardware) => return Ok(Some(hardware)),
                Err(reason) => {
                    self.ruled_out.extend(is_hang(&reason).then(|| candidate.name()));
                    warn!("{reason:#}");
                }
            }
        }
    }

    fn check_room(&mut self, hardware: &dyn Hardware, bytes: usize) -> Result<()> {
        let has_room = hardware.has_room_for(bytes, machine::available_memory())?;
        self.ruled_out.extend((!has_room).then(|| hardware.name()));
        ensure!(has_room, "the model needs {} there, and less is free", show_bytes(bytes));
        Ok(())
    }
}

/// Returns the least memory that the model needs on `hardware`, with its cache and any draft model.
fn needed_bytes(hardware: &dyn Hardware, files: &ModelFiles, settings: &ModelSettings) -> Result<usize> {
    let tensors = files.folder.tensors()?;
    let weights = Weights::find(&files.spec, &tensors)?;
    let tower = files.find_tower(&tensors, &weights);
    let weights = files.with_head(weights, &tensors)?;
    let served = ModelToLoad { tower: tower.as_ref(), ..ModelToLoad::served(settings, &weights, &files.model) };
    if let Some(Speculation { method: DraftMethod::Model(draft), .. }) = &settings.speculation
        && files.head.is_none()
    {
        let draft = DraftFiles::read(draft, &settings.hub, &served, &files.model.tokenizer)?;
        let tensors = draft.folder.tensors()?;
        let weights = Weights::find(&draft.spec, &tensors)?;
        return Ok(least_bytes(hardware, settings, &[draft.model(&served, &weights), served]));
    }
    Ok(least_bytes(hardware, settings, &[served]))
}

/// Returns the least memory that `models` need with their caches. The served model comes last.
pub(crate) fn least_bytes(hardware: &dyn Hardware, settings: &ModelSettings, models: &[ModelToLoad]) -> usize {
    let without_cache = |model: &ModelToLoad| {
        model.weight_bytes(hardware)
            + model.tower_bytes(hardware)
            + hardware.working_bytes(&model.weights.program, model.step_tokens(hardware, settings))
    };
    let drafts = models.len() - 1;
    let served = &models[drafts];
    let bytes = models.iter().map(without_cache).sum::<usize>() + drafts * DRAFT_CACHE_BYTES;
    let least_cache = served.token_bytes(hardware) * served.max_len.min(MIN_CACHE_TOKENS);
    bytes.saturating_add(settings.cache_bytes().unwrap_or(least_cache))
}

#[cfg(test)]
mod tests;
