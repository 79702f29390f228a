//! What a command checks and decides before it starts ranks or workers on this host. No weights are read.

use anyhow::{Result, ensure};
use flowrig_device::backend::{DeviceOptions, Placement};
pub use flowrig_ranks::{find_mpiexec, launched_ranks};
use flowrig_weights::Weights;
use tracing::{info, warn};

use crate::backends::{ACCELERATORS, DeviceChoice};
use crate::expert_counts;
use crate::files::ModelFiles;
use crate::loader::device_options;
use crate::settings::ModelSettings;

/// Refuses a checkpoint that lacks tensors, and a layout that the model cannot be cut into.
pub fn check_model(settings: &ModelSettings, files: &ModelFiles) -> Result<()> {
    let ranks = &settings.ranks;
    let counts = ranks.expert_counts.as_ref().map(|path| expert_counts::read(path, &files.spec)).transpose()?;
    files.spec.shard(ranks.layout(1), 0, counts.as_ref())?;
    Weights::find(&files.spec, &files.folder.tensors()?)?;
    Ok(())
}

/// Refuses a device that the processes cannot share. For `--device auto`, it returns the name of the first kind of
/// accelerator of which each process can have its own, since the processes cannot make that choice one by one.
pub fn choose_device(settings: &ModelSettings) -> Result<Option<&'static str>> {
    let count = settings.ranks.layout(1).ranks().saturating_mul(settings.ranks.data_parallel_size);
    let alone = device_options(settings, None);
    let placement = Placement { rank: 0, on_host: (0, count), on_cores: (0, count) };
    let together = DeviceOptions { placement: Some(placement), ..alone };
    ensure!(
        !matches!(settings.device, DeviceChoice::Accelerator(_, Some(_))) || settings.cache_bytes().is_some(),
        "--device names one GPU for {count} processes, and the first cache would take all that is free; leave out its \
         number, or set --kv-cache-memory-bytes"
    );
    settings.device.choose(&together)?;
    let DeviceChoice::Auto = settings.device else { return Ok(None) };
    for backend in ACCELERATORS {
        let name = backend.names()[0];
        let found = backend.candidates(&alone)?.hardware.len();
        if found >= count {
            backend.choose(None, &together)?;
            info!("--device auto takes {name}, which has a GPU for each of the {count} processes");
            return Ok(Some(name));
        } else if found > 0 {
            warn!("--device auto leaves out {name}, which has GPUs for only {found} of the {count} processes");
        }
    }
    Ok(None)
}
