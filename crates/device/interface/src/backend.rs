//! What the runtime and the commands need to know about a kind of hardware, before and beside running programs on it.
//!
//! A device's crate implements [`Backend`], which finds hardware, and [`Hardware`], which describes and opens it. The
//! runtime lists the backends, and never asks which one it has. Methods that only an accelerator needs have defaults.

use std::fmt::{Debug, Display};
use std::io;

use anyhow::{Result, ensure};
use flowrig_program::Program;
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_weights::{LinearWeights, Weights};
use serde_json::Value;

use crate::executable::Device;

/// A kind of hardware that `--device` can name.
pub trait Backend: Debug + Sync {
    /// Returns its name in `--device`, followed by any aliases.
    fn names(&self) -> &'static [&'static str];

    /// Says why none of this hardware can be used, if that is so. A later backend of the same name then stands in.
    fn check_installed(&self) -> Result<()> {
        Ok(())
    }

    /// Returns its part of the output of `flowrig devices`. A missing driver is reported there, and is no error.
    fn list(&self) -> Result<Listing>;

    /// Returns the hardware with this `index` in the listing, or else the best. It refuses options that it cannot
    /// honour.
    fn choose(&self, index: Option<usize>, options: &DeviceOptions) -> Result<Box<dyn Hardware>>;

    /// Returns the name and the value of a property, such as the instruction set, that all ranks must share to compute
    /// the same bits. It is called before the ranks have joined.
    fn rank_term(&self, index: Option<usize>, options: &DeviceOptions) -> Result<(&'static str, String)>;

    /// Returns what `--device auto` may take in place of the CPU. It must be quick if there is no such hardware.
    fn candidates(&self, _options: &DeviceOptions) -> Result<Candidates> {
        Ok(Candidates::default())
    }
}

/// One CPU or accelerator, with the options that it was chosen for. It displays as a one-line description.
pub trait Hardware: Display {
    fn name(&self) -> String;

    /// Returns everything about the hardware that the bits of its results depend on.
    fn identity(&self) -> String;

    /// Logs what a model is about to be loaded onto, and which options have no effect there.
    fn announce(&self);

    fn open(&self) -> io::Result<Box<dyn Device>>;

    /// Returns what the thread that runs the steps calls first, to move to a core that the device leaves free for it.
    /// That thread must be flowrig's own, since the threads that it starts inherit its core.
    fn thread_setup(&self) -> Box<dyn FnOnce() + Send> {
        Box::new(|| ())
    }

    /// Returns the formats of unquantized weights and of the KV cache. `None` leaves the choice to the checkpoint.
    fn formats(&self, weights: &Weights) -> (Option<FloatFormat>, Option<CacheFormat>);

    /// Returns the format that the operands of a product are rounded to, unless its weights or its KV cache have a
    /// coarser one. The tolerances of `flowrig devices --check` follow from it.
    fn operand_format(&self) -> FloatFormat {
        FloatFormat::F32
    }

    /// Returns the default for the most tokens in a step. A step delays every stream in it, so it should be no larger
    /// than the hardware needs to be busy.
    fn default_step_tokens(&self) -> usize;

    /// Returns the default for the most sequences that run at once, if this hardware needs more than most to be busy.
    fn default_sequences(&self) -> Option<usize> {
        None
    }

    /// Returns the most tokens, up to `wanted`, that a step of `program` can have.
    fn max_step_tokens(&self, _program: &Program, wanted: usize) -> usize {
        wanted
    }

    fn memory(&self) -> Memory;

    /// Returns the format that a layer is served in here, if the settings ask for `wanted`.
    fn layer_format(&self, linear: &LinearWeights, wanted: Option<WeightFormat>) -> WeightFormat {
        linear.format(wanted)
    }

    /// Returns the memory that `weights` take here, in the `wanted` format or else in the checkpoint's own.
    fn weight_bytes(&self, weights: &Weights, wanted: Option<WeightFormat>) -> usize {
        weights.bytes(wanted)
    }

    /// Returns the memory that `program` takes beside its weights and its caches, if that has to be planned for.
    fn working_bytes(&self, _program: &Program, _step_tokens: usize) -> usize {
        0
    }

    /// Says whether so many `bytes` are free here, given how many the host has available.
    fn has_room_for(&self, bytes: usize, host_bytes: usize) -> io::Result<bool> {
        Ok(bytes <= host_bytes)
    }

    /// Says whether this hardware gets a *trial*, a check of its results against the CPU's at startup, even if
    /// `--device` names it. The candidates for `--device auto` always get one.
    fn needs_trial(&self) -> bool {
        false
    }

