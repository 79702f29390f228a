//! Finds the program that has started this rank, and the MPI library that belongs to it.

use std::env;
use std::path::PathBuf;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

pub(crate) const LIBRARY_VARIABLE: &str = "FLOWRIG_MPI_LIBRARY";
pub(crate) const LIBRARY: &str = if cfg!(target_os = "macos") { "libmpi_abi.1.dylib" } else { "libmpi_abi.so.1" };
/// There may be scripts between a launcher and its rank.
const MAX_ANCESTORS: usize = 8;

/// Returns the number of ranks that MPICH, Open MPI or Slurm has started, or `None` if no launcher started this
/// process.
pub fn launched_ranks() -> Option<usize> {
    let names = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];
    names.into_iter().find_map(|name| env::var(name).ok()?.parse().ok())
}

/// Returns the MPI library to load. It must speak its launcher's protocol, so one beside the launcher comes first. The
/// bare name, which leaves the search to the system, comes last.
pub(crate) fn library() -> PathBuf {
    if let Some(path) = env::var_os(LIBRARY_VARIABLE).filter(|path| !path.is_empty()) {
        return path.into();
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path).filter_map(|folder| folder.join("mpiexec").canonicalize().ok());
    let beside = |program: PathBuf| {
        let prefix = program.parent()?.parent()?;
        ["lib", "lib64"].into_iter().map(|folder| prefix.join(folder).join(LIBRARY)).find(|path| path.exists())
    };
    ancestors().chain(on_path).find_map(beside).unwrap_or_else(|| LIBRARY.into())
}

fn ancestors() -> impl Iterator<Item = PathBuf> {
    let (mut system, mut next) = (System::new(), sysinfo::get_current_pid().ok());
    let program = move || {
        let (pid, wanted) = (next?, ProcessRefreshKind::nothing().with_exe(UpdateKind::Always));
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, wanted);
        let process = system.process(pid)?;
        next = process.parent();
        Some(process.exe().map(PathBuf::from))
    };
    std::iter::from_fn(program).skip(1).take(MAX_ANCESTORS).flatten()
}
