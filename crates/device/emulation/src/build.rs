//! Builds the emulation's libraries with g++, once for each version of their sources.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

macro_rules! native {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("native/", $name)))),*]
    };
}

const SOURCES: &[(&str, &str)] = &native![
    "primitives.cuh",
    "layouts.h",
    "machine.h",
    "driver.h",
    "streams.h",
    "accesses.cpp",
    "background.cpp",
    "compiler.cpp",
    "copies.cpp",
    "devices.cpp",
    "faults.cpp",
    "graphs.cpp",
    "memory.cpp",
    "nccl.cpp",
    "numbers.cpp",
    "planted.cpp",
    "scheduler.cpp",
    "streams.cpp",
    "synchronisation.cpp",
    "tensor_cores.cpp",
    "timelines.cpp",
    "probe.cpp"
];
const TYPES: (&str, &str) = ("types.cuh", include_str!("../../cuda/src/kernels/types.cuh"));

/// Frame pointers let a fault name the kernel's lines.
const DRIVER_ARGUMENTS: &str = "-std=c++17 -O2 -mavx2 -mfma -mf16c -ffp-contract=off -fno-strict-aliasing \
    -fno-exceptions -fno-omit-frame-pointer -fcf-protection=none -fno-semantic-interposition -fPIC -shared -DHOPPER=1 \
    -Wall -Wl,-Bsymbolic,-soname,libcuda.so -o libcuda.so all.cpp -ldl -pthread";
/// These libraries are empty. Looking a symbol up in one finds that in the driver, which it depends on.
const FRONTS: [&str; 2] = ["libnccl.so.2", "libnvrtc.so"];
const FRONT_ARGUMENTS: &str = "-shared -Wl,-soname,NAME,-rpath,$ORIGIN,--no-as-needed -o NAME -L. -lcuda";

/// Says why this machine cannot run the emulation, if it cannot.
pub(crate) fn obstacle() -> Option<&'static str> {
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    if is_x86_feature_detected!("avx2") {
        return Command::new("g++").arg("--version").output().is_err().then_some("the emulation of CUDA needs g++");
    }
    Some("the emulation of CUDA needs Linux on x86-64 with AVX2")
}

/// Returns the directory with all libraries. It lies beside the test's binary, and also keeps the compiled kernels.
pub(crate) fn build() -> io::Result<PathBuf> {
    let files = || SOURCES.iter().chain([&TYPES]);
    let mut hasher = blake3::Hasher::new();
    for text in files().map(|&(_, text)| text).chain([DRIVER_ARGUMENTS, FRONT_ARGUMENTS]) {
        hasher.update(text.as_bytes());
    }
    let directory = env::current_exe()?.with_file_name("cuda-emulation").join(&hasher.finalize().to_hex()[..16]);
    fs::create_dir_all(directory.join("kernels"))?;
    let lock = File::create(directory.join("lock"))?;
    lock.lock()?;
    if !directory.join("libnvrtc.so").exists() {
        files().try_for_each(|(name, text)| fs::write(directory.join(name), text))?;
        // As one unit, the standard headers are parsed once, and the checks of each access are inlined.
        let units = files().filter(|(name, _)| name.ends_with(".cpp"));
        fs::write(
            directory.join("all.cpp"),
            String::from_iter(units.map(|(name, _)| format!("#include \"{name}\"\n"))),
        )?;
        compile(&directory, DRIVER_ARGUMENTS)?;
        FRONTS.iter().try_for_each(|name| compile(&directory, &FRONT_ARGUMENTS.replace("NAME", name)))?;
    }
    Ok(directory)
}

fn compile(directory: &Path, arguments: &str) -> io::Result<()> {
    let status = Command::new("g++").current_dir(directory).args(arguments.split_whitespace()).status()?;
    status.success().then_some(()).ok_or_else(|| io::Error::other(format!("g++ ended with {status}")))
}