    /// Says whether a failed trial is an error, and not just a warning, where `--device` names this hardware.
    fn must_pass_trial(&self) -> bool {
        false
    }

    /// Returns the configurations of this hardware that a trial tries in turn: its own, and then more cautious ones.
    fn configurations(&self) -> Vec<Box<dyn Hardware>> {
        Vec::new()
    }

    /// Starts to measure the hardware's limits. This comes before any model is loaded.
    fn meter(&self) -> io::Result<Box<dyn Meter>>;
}

/// Measures what `flowrig bench` compares a run with. An operation is one multiplication or one addition.
pub trait Meter {
    /// Takes a new measurement, on hardware whose speed drifts. It is called before the first workload and after each.
    fn measure(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Returns the memory bandwidth in bytes per second, averaged over the most recent `last` measurements.
    fn read_rate(&self, last: usize) -> f64;

    /// Returns the operations per second on weights in `format`, averaged in the same way.
    fn arithmetic_rate(&self, format: WeightFormat, last: usize) -> f64;

    /// Returns the `machine` object of the report.
    fn figures(&self) -> Value;

    /// Returns the number of threads of a CPU, which is the only hardware whose limits go into the planner's catalog.
    fn cpu_threads(&self) -> Option<usize> {
        None
    }

    /// Hardware with a clock of its own calls `run`, and returns the `kernels` list of the report.
    fn time_kernels(&self, _run: &mut dyn FnMut()) -> Option<Value> {
        None
    }
}

/// The settings of a model that bear on the choice of hardware. `None` is each one's default.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceOptions {
    pub threads: Option<usize>,
    pub float_format: Option<FloatFormat>,
    pub cache_format: Option<CacheFormat>,
    pub cache_bytes: Option<usize>,
    /// The share of an accelerator's own memory that may be used. Its range has not been checked.
    pub memory_share: Option<f64>,
    /// This names an environment variable that is set and that only the CPU honours.
    pub cpu_variable: Option<&'static str>,
    /// This is `None` unless the process is one of several ranks.
    pub placement: Option<Placement>,
}

impl DeviceOptions {
    pub fn checked_memory_share(&self) -> Result<Option<f64>> {
        let is_valid = self.memory_share.is_none_or(|share| (0.01..=1.0).contains(&share));
        ensure!(is_valid, "--gpu-memory-utilization must be from 0.01 to 1");
        Ok(self.memory_share)
    }

    /// Returns which of so many equal `gpus` this process takes. The ranks of a host take them in turn.
    pub fn turn_among(&self, gpus: usize, have_own_memory: bool) -> Result<usize> {
        let (rank, ranks) = self.placement.map_or((0, 1), |placement| placement.on_host);
        ensure!(
            ranks <= gpus || !have_own_memory || self.cache_bytes.is_some(),
            "{ranks} ranks share {gpus} GPUs, and the first cache would take all that is free; start fewer, or set \
             --kv-cache-memory-bytes"
        );
        Ok(rank % gpus)
    }

    /// Returns what a line of the log starts with.
    pub fn log_prefix(&self) -> String {
        self.placement.map(|placement| format!("rank {}: ", placement.rank)).unwrap_or_default()
    }
}

/// Where a rank runs among the others.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub rank: usize,
    /// This is its index among the ranks of its host, and their number.
    pub on_host: (usize, usize),
    /// This is its index among the ranks that may use the same cores, and their number.
    pub on_cores: (usize, usize),
}

/// Says whose memory holds a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The hardware is the host itself.
    Host,
    /// An accelerator uses the host's memory. Unless a size is set, its KV cache stays within this limit.
    Shared { default_cache_limit: usize },
    /// An accelerator has memory of its own. Unless a size is set, the KV cache takes what is left of it.
    Own,
}

#[derive(Default)]
pub struct Candidates {
    /// The best comes first.
    pub hardware: Vec<Box<dyn Hardware>>,
    /// If none is taken, this completes the sentence "--device auto takes the CPU, since". It may be empty.
    pub reason: String,
}

/// A backend's field in the JSON of `flowrig devices`, and its lines in the plain output.
pub struct Listing {
    pub field: &'static str,
    pub value: Value,
    pub lines: Vec<String>,
}

/// Formats a size for a log or a listing.
pub fn show_bytes(bytes: usize) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).clamp(1, 3);
    format!("{:.1} {}", bytes as f64 / (1u64 << (10 * power)) as f64, ["KiB", "MiB", "GiB"][power - 1])
}
