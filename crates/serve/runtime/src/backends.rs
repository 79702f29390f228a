//! The list of the kinds of device, and the value of `--device` that picks from it.

use std::str::FromStr;

use flowrig_device::backend::Backend;

/// The CPU's backend, which is always available. Accelerators are checked against it.
pub(crate) const HOST: &dyn Backend = &flowrig_cpu::CpuBackend;

/// The backends other than the CPU's. A new kind of device is added here. `--device auto` tries them in this order, and
/// a name in `--device` selects the first backend that has that name.
pub(crate) const ACCELERATORS: &[&dyn Backend] = &[&flowrig_gpu::backend::GpuBackend];

pub fn all() -> impl Iterator<Item = &'static dyn Backend> {
    std::iter::once(HOST).chain(ACCELERATORS.iter().copied())
}

#[derive(Clone, Copy, Debug)]
pub enum DeviceChoice {
    /// This takes an accelerator that is sure to be faster, and otherwise the CPU.
    Auto,
    Cpu,
    /// This takes the backend's hardware with this index in its listing, or its best hardware if there is no index.
    Accelerator(&'static dyn Backend, Option<usize>),
}

impl DeviceChoice {
    pub fn is_accelerator(self) -> bool {
        matches!(self, Self::Accelerator(..))
    }

    /// Returns the backend and the index to start with. An automatic choice starts with the CPU.
    pub(crate) fn backend(self) -> (&'static dyn Backend, Option<usize>) {
        if let Self::Accelerator(backend, index) = self { (backend, index) } else { (HOST, None) }
    }

    /// Lists the values that can be parsed, for help and errors.
    pub fn syntax() -> String {
        let names = Vec::from_iter(all().map(|backend| backend.names()[0]));
        format!("auto, {}, or {}:N", names.join(", "), names[1..].join(":N or "))
    }
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let accelerator = || {
            let (name, index) = match text.split_once(':') {
                Some((name, index)) => (name, Some(index.parse().ok()?)),
                None => (text, None),
            };
            Some(Self::Accelerator(*ACCELERATORS.iter().find(|backend| backend.names().contains(&name))?, index))
        };
        match text {
            "auto" => Ok(Self::Auto),
            _ if HOST.names().contains(&text) => Ok(Self::Cpu),
            _ => accelerator()
                .ok_or_else(|| format!("expected {} with a number that `flowrig devices` lists", Self::syntax())),
        }
    }
}
