//! `flowrig devices --check` compares a device's kernels with the interpreter, on built-in models or on the user's.

mod cases;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use flowrig_checkpoint::Tensors;
use flowrig_device::backend::{Backend, DeviceOptions, Hardware};
use flowrig_interpreter::Formats;
use flowrig_interpreter::conformance::{self, Plan};
use flowrig_quant::CacheFormat;
use flowrig_spec::{Layout, ModelSpec};
use flowrig_weights::{Weights, dummy};

use crate::backends::{ACCELERATORS, DeviceChoice};
use crate::model::ModelToLoad;
use crate::settings::{ModelSettings, Quantization};

/// A model with more weights than this gets few steps, since the interpreter would take minutes for more.
const MAX_SMALL_WEIGHTS: usize = 50_000_000;

/// A model in some formats.
pub struct Case {
    pub name: String,
    spec: ModelSpec,
    tensors: Tensors,
    quantization: Option<Quantization>,
    cache: Option<CacheFormat>,
    layout: Option<Layout>,
    /// Without a plan, the size of the model decides.
    plan: Option<&'static Plan>,
}

impl Case {
    pub fn built_in() -> Result<Vec<Self>> {
        let case = |cases::BuiltIn { name, config, pools, encoding, quantization, cache, layout, plan }| {
            let spec =
                if pools { ModelSpec::from_pooling_config(&config, false) } else { ModelSpec::from_config(&config) }?;
            let encoding = encoding.map_or_else(|| dummy::read_encoding(&config, &spec), Ok)?;
            let tensors = dummy::tensors(Path::new(name), &spec, dummy::read_float_format(&config)?, &encoding)?;
            Ok(Self { name: name.into(), spec, tensors, quantization, cache, layout, plan: Some(plan) })
        };
        cases::all().into_iter().map(case).collect()
    }

    pub fn of_model(settings: &ModelSettings) -> Result<Self> {
        let (folder, spec, _) = crate::dummy::locate(settings)?;
        let tensors = folder.tensors()?;
        Weights::find(&spec, &tensors)?;
        let ModelSettings { quantization, kv_cache_dtype: cache, .. } = *settings;
        Ok(Self { name: settings.model.clone(), spec, tensors, quantization, cache, layout: None, plan: None })
    }

    /// Returns the formats that the case has run in, and its failures.
    fn run(&self, hardware: &dyn Hardware, tunes: bool) -> Result<(String, Vec<String>)> {
        let shard = self.layout.map(|layout| self.spec.shard(layout, layout.ranks() - 1, None)).transpose()?;
        let whole = Weights::find(&self.spec, &self.tensors)?;
        let weights = match &shard {
            Some(shard) => whole.cut(shard),
            None if self.plan.is_none() => whole.excerpt(None),
            None => whole,
        };
        let is_small = weights.program.weight_count() <= MAX_SMALL_WEIGHTS;
        let plan = self.plan.unwrap_or(if is_small { &Plan::SMALL } else { &Plan::BRIEF });
        let Self { name, quantization, .. } = self;
        let model = ModelToLoad {
            role: "model",
            name,
            weights: &weights,
            tower: None,
            quantization: *quantization,
            max_len: 0,
            tokenizer_len: 0,
        };
        let formats = Formats { weights: model.weight_format(hardware), cache: model.cache_format(hardware) };
        let failures =
            conformance::check_all(&*hardware.open()?, hardware.operand_format(), &weights, formats, plan, tunes);
        Ok((format!("{} weights, {} cache", model.format_names(hardware), formats.cache), failures))
    }
}

/// The result of one case in one configuration of the hardware.
pub struct Outcome<'a> {
    pub case: &'a str,
    /// This is an index into [`Check::configurations`].
    pub configuration: usize,
    /// This describes the formats of the weights and of the cache, unless the case did not get that far.
    pub formats: String,
    pub failures: Vec<String>,
    pub time: Duration,
}

/// The hardware to be checked.
pub struct Check {
    backend: &'static dyn Backend,
    index: Option<usize>,
    /// This has a description of each of the hardware's configurations.
    pub configurations: Vec<String>,
    /// These configurations are checked. At first, that is all.
    pub chosen: Range<usize>,
    /// Whether the device tunes its kernels for each case, as it does for a served model.
    pub tunes: bool,
}

impl Check {
    /// The automatic choice is the best accelerator.
    pub fn new(device: DeviceChoice) -> Result<Self> {
        let of = |(backend, index)| {
            let mut check = Self { backend, index, configurations: Vec::new(), chosen: 0..0, tunes: false };
            check.configurations = check.choose(None)?.iter().map(ToString::to_string).collect();
            Ok(Self { chosen: 0..check.configurations.len(), ..check })
        };
        let DeviceChoice::Auto = device else { return of(device.backend()) };
        let mut reasons = Vec::new();
        for &backend in ACCELERATORS {
            match of((backend, None)) {
                Ok(check) => return Ok(check),
                Err(reason) => reasons.push(format!("{}: {reason:#}", backend.names()[0])),
            }
        }
        bail!("there is no GPU to check, though --device cpu checks the CPU ({})", reasons.join("; "))
    }

    fn choose(&self, cache_format: Option<CacheFormat>) -> Result<Vec<Box<dyn Hardware>>> {
        // The cases run side by side, so on a CPU each takes one thread.
        let options = DeviceOptions { cache_format, threads: Some(1), ..DeviceOptions::default() };
        let hardware = self.backend.choose(self.index, &options)?;
        let configurations = hardware.configurations();
        Ok(if configurations.is_empty() { vec![hardware] } else { configurations })
    }

    /// Runs each case in each configuration, and calls `report` as each ends.
    pub fn run<'a>(&self, cases: &'a [Case], threads: usize, report: impl FnMut(Outcome<'a>) + Send) {
        let waiting = Mutex::new(cases.iter().flat_map(|case| self.chosen.clone().map(move |index| (case, index))));
        let report = Mutex::new(report);
        let next = || waiting.lock().expect("taking a case cannot panic").next();
        let work = || {
            while let Some((case, configuration)) = next() {
                let outcome = self.outcome(case, configuration);
                report.lock().expect("no report has panicked")(outcome);
            }
        };
        std::thread::scope(|scope| {
            (0..threads.min(cases.len() * self.chosen.len())).for_each(|_| drop(scope.spawn(work)))
        });
    }

    fn outcome<'a>(&self, case: &'a Case, configuration: usize) -> Outcome<'a> {
        let start = Instant::now();
        let run = || {
            // A built-in case still tests its weights on hardware that lacks its format of the cache.
            let is_built_in = case.plan.is_some();
            let all =
                self.choose(case.cache).or_else(|error| if is_built_in { self.choose(None) } else { Err(error) })?;
            ensure!(configuration < all.len(), "the hardware has changed");
            case.run(&*all[configuration], self.tunes)
        };
        let (formats, failures) = match catch_unwind(AssertUnwindSafe(run)) {
            Ok(result) => result.unwrap_or_else(|error| (String::new(), vec![format!("{error:#}")])),
            Err(panic) => {
                let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                (String::new(), vec![format!("it panics: {}", message.unwrap_or_default())])
            }
        };
        Outcome { case: &case.name, configuration, formats, failures, time: start.elapsed() }
    }
}
