//! Finds the program that starts ranks, and the MPI library that belongs to it.

use std::env;
use std::path::{Path, PathBuf};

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
    let beside_launcher = || ancestors().chain(launchers()).find_map(|program| library_beside(&program));
    path_in(LIBRARY_VARIABLE).or_else(beside_launcher).unwrap_or_else(|| LIBRARY.into())
}

/// Returns the `mpiexec` to start ranks with. One that has the library beside it comes first, since another may belong
/// to an MPI that flowrig cannot load.
pub fn find_mpiexec() -> Option<PathBuf> {
    launchers().into_iter().min_by_key(|program| library_beside(program).is_none())
}

/// Lists each `mpiexec` beside the library that the user names, in the virtual environment, beside this program and on
/// the path.
fn launchers() -> Vec<PathBuf> {
    let of_library = path_in(LIBRARY_VARIABLE).and_then(|library| Some(library.parent()?.parent()?.join("bin")));
    let of_environment = path_in("VIRTUAL_ENV").map(|prefix| prefix.join("bin"));
    let own = env::current_exe().ok().and_then(|program| program.parent().map(PathBuf::from));
    let path = env::var_os("PATH").unwrap_or_default();
    // An unset path would otherwise stand for the working folder.
    let on_path = env::split_paths(&path).filter(|folder| !folder.as_os_str().is_empty());
    let folders = [of_library, of_environment, own].into_iter().flatten().chain(on_path);
    folders.map(|folder| folder.join("mpiexec")).filter(|program| program.is_file()).collect()
}

fn library_beside(program: &Path) -> Option<PathBuf> {
    let program = program.canonicalize().ok()?;
    let prefix = program.parent()?.parent()?;
    ["lib", "lib64"].into_iter().map(|folder| prefix.join(folder).join(LIBRARY)).find(|path| path.exists())
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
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
