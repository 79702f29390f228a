//! `--device auto`: a GPU that is sure to be faster, if the model fits there and gives the CPU's results.

use anyhow::{Result, ensure};
use flowrig_cpu::machine;
use flowrig_gpu::{Adapter, Features, Gpu, Kind, NoAdapter, weight_bytes};
use flowrig_model::Weights;
use flowrig_quant::FloatFormat;
use tracing::{info, warn};

use super::card::Card;
use super::cores::Cores;
use super::draft::DraftFiles;
use super::hardware::DRAFT_GPU_CACHE_BYTES;
use super::trial::Trial;
use super::{Hardware, Part, SmallFiles};
use crate::cli::{DeviceKind, Method, ModelOptions, Speculation};
use crate::sizes::show_bytes;

/// A model fits if its cache holds so many tokens, or else its whole context.
const LEAST_CACHE_TOKENS: usize = 8192;

/// Another kind may well be slower than the CPU.
pub fn is_automatic(adapter: &Adapter) -> bool {
    matches!(adapter.kind(), Kind::Discrete | Kind::Apple)
}

impl SmallFiles {
    /// Makes an automatic choice, for which `hardware` is the CPU, or checks a GPU that the flags name.
    pub fn settle(&self, hardware: Hardware, options: &ModelOptions) -> Result<Hardware> {
        match &hardware {
            Hardware::Cpu(cores) if options.device == DeviceKind::Auto => match self.choose_gpu(cores, options)? {
                Ok(adapter) => {
                    info!(
                        "--device auto takes {}: the model fits, and its first layer agrees with the CPU",
                        adapter.name()
                    );
                    return Ok(alone_on(adapter));
                }
                Err(reason) => info!("--device auto takes the CPU, since {reason}"),
            },
            // Software would take long, and is what the tests run on.
            Hardware::Gpu(Card { adapter, group: None }) if adapter.kind() != Kind::Software => {
                match with_sound_features(adapter, &Trial::new(self, options)?) {
                    Some(adapter) => return Ok(alone_on(adapter)),
                    None => warn!("this GPU may give wrong tokens; --device cpu is safe"),
                }
            }
            _ => {}
        }
        Ok(hardware)
    }

    /// Or else the reason why not.
    fn choose_gpu(&self, cores: &Cores, options: &ModelOptions) -> Result<Result<Adapter, String>> {
        Ok(match options.setting_for_cpu() {
            _ if !Adapter::may_be_installed() => Err("there is no GPU".into()),
            _ if cores.group.is_some() => Err("ranks take GPUs only with --device gpu".into()),
            Some(setting) => Err(format!("a GPU would not honour {setting}")),
            None => match Adapter::all(options.gpu_memory_share()?) {
                Err(NoAdapter::NoDriver) => Err("no GPU has a driver; `flowrig devices` says more".into()),
                Err(NoAdapter::Hidden(variable)) => Err(format!("{variable} names no GPU")),
                found => (self.first_sound(found?.into_iter().filter(is_automatic), options)?)
                    .ok_or_else(|| "no discrete or Apple GPU can run this model".into()),
            },
        })
    }

    fn first_sound(&self, adapters: impl Iterator<Item = Adapter>, options: &ModelOptions) -> Result<Option<Adapter>> {
        let mut trial = None;
        for adapter in adapters {
            if let Err(reason) = check_room(&adapter, self.gpu_bytes(&adapter, options)?) {
                warn!("--device auto leaves out {}: {reason:#}", adapter.name());
                continue;
            }
            let trial = match &trial {
                Some(trial) => trial,
                None => trial.insert(Trial::new(self, options)?),
            };
            if let Some(adapter) = with_sound_features(&adapter, trial) {
                return Ok(Some(adapter));
            }
        }
        Ok(None)
    }

