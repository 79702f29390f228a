//! The input is a GGUF file. It is taken as far as a model's load goes without a device.

#![no_main]

use flowrig_checkpoint::Folder;
use flowrig_text::gguf::TextFiles;
use flowrig_weights::{Weights, read_spec};

fn load(path: &str) -> Option<()> {
    let folder = Folder::locate(path, None).ok()?;
    let gguf = folder.gguf()?;
    drop(TextFiles::new(&gguf.keys));
    for name in gguf.tensors.names() {
        if let Ok(tensor) = gguf.tensors.get(name, gguf.tensors.shape(name)?) {
            tensor.to_vec().expect("an accepted tensor lies within the file");
        }
    }
    Weights::find(&read_spec(&folder).ok()?, &gguf.tensors).ok().map(|weights| _ = weights.bytes(None))
}

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let path = std::env::temp_dir().join(format!("flowrig-fuzz-{}.gguf", std::process::id()));
    std::fs::write(&path, file).unwrap();
    load(path.to_str().unwrap());
    std::fs::remove_file(path).unwrap();
});
