//! Lists the places where NVRTC and NCCL may be. They are no part of the driver, and come with a toolkit or in one of
//! NVIDIA's wheels for Python.

use std::env::{self, consts::DLL_SUFFIX};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// These are NVRTC's file names for CUDA 13 and 12.
const NAMES: [&str; 2] =
    if cfg!(windows) { ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"] } else { ["libnvrtc.so.13", "libnvrtc.so.12"] };
/// A toolkit has its libraries in one of these, and so has each wheel.
const LIBRARY_FOLDERS: [&str; 5] = ["lib64", "lib", "bin", "bin/x64", "bin/x86_64"];
/// These are the folders of NVRTC's wheels for CUDA 13 and 12 and of NCCL's, within `site-packages`.
const WHEELS: [&str; 3] = ["nvidia/cu13", "nvidia/cuda_nvrtc", "nvidia/nccl"];
const NCCL: &str = "libnccl.so.2";

/// A copy of NVRTC that may exist.
#[derive(Debug, PartialEq)]
pub(super) struct Place {
    /// This is a path, or a name for the system's loader to search for.
    pub library: PathBuf,
    /// NVRTC asks the system's loader for its builtins library by name, so outside the loader's folders that has to be
    /// loaded first.
    pub builtins: Vec<PathBuf>,
}

impl Place {
    fn named(name: &str) -> Self {
        Self { library: name.into(), builtins: Vec::new() }
    }

    /// Returns the name without a version, which only a toolkit for developers has, or a substitute for NVRTC.
    pub fn unversioned() -> Self {
        Self::named("libnvrtc.so")
    }

    /// Returns the other places, from the most to the least preferred.
    pub fn versioned() -> impl Iterator<Item = Self> {
        NAMES.map(Self::named).into_iter().chain(roots().flat_map(|root| Self::all_under(&root)))
    }

    fn all_under(root: &Path) -> Vec<Self> {
        let is_builtins = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.contains("nvrtc-builtins") && name.contains(DLL_SUFFIX) && !name.contains(".alt")
        };
        let place = |library: PathBuf| Self {
            builtins: entries(&library.with_file_name("")).filter(is_builtins).collect(),
            library,
        };
        let paths = LIBRARY_FOLDERS.iter().flat_map(|folder| NAMES.map(|name| root.join(folder).join(name)));
        paths.filter(|path| path.is_file()).map(place).collect()
    }
}

/// Returns the places of NCCL, in the same order.
pub(super) fn nccl() -> impl Iterator<Item = PathBuf> {
    let paths = roots().flat_map(|root| LIBRARY_FOLDERS.map(|folder| root.join(folder).join(NCCL)));
    std::iter::once(NCCL.into()).chain(paths.filter(|path| path.is_file()))
}

/// Returns the toolkits and wheels that may exist. Python is only started if the search gets that far.
fn roots() -> impl Iterator<Item = PathBuf> {
    let toolkits = variables(["CUDA_HOME", "CUDA_PATH"]).chain(["/usr/local/cuda".into()]);
    let environments = variables(["VIRTUAL_ENV", "CONDA_PREFIX"]).flat_map(|prefix| roots_in(&prefix));
    let of_python = std::iter::once_with(python_path).flatten().flat_map(|packages| wheels_in(&packages));
    toolkits.chain(environments).chain(of_python)
}

/// Returns the folders that these variables name. A relative one is left out, so that no code is ever loaded from the
/// working directory by accident.
fn variables(names: [&'static str; 2]) -> impl Iterator<Item = PathBuf> {
    names.into_iter().filter_map(env::var_os).map(PathBuf::from).filter(|path| path.is_absolute())
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn wheels_in(packages: &Path) -> [PathBuf; 3] {
    WHEELS.map(|wheel| packages.join(wheel))
}

/// Returns the wheels of a Python environment, and the environment itself, where conda puts libraries.
fn roots_in(prefix: &Path) -> Vec<PathBuf> {
    let pythons = entries(&prefix.join("lib")).chain([prefix.join("Lib")]);
    let packages = pythons.map(|python| python.join("site-packages")).filter(|packages| packages.is_dir());
    packages.flat_map(|packages| wheels_in(&packages)).chain([prefix.into()]).collect()
}

/// Returns the folders that the `python3` on the path imports packages from.
fn python_path() -> Vec<PathBuf> {
    let script = "import sys; print(*sys.path, sep='\\n')";
    let output = Command::new("python3").args(["-c", script]).stdin(Stdio::null()).output();
    let text = output.map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&text).lines().map(PathBuf::from).filter(|path| path.is_absolute()).collect()
}

#[test]
#[cfg(target_os = "linux")]
fn both_layouts_of_wheels_are_found_with_their_builtins() {
    let prefix = tempfile::tempdir().unwrap();
    let file = |name: &str| {
        let path = prefix.path().join("lib/python3.12/site-packages/nvidia").join(name);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(&path, "")).unwrap();
        path
    };
    file("cu13/lib/libnvrtc-builtins.alt.so.13.0");
    let expected = [
        ["cu13/lib/libnvrtc.so.13", "cu13/lib/libnvrtc-builtins.so.13.0"],
        ["cuda_nvrtc/lib/libnvrtc.so.12", "cuda_nvrtc/lib/libnvrtc-builtins.so.12.4"],
    ];
    let expected = expected.map(|[library, builtins]| Place { library: file(library), builtins: vec![file(builtins)] });
    assert_eq!(Vec::from_iter(roots_in(prefix.path()).iter().flat_map(|root| Place::all_under(root))), expected);
}
