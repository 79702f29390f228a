//! Puts the stages of loading together, up to the service that the HTTP API, batch files and the library all call.

use std::sync::Arc;

use anyhow::Result;
use flowrig_checkpoint::files::CONFIG;
use flowrig_engine::Engine;
use flowrig_server::{ServedModel, Service, ServiceOptions};
use flowrig_weights::Weights;
use tracing::{info, warn};

use crate::expert_counts::CountsFile;
use crate::files::ModelFiles;
use crate::launch::Launch;
use crate::loader::ModelLoader;
use crate::model::ModelToLoad;
use crate::settings::ModelSettings;
use crate::terms;

/// Chooses the hardware, loads the model and starts its engine. Only a caller with a `launch` can spread the model over
/// ranks.
pub fn load(settings: &ModelSettings, launch: Option<&Launch>, options: ServiceOptions) -> Result<Arc<Service>> {
    let (loader, files) = open(settings, launch)?;
    Ok(start_service(loader, files, launch, options, |_, _| Ok(()))?.0)
}

/// Reads all of the model but its weights, and chooses the hardware.
pub fn open<'a>(settings: &'a ModelSettings, launch: Option<&Launch>) -> Result<(ModelLoader<'a>, ModelFiles)> {
    let loader = choose_hardware(settings, launch)?;
    let files = ModelFiles::read(settings)?;
    Ok((loader.settle(&files)?, files))
}

/// Finds the hardware that the settings name. For `--device auto`, that is the CPU until [`ModelLoader::settle`] has
/// run.
pub fn choose_hardware<'a>(settings: &'a ModelSettings, launch: Option<&Launch>) -> Result<ModelLoader<'a>> {
    if launch.is_none() {
        settings.ranks.require_single()?;
    }
    ModelLoader::new(settings, launch.and_then(|launch| launch.group.clone()))
}

/// Loads the weights, on all ranks if there are several, and starts the engine. `--device auto` may still move on to
/// other hardware here, so `prepare` is called before each attempt, and its last result is returned too.
pub fn start_service<T>(
    mut loader: ModelLoader,
    files: ModelFiles,
    launch: Option<&Launch>,
    options: ServiceOptions,
    prepare: impl Fn(&ModelLoader, &ModelFiles) -> Result<T>,
) -> Result<(Arc<Service>, T)> {
    let attempt = |loader: &ModelLoader| Ok((prepare(loader, &files)?, load_engine(loader, &files, launch)?));
    let (prepared, (engine, fingerprint)) = loader.retrying(&files, attempt)?;
    let limits = engine.limits();
    let unloaded = || "its image encoder could not be loaded, as the server's log explains".into();
    let pictures =
        files.model.pictures.and_then(|pictures| limits.image_encoder.map(|_| pictures).ok_or_else(unloaded));
    let model = ServedModel { limits, fingerprint, pictures, ..files.model };
    Ok((Service::new(model, engine, ServiceOptions { seed: loader.settings.seed, ..options }), prepared))
}

/// Returns the running engine, and the model's fingerprint.
fn load_engine(loader: &ModelLoader, files: &ModelFiles, launch: Option<&Launch>) -> Result<(Engine, String)> {
    let settings = loader.settings;
    if let Some(len) = files.spec.short_len().filter(|_| !files.has_short_rope()) {
        info!("LongRoPE: all requests get the long factors; --max-model-len {len} takes those for short ones");
    }
    let tensors = files.folder.tensors()?;
    let weights = Weights::find(&files.spec, &tensors)?;
    if let [first, ..] = weights.unused() {
        warn!("{CONFIG} has no use for {} tensors, such as {first:?}", weights.unused().len());
    }
    let counts_path = settings.ranks.record_expert_counts.as_ref();
    let counts_file = counts_path.map(|path| CountsFile::open(path, &files.spec)).transpose()?;
    let tower = files.tower.as_ref().map(|tower| tower.find(&tensors, &weights));
    let tower = tower.and_then(|found| found.inspect_err(|error| warn!("pictures are refused: {error}")).ok());
    let mut formats = Vec::from(terms::formats(loader, files, &weights));
    formats.extend(tower.as_ref().map(|tower| terms::of_pictures(loader, files, &weights, Some(tower))));
    let shard = launch.map(|launch| launch.spread(files, settings)).transpose()?.flatten();
    let weights = files.with_head(shard.iter().fold(weights, Weights::cut), &tensors)?;
    let served = ModelToLoad { tower: tower.as_ref(), ..ModelToLoad::served(settings, &weights, &files.model) };
    let (engine, counters) = loader.start_engine(served, &files.model.tokenizer)?;
    if let Some((launch, file)) = launch.zip(counts_file) {
        launch.record_expert_counts(file, counters);
    }
    // Loading has left the checksums of most weights, so few have to be read again.
    Ok((engine, terms::system_fingerprint(files.digest(&tensors)?, &formats)))
}
