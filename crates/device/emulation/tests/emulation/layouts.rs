//! The emulation puts the elements of tensor cores' matrices where NVIDIA's CuTe does.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use flowrig_emulation::skip;

/// These are the folders of headers within `site-packages`.
const INCLUDES: [&str; 3] = ["cutlass_library/source/include", "nvidia/cu13/include", "nvidia/cu13/include/cccl"];

/// Returns the folders of headers in the active Python environment, if it has them all.
fn includes() -> Option<[PathBuf; 3]> {
    let pythons = Path::new(&env::var_os("VIRTUAL_ENV")?).join("lib").read_dir().ok()?.flatten();
    let mut candidates = pythons.map(|python| INCLUDES.map(|folder| python.path().join("site-packages").join(folder)));
    candidates.find(|folders| folders.iter().all(|folder| folder.is_dir()))
}

#[test]
fn fragments_and_descriptors_are_those_of_cute() {
    let Some(includes) = includes() else {
        return skip("CuTe's headers are not in VIRTUAL_ENV; run `pip install --no-deps -r .ci/nvidia.txt` there");
    };
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("layouts");
    let mut compiler = Command::new("g++");
    compiler.current_dir(env!("CARGO_MANIFEST_DIR")).args(includes.iter().flat_map(|folder| [Path::new("-I"), folder]));
    compiler.args(["-std=c++17", "-w", "-Isrc/native", "tests/emulation/layouts.cpp", "-o"]).arg(&program);
    assert!(compiler.status().unwrap().success());
    assert_eq!(String::from_utf8(Command::new(program).output().unwrap().stdout).unwrap(), "208640 places agree\n");
}
