//! Checks that a model would start on this host, without downloading or loading its weights. Weights that are here have
//! their headers read, and the config gives the sizes of any others.

use anyhow::{Context, Result, ensure};
use flowrig_checkpoint::Folder;
use flowrig_cpu::machine;
use flowrig_device::backend::{Memory, show_bytes};
use flowrig_spec::ModelSpec;
use flowrig_weights::Weights;
use flowrig_weights::dummy::use_dummy_weights;
use tracing::{info, warn};

use crate::automatic::least_bytes;
use crate::backends::{ACCELERATORS, DeviceChoice};
use crate::draft::DraftFiles;
use crate::engine::DRAFT_CONTEXT;
use crate::expert_counts;
use crate::files::ModelFiles;
use crate::loader::{ModelLoader, device_options};
use crate::model::ModelToLoad;
use crate::settings::{DraftMethod, ModelSettings, WorkerShare};

/// Reads a model's files. Their weights may be made up, so they must not be served.
pub fn read_files(settings: &ModelSettings) -> Result<ModelFiles> {
    let mut files = ModelFiles::read(settings)?;
    avoid_download(&settings.model, &mut files.folder, &files.spec)?;
    Ok(files)
}

fn avoid_download(name: &str, folder: &mut Folder, spec: &ModelSpec) -> Result<()> {
    if folder.needs_download()? {
        info!("the weights of {name:?} are not downloaded, so their sizes come from the config");
        use_dummy_weights(folder, spec).context("a dry run cannot tell the sizes of these weights")?;
    }
    Ok(())
}

/// Refuses a model that does not fit into the memory, and otherwise returns a line about each rank of one worker.
pub fn check_memory(settings: &ModelSettings, files: &ModelFiles) -> Result<Vec<String>> {
    let layout = settings.ranks.layout(1);
    let counts = settings.ranks.expert_counts.as_ref().map(|path| expert_counts::read(path, &files.spec));
    let counts = counts.transpose()?;
    let count = layout.ranks().saturating_mul(settings.ranks.data_parallel_size);
    let memory = machine::available_memory() / count;
    let tensors = files.folder.tensors()?;
    let whole = Weights::find(&files.spec, &tensors)?;
    let tower = files.find_tower(&tensors, &whole);
    let draft = read_draft(settings, files, &whole)?;
    let draft_tensors = draft.as_ref().map(|draft| draft.folder.tensors()).transpose().context(DRAFT_CONTEXT)?;
    let draft = draft.as_ref().zip(draft_tensors.as_ref());
    let draft_weights = draft.map(|(draft, tensors)| Weights::find(&draft.spec, tensors)).transpose()?;

    let check_rank = |rank: usize| {
        let shard = (layout.ranks() > 1).then(|| files.spec.shard(layout, rank, counts.as_ref())).transpose()?;
        let weights = shard.iter().fold(Weights::find(&files.spec, &tensors)?, Weights::cut);
        let tower = tower.as_ref().filter(|_| rank == 0);
        let served = ModelToLoad { tower, ..ModelToLoad::served(settings, &weights, &files.model) };
        let draft = draft.zip(draft_weights.as_ref()).filter(|_| rank == 0);
        let draft = draft.map(|((draft, _), weights)| draft.model(&served, weights));
        let mut settings = settings.clone();
        settings.ranks.worker = (count > 1).then_some(WorkerShare { index: rank, count, memory });
        let place = if layout.ranks() > 1 { format!("rank {rank} on ") } else { String::new() };
        let models = Vec::from_iter(draft.into_iter().chain([served]));
        Ok(place + &check_process(&settings, &models, memory)?)
    };
    (0..layout.ranks()).map(check_rank).collect()
}

fn read_draft<'a>(settings: &'a ModelSettings, files: &ModelFiles, whole: &Weights) -> Result<Option<DraftFiles<'a>>> {
    if files.head.is_some() {
        warn!("a dry run checks the config of the head in --speculative-config, but does not count its weights");
        return Ok(None);
    }
    let Some(DraftMethod::Model(wanted)) = settings.speculation.as_ref().map(|speculation| &speculation.method) else {
        return Ok(None);
    };
    let served = ModelToLoad::served(settings, whole, &files.model);
    let mut draft = DraftFiles::read(wanted, &settings.hub, &served, &files.model.tokenizer).context(DRAFT_CONTEXT)?;
    avoid_download(&wanted.model, &mut draft.folder, &draft.spec).context(DRAFT_CONTEXT)?;
    Ok(Some(draft))
}

/// Checks the `models` of one process, of which the served one is the last, and describes how they fit.
fn check_process(settings: &ModelSettings, models: &[ModelToLoad], host_bytes: usize) -> Result<String> {
    let served = &models[models.len() - 1];
    let mut loader = ModelLoader::new(settings, None)?;
    if matches!(settings.device, DeviceChoice::Auto) && settings.ranks.worker.is_none() {
        let options = device_options(settings, None);
        'search: for backend in ACCELERATORS {
            for candidate in backend.candidates(&options)?.hardware {
                if candidate.has_room_for(least_bytes(&*candidate, settings, models), host_bytes).unwrap_or(false) {
                    loader.hardware = candidate;
                    break 'search;
                }
                warn!("--device auto leaves out {candidate}, which has no room for the model");
            }
        }
    }
    let hardware = &*loader.hardware;
    let cache_bytes = loader.divide_memory(models)?[models.len() - 1];
    let least = least_bytes(hardware, settings, models);
    ensure!(
        hardware.memory() == Memory::Host || hardware.has_room_for(least, host_bytes)?,
        "the model needs {} on {}, and less is free; use {}, more ranks, or --device cpu",
        show_bytes(least),
        hardware.name(),
        served.smaller_weights()
    );
    let context_bytes = served.token_bytes(hardware).saturating_mul(served.max_len);
    let cache = match cache_bytes {
        usize::MAX => "the rest of the free memory".into(),
        bytes => format!("up to {}", show_bytes(bytes)),
    };
    Ok(format!(
        "{}: {} of weights, and {cache} for the KV cache, of which {} tokens take at most {}",
        hardware.name(),
        show_bytes(models.iter().map(|model| model.weight_bytes(hardware) + model.tower_bytes(hardware)).sum()),
        served.max_len,
        show_bytes(context_bytes)
    ))
}