    fn gpu_bytes(&self, adapter: &Adapter, options: &ModelOptions) -> Result<usize> {
        let (gpu, tensors) = (alone_on(adapter.clone()), self.folder.tensors()?);
        let weights = Weights::find(&self.spec, &tensors)?;
        let served = Part::served(options, &weights, &self.model);
        let without_cache = |part: &Part| {
            let working = adapter.working_bytes(part.weights.spec, gpu.step_tokens(options, part.weights.spec));
            weight_bytes(part.weights, gpu.formats(options, part).0) + working.unwrap_or_default()
        };
        let token_bytes = self.spec.kv_size() * FloatFormat::F16.bytes();
        let cache_bytes = options.cache_bytes().unwrap_or(token_bytes * served.max_len.min(LEAST_CACHE_TOKENS));
        let mut bytes = without_cache(&served);
        if let Some(Speculation { method: Method::Draft(draft), .. }) = &options.speculative_config {
            let files = DraftFiles::read(draft, &served, &self.model.tokenizer)?;
            let tensors = files.folder.tensors()?;
            bytes +=
                without_cache(&files.part(&served, &Weights::find(&files.spec, &tensors)?)) + DRAFT_GPU_CACHE_BYTES;
        }
        Ok(bytes.saturating_add(cache_bytes))
    }
}

fn alone_on(adapter: Adapter) -> Hardware {
    Hardware::Gpu(Card { adapter, group: None })
}

/// A driver's fault is most likely in an optional feature.
fn with_sound_features(adapter: &Adapter, trial: &Trial) -> Option<Adapter> {
    let (mut adapter, all) = (adapter.clone(), adapter.features);
    let mut ladder = vec![all, Features { cooperative: None, ..all }, Features::default()];
    ladder.dedup();
    ladder.into_iter().find_map(|features| {
        adapter.features = features;
        let checked = trial.run(&alone_on(adapter.clone()));
        checked.inspect_err(|reason| warn!("{adapter} fails its check: {reason:#}")).ok().map(|()| adapter.clone())
    })
}

fn check_room(adapter: &Adapter, bytes: usize) -> Result<()> {
    let has_room = match adapter.kind() {
        Kind::Discrete => Gpu::new(adapter)?.has_room_for(bytes)?,
        // macOS lets a GPU have about this much of the memory.
        _ => bytes <= machine::available_memory() / 3 * 2,
    };
    ensure!(has_room, "the model needs {} there, and less is free", show_bytes(bytes));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The features that the choice ends up with, if it takes the adapter.
    fn choice(adapter: &Adapter, model: &str, flags: &[&str]) -> Option<Features> {
        let model = format!("{}/../../fixtures/{model}", env!("CARGO_MANIFEST_DIR"));
        let options = ModelOptions::from_flags([&*model].iter().chain(flags).map(Into::into).collect()).unwrap();
        let taken = SmallFiles::read(&options).unwrap().first_sound([adapter.clone()].into_iter(), &options).unwrap();
        taken.map(|adapter| adapter.features)
    }

    #[test]
    fn a_gpu_is_taken_with_the_features_that_work_if_the_model_fits() {
        let Some(mut adapter) = Adapter::for_tests().into_iter().next() else { return };
        for model in ["chat-bf16", "stored/int4-v1", "gguf/mixtral-quantized-00001-of-00002.gguf"] {
            assert_eq!(choice(&adapter, model, &[]), Some(adapter.features), "{model}");
        }
        assert_eq!(choice(&adapter, "chat-bf16", &["--kv-cache-memory-bytes", "4000G"]), None);
        // As if the driver were wrong about its subgroups, which leaves a tile too few threads. That could hang a real GPU.
        let is_software = adapter.kind() == Kind::Software;
        if let Some(matrices) = adapter.features.cooperative.as_mut().filter(|_| is_software) {
            matrices.subgroup_size = 1;
            assert_eq!(choice(&adapter, "chat-bf16", &[]), Some(Features { cooperative: None, ..adapter.features }));
        }
    }
}
