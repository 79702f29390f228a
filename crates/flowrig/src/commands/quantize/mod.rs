//! `flowrig quantize`

mod output;
mod texts;

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use flowrig_checkpoint::{Folder, files};
use flowrig_cpu::{Cpu, machine};
use flowrig_model::{Walk, Weights};
use flowrig_quant::WeightFormat;
use flowrig_quantizer::Method;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use output::Output;
use tracing::{info, warn};

use crate::cli::{ModelOptions, QuantizeOptions};
use crate::load::SmallFiles;
use crate::sizes::show_bytes;

const COPIED: [&str; 5] =
    [files::GENERATION_CONFIG, files::TOKENIZER, files::TOKENIZER_CONFIG, files::SPECIAL_TOKENS, files::CHAT_TEMPLATE];

pub fn run(options: &QuantizeOptions) -> Result<()> {
    let (started, format) = (Instant::now(), options.format());
    let threads = options.threads.unwrap_or_else(machine::threads);
    flowrig_quantizer::set_threads(threads)?;
    let mut flags = vec![format!("--model={}", options.model), format!("--threads={threads}"), "-q=int8".into()];
    flags.extend(options.revision.iter().map(|revision| format!("--revision={revision}")));
    let sampler =
        ModelOptions::from_flags(flags.into_iter().map(Into::into).collect()).map_err(|error| anyhow!(error))?;
    let output = Output::begin(&options.output)?;
    let source = SmallFiles::read(&sampler)?;
    ensure!(source.folder.gguf().is_none(), "{:?} is a GGUF file; start from the model in safetensors", options.model);
    let given = options.calibration.as_ref().map(|path| texts::read(path, &source.model, options.calibration_tokens));
    let (given, tensors) = (given.transpose()?, source.folder.tensors()?);
    let weights = Weights::find(&source.spec, &tensors)?;
    ensure!(
        !weights.is_quantized(),
        "{:?} is quantized already; serve it as it is, or start from its weights in floats",
        options.model
    );

    let method = if format == WeightFormat::Int4 {
        let texts =
            given.map_or_else(|| texts::sample(&sampler, &weights, &source.model, options.calibration_tokens), Ok)?;
        let walk = Box::new(Walk::new(Cpu::new(machine::isa()?, threads)?, &weights, texts)?);
        Method::Int4 { walk, techniques: options.techniques() }
    } else {
        given.inspect(|_| warn!("--calibration has no effect on int8"));
        Method::Int8
    };
    let mut progress = Progress::new("layers quantized", weights.layers.len());
    flowrig_quantizer::quantize(&weights, method, output.path(), || progress.advance())?;
    drop(progress);
    write_small_files(&source.folder, format, &output)?;
    let bytes = output.finish()?;
    info!("wrote {} to {:?} in {:.0?}", show_bytes(bytes), options.output, started.elapsed());
    Ok(())
}

fn write_small_files(source: &Folder, format: WeightFormat, output: &Output) -> Result<()> {
    for name in COPIED.into_iter().filter(|name| source.has(name)) {
        std::fs::write(output.path().join(name), source.text(name)?)?;
    }
    let mut config = source.json(files::CONFIG)?;
    config["quantization_config"] = flowrig_spec::stored_config(&format.to_string());
    Ok(std::fs::write(output.path().join(files::CONFIG), format!("{config:#}\n"))?)
}

/// A bar on a terminal, and else a line now and then.
struct Progress {
    bar: ProgressBar,
    last_line: Instant,
}

impl Progress {
    const LINE_INTERVAL: Duration = Duration::from_secs(10);

    fn new(subject: &'static str, count: usize) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} {msg}, {eta} left");
        let bar = ProgressBar::new(count as u64).with_style(style.expect("the template is valid"));
        Self { bar: bar.with_message(subject).with_finish(ProgressFinish::AndClear), last_line: Instant::now() }
    }

    fn advance(&mut self) {
        self.bar.inc(1);
        if self.bar.is_hidden() && self.last_line.elapsed() >= Self::LINE_INTERVAL {
            self.last_line = Instant::now();
            info!("{}/{} {}", self.bar.position(), self.bar.length().unwrap_or(0), self.bar.message());
        }
    }
}
