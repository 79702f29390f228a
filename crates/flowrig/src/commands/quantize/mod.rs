//! `flowrig quantize` writes a copy of a model with smaller weights.

mod output;
mod texts;

use std::time::Instant;

use anyhow::{Result, ensure};
use flowrig_checkpoint::files;
use flowrig_cpu::{Cpu, machine};
use flowrig_device::backend::show_bytes;
use flowrig_quant::WeightFormat;
use flowrig_quantizer::{CalibrationPass, Method};
use flowrig_runtime::settings::Quantization;
use flowrig_runtime::{ModelFiles, ModelSettings, Progress};
use flowrig_weights::Weights;
use output::OutputFolder;
use tracing::{info, warn};

use crate::cli::QuantizeOptions;

/// These are copied, as are the files of the tokenizer.
const COPIED_FILES: [&str; 7] = [
    files::GENERATION_CONFIG,
    files::TOKENIZER_CONFIG,
    files::SPECIAL_TOKENS,
    files::CHAT_TEMPLATE,
    files::PROCESSOR_TEMPLATE,
    files::PREPROCESSOR_CONFIG,
    files::PROCESSOR_CONFIG,
];

pub fn run(options: &QuantizeOptions) -> Result<()> {
    let started = Instant::now();
    let format = options.format();
    let threads = options.threads.unwrap_or_else(machine::threads);
    flowrig_quantizer::set_threads(threads)?;
    // Unless a text is given, the model writes its own calibration texts with these settings.
    let settings = ModelSettings {
        revision: options.revision.clone(),
        threads: Some(threads),
        quantization: Some(Quantization::Int8),
        ..ModelSettings::new(&options.model)
    };
    let output = OutputFolder::begin(&options.output)?;
    let original = ModelFiles::read(&settings)?;
    original.require_logits("`flowrig quantize`").map_err(|error| anyhow::anyhow!("{error}; serve it with -q int8"))?;
    ensure!(
        original.folder.gguf().is_none(),
        "{:?} is a GGUF file; start from the model in safetensors",
        options.model
    );
    let given = options.calibration.as_ref().map(|path| texts::read(path, &original.model, options.calibration_tokens));
    let given = given.transpose()?;
    let tensors = original.folder.tensors()?;
    let weights = Weights::find(&original.spec, &tensors)?;
    ensure!(
        !weights.is_quantized(),
        "{:?} is quantized already; serve it as it is, or start from its weights in floats",
        options.model
    );
    let tower = original.tower.as_ref().map(|tower| tower.find(&tensors, &weights));
    let tower = tower.and_then(|found| found.inspect_err(|error| warn!("the image encoder is left out: {error}")).ok());

    let cpu;
    let method = if format == WeightFormat::Int4 {
        let texts = match given {
            Some(texts) => texts,
            None => texts::sample(&settings, &weights, &original.model, options.calibration_tokens)?,
        };
        cpu = Cpu::new(machine::isa()?, threads)?;
        Method::Int4 { pass: CalibrationPass::new(&cpu, &weights, texts)?, techniques: options.techniques() }
    } else {
        given.inspect(|_| warn!("--calibration has no effect on int8"));
        Method::Int8
    };
    let mut progress = Progress::new("layers quantized", original.spec.layer_count());
    flowrig_quantizer::quantize(&weights, tower.as_ref().map(|tower| &tower.weights), method, output.path(), || {
        progress.advance()
    })?;
    drop(progress);
    write_small_files(&original, format, &output)?;
    let bytes = output.finish()?;
    info!("wrote {} to {:?} in {:.0?}", show_bytes(bytes), options.output, started.elapsed());
    Ok(())
}

fn write_small_files(
    ModelFiles { folder: original, model, .. }: &ModelFiles,
    format: WeightFormat,
    output: &OutputFolder,
) -> Result<()> {
    // The template that was made from the encoder takes its place.
    if let Some(template) = model.template_source.as_ref().filter(|_| original.has(files::DEEPSEEK_ENCODER)) {
        std::fs::write(output.path().join(files::CHAT_TEMPLATE), template)?;
    }
    for name in COPIED_FILES.iter().chain(original.tokenizer_files()).filter(|name| original.has(name)) {
        std::fs::write(output.path().join(name), original.text(name)?)?;
    }
    let mut config = original.json(files::CONFIG)?;
    config["quantization_config"] = flowrig_spec::stored_config(&format.to_string());
    Ok(std::fs::write(output.path().join(files::CONFIG), format!("{config:#}\n"))?)
}
