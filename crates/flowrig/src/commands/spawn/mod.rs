//! Starts the ranks and the workers that a command asks for, as copies of this program. Only commands do so: the
//! library's program is its user's, and is never run again.

mod child;
pub mod ranks;
pub mod workers;

use anyhow::{Result, ensure};
use child::{Rerun, is_child};
pub use child::{arguments, report_ready};
use flowrig_runtime::preflight::{self, find_mpiexec, launched_ranks};
use flowrig_runtime::{ModelFiles, ModelSettings};
use tracing::info;

use crate::cli::ModelOptions;

/// The processes that are to run a model.
pub struct Plan {
    /// This starts one copy of the model.
    rerun: Rerun,
    pub workers: usize,
}

/// Says whether this process has to start others, and so loads no model itself.
pub fn is_needed(settings: &ModelSettings) -> Result<bool> {
    let ranks = &settings.ranks;
    if launched_ranks().is_some() {
        ensure!(
            ranks.data_parallel_size == 1,
            "--data-parallel-size starts its own processes, so it does not work under a launcher; start flowrig \
             directly, or put `flowrig route` in front of several jobs"
        );
        return Ok(false);
    }
    let is_needed = ranks.data_parallel_size > 1 || ranks.layout(1).ranks() > 1;
    ensure!(
        !(is_needed && is_child()),
        "mpiexec has not told this process its rank; use the one that `pip install mpich` installs"
    );
    Ok(is_needed)
}

impl Plan {
    /// Checks the model and the device, so that a mistake is reported once, and not by every process.
    pub fn new(options: &ModelOptions) -> Result<Self> {
        Ok(Self::with_files(&mut options.settings(), ModelFiles::read)?.0)
    }

    /// Also returns the files that it has `read`, and changes `settings` into those that the processes would get.
    pub fn with_files(
        settings: &mut ModelSettings,
        read: fn(&ModelSettings) -> Result<ModelFiles>,
    ) -> Result<(Self, ModelFiles)> {
        // A missing launcher is reported before the download, where that is already known.
        launcher(settings)?;
        let files = read(settings)?;
        let mut flags = vec!["--data-parallel-size=1".to_owned()];
        let ranks = &mut settings.ranks;
        if ranks.data_parallel_size > 1 && ranks.expert_parallel && files.spec.has_experts() {
            // vLLM spreads one copy of the experts over all these devices, and such a model rarely fits on fewer.
            let workers = std::mem::replace(&mut ranks.data_parallel_size, 1);
            let tensor = workers * ranks.layout(1).tensor;
            info!(
                "--data-parallel-size {workers} with --enable-expert-parallel runs as --tensor-parallel-size {tensor}: \
                 the experts are spread as in vLLM, but attention is cut by heads, and not by requests"
            );
            ranks.tensor_parallel_size = Some(tensor);
            flags.push(format!("--tensor-parallel-size={tensor}"));
        }
        preflight::check_model(settings, &files)?;
        if let Some(name) = preflight::choose_device(settings)? {
            settings.device = name.parse().map_err(anyhow::Error::msg)?;
            flags.push(format!("--device={name}"));
        }
        let rerun = Rerun { ranks: launcher(settings)?, flags };
        Ok((Self { rerun, workers: settings.ranks.data_parallel_size }, files))
    }
}

/// Returns `mpiexec` and the number of ranks, if a copy of the model has several.
fn launcher(settings: &ModelSettings) -> Result<Option<(std::path::PathBuf, usize)>> {
    let count = settings.ranks.layout(1).ranks();
    if count == 1 {
        return Ok(None);
    }
    let mpiexec = find_mpiexec();
    ensure!(
        mpiexec.is_some(),
        "--tensor-parallel-size and its kin ask for {count} ranks, but there is no mpiexec in the virtual environment, \
         beside flowrig or on the path; `pip install mpich` installs one"
    );
    Ok(mpiexec.map(|mpiexec| (mpiexec, count)))
}
