//! `--device auto`: a GPU that is sure to be faster, if the model fits there and gives the CPU's results.

use anyhow::{Result, ensure};
use flowrig_cpu::machine;
use flowrig_gpu::{Adapter, Features, Gpu, Kind, NoAdapter};
use flowrig_model::Weights;
use flowrig_quant::FloatFormat;
use tracing::{info, warn};

use super::card::Card;
use super::draft::DraftFiles;
use super::hardware::DRAFT_GPU_CACHE_BYTES;
use super::trial::Trial;
use super::{Hardware, Part, SmallFiles};
use crate::cli::{DeviceKind, Method, ModelOptions, Speculation};
use crate::sizes::show_bytes;

/// A model fits if its cache holds so many tokens, or else its whole context.
const LEAST_CACHE_TOKENS: usize = 8192;
/// For a step's activations, and what the cache leaves to the driver.
const WORKING_BYTES: usize = 3 << 29;

/// Another kind may well be slower than the CPU.
pub fn is_automatic(adapter: &Adapter) -> bool {
    matches!(adapter.kind(), Kind::Discrete | Kind::Apple)
}

impl SmallFiles {
    /// Gives back `hardware`, unless the flags leave the choice open and a GPU wins it.
    pub fn prefer_gpu(&self, hardware: Hardware, options: &ModelOptions) -> Result<Hardware> {
        let (DeviceKind::Auto, Hardware::Cpu(cores)) = (options.device, &hardware) else { return Ok(hardware) };
        let reason = match options.setting_for_cpu() {
            _ if !Adapter::may_be_installed() => "there is no GPU".into(),
            _ if cores.group.is_some() => "ranks take GPUs only with --device gpu".into(),
            Some(setting) => format!("a GPU would not honour {setting}"),
            None => match Adapter::all(options.gpu_memory_share()?) {
                Err(NoAdapter::NoDriver) => "no GPU has a driver; `flowrig devices` says more".into(),
                found => match self.first_sound(found?.into_iter().filter(is_automatic), &hardware, options)? {
                    Some(card) => return Ok(card),
                    None => "no discrete or Apple GPU can run this model".to_owned(),
                },
            },
        };
        info!("--device auto takes the CPU, since {reason}");
        Ok(hardware)
    }

    fn first_sound(
        &self,
        adapters: impl Iterator<Item = Adapter>,
        cpu: &Hardware,
        options: &ModelOptions,
    ) -> Result<Option<Hardware>> {
        let mut trial = None;
        for mut adapter in adapters {
            let card = |adapter: &Adapter| Hardware::Gpu(Card { adapter: adapter.clone(), group: None });
            if let Err(reason) = check_room(&adapter, self.gpu_bytes(&card(&adapter), options)?) {
                warn!("--device auto leaves out {}: {reason:#}", adapter.name());
                continue;
            }
            let trial = match &mut trial {
                Some(trial) => trial,
                none => none.insert(Trial::new(self, cpu, options)?),
            };
            // A driver's fault is most likely in an optional feature.
            let mut ladder =
                vec![adapter.features, Features { cooperative: None, ..adapter.features }, Features::default()];
            ladder.dedup();
            for features in ladder {
                adapter.features = features;
                match trial.run(&card(&adapter)) {
                    Ok(()) => {
                        info!(
                            "--device auto takes {}: the model fits, and its first layer agrees with the CPU",
                            adapter.name()
                        );
                        return Ok(Some(card(&adapter)));
                    }
                    Err(reason) => warn!("--device auto leaves out {adapter}: {reason:#}"),
                }
            }
        }
        Ok(None)
    }

    fn gpu_bytes(&self, gpu: &Hardware, options: &ModelOptions) -> Result<usize> {
        let tensors = self.folder.tensors()?;
        let weights = Weights::find(&self.spec, &tensors)?;
        let served = Part::served(options, &weights, &self.model);
        let weight_bytes = |part: &Part| part.weights.bytes(gpu.formats(options, part).0);
        let token_bytes = self.spec.kv_size() * FloatFormat::F16.bytes();
        let cache_bytes = options.cache_bytes().unwrap_or(token_bytes * served.max_len.min(LEAST_CACHE_TOKENS));
        let mut bytes = weight_bytes(&served) + WORKING_BYTES;
        if let Some(Speculation { method: Method::Draft(draft), .. }) = &options.speculative_config {
            let files = DraftFiles::read(draft, &served, &self.model.tokenizer)?;
            let tensors = files.folder.tensors()?;
            bytes += weight_bytes(&files.part(&served, &Weights::find(&files.spec, &tensors)?)) + DRAFT_GPU_CACHE_BYTES;
        }
        Ok(bytes.saturating_add(cache_bytes))
    }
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
    use crate::load::choose_hardware;

    /// The features that the choice ends up with, if it takes the adapter.
    fn choice(adapter: &Adapter, flags: &[&str]) -> Option<Features> {
        let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/chat-bf16");
        let options = ModelOptions::from_flags([model].iter().chain(flags).map(Into::into).collect()).unwrap();
        let (cpu, files) = (choose_hardware(&options, None).unwrap(), SmallFiles::read(&options).unwrap());
        match files.first_sound([adapter.clone()].into_iter(), &cpu, &options).unwrap()? {
            Hardware::Gpu(card) => Some(card.adapter.features),
            Hardware::Cpu(_) => None,
        }
    }

    #[test]
    fn a_gpu_is_taken_with_the_features_that_work_if_the_model_fits() {
        let Some(mut adapter) = Adapter::for_tests().into_iter().next() else { return };
        assert_eq!(choice(&adapter, &[]), Some(adapter.features));
        assert_eq!(choice(&adapter, &["-q", "int4"]), Some(adapter.features));
        assert_eq!(choice(&adapter, &["--kv-cache-memory-bytes", "4000G"]), None);
        // As if the driver were wrong about its subgroups, which leaves half of each tile undone.
        if let Some(matrices) = &mut adapter.features.cooperative {
            matrices.subgroup_size /= 2;
            assert_eq!(choice(&adapter, &[]), Some(Features { cooperative: None, ..adapter.features }));
        }
    }
}
