//! The flags of `flowrig quantize`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use flowrig_quant::WeightFormat;
use flowrig_quantizer::Techniques;

use super::values::count_up_to;

#[derive(Args)]
pub struct QuantizeOptions {
    /// A Hugging Face hub id, or a folder, with weights in floats
    pub model: String,
    /// The hub's branch, tag or commit [default: main]
    #[arg(long)]
    pub revision: Option<String>,
    /// The format of the weights
    #[arg(long, short)]
    quantization: Format,
    /// The folder to create
    #[arg(long, short, value_name = "FOLDER")]
    pub output: PathBuf,
    /// A text like those that the model will meet, for int4 [default: the model writes its own]
    #[arg(long, value_name = "FILE")]
    pub calibration: Option<PathBuf>,
    /// How much text is used
    #[arg(long, value_name = "TOKENS", default_value_t = 16384, value_parser = count_up_to(1 << 22))]
    pub calibration_tokens: usize,
    /// Leave out these techniques, to see what they buy
    #[arg(long, value_name = "TECHNIQUE", value_delimiter = ',')]
    without: Vec<Technique>,
    /// CPU threads [default: the physical cores within the CPU quota]
    #[arg(long, value_name = "N", value_parser = count_up_to(1024))]
    pub threads: Option<usize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// Eight bits, which need no calibration
    Int8,
    /// Four bits, and more where they matter most
    Int4,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Technique {
    Table,
    Clipping,
    Reordering,
    Outliers,
    Gptq,
}

impl QuantizeOptions {
    pub fn format(&self) -> WeightFormat {
        match self.quantization {
            Format::Int8 => WeightFormat::Int8,
            Format::Int4 => WeightFormat::Int4,
        }
    }

    pub fn techniques(&self) -> Techniques {
        let uses = |technique| !self.without.contains(&technique);
        Techniques {
            table: uses(Technique::Table),
            clipping: uses(Technique::Clipping),
            reordering: uses(Technique::Reordering),
            outliers: uses(Technique::Outliers),
            gptq: uses(Technique::Gptq),
        }
    }
}
