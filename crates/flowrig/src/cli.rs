//! The command line.

use std::ffi::OsString;

use clap::{Args, Parser, ValueEnum};

use crate::sizes::{count_up_to, parse_size};

#[derive(Parser)]
#[command(name = "flowrig", version, about, args_override_self = true)]
pub enum Command {
    /// Serve a model over OpenAI's HTTP API
    Serve(ServeOptions),
    /// Chat with a model in the terminal
    Chat(ChatOptions),
}

#[derive(Args)]
pub struct ServeOptions {
    /// The address to listen on; 0.0.0.0 opens the server to the network
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    #[command(flatten)]
    pub model: ModelOptions,
}

#[derive(Args)]
pub struct ChatOptions {
    /// A system message that opens the conversation
    #[arg(long, value_name = "TEXT")]
    pub system_prompt: Option<String>,
    #[command(flatten)]
    pub model: ModelOptions,
}

#[derive(Args)]
pub struct ModelOptions {
    /// A Hugging Face hub id, or a folder with config.json, tokenizer.json and safetensors files
    #[arg(value_name = "MODEL", required_unless_present = "model")]
    positional_model: Option<String>,
    /// The same as MODEL
    #[arg(long, conflicts_with = "positional_model")]
    model: Option<String>,
    /// Quantize the weights at load [default: keep the checkpoint's precision]
    #[arg(long, short)]
    pub quantization: Option<Quantization>,
    /// Where the model runs
    #[arg(long, default_value = "cpu")]
    pub device: DeviceKind,
    /// CPU threads [default: the physical cores within the CPU quota]
    #[arg(long, value_name = "N", value_parser = count_up_to(1024))]
    pub threads: Option<usize>,
    /// The most tokens in a prompt and its output together [default: the model's own limit]
    #[arg(long, value_name = "TOKENS", value_parser = count_up_to(1 << 30))]
    pub max_model_len: Option<usize>,
    /// The most requests that run at once; the rest wait
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = count_up_to(1 << 20))]
    pub max_num_seqs: usize,
    /// The most tokens in one step; fewer keep streams smoother while prompts arrive [default: 512, or 2048 on a GPU]
    #[arg(long, value_name = "TOKENS", value_parser = count_up_to(1 << 20))]
    pub max_num_batched_tokens: Option<usize>,
    /// The size of the KV cache, such as 500M or 4GiB [default: half the memory that the weights leave]
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    pub kv_cache_memory_bytes: Option<usize>,
}

impl ModelOptions {
    pub fn name(&self) -> &str {
        self.positional_model.as_ref().or(self.model.as_ref()).expect("clap requires one of them")
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Quantization {
    /// Eight-bit integers, with no calibration
    Int8,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DeviceKind {
    Cpu,
    /// The best adapter of Vulkan, Metal or DirectX 12, a software one included
    Gpu,
}

pub fn parse() -> Command {
    Command::parse_from(std::env::args_os().map(with_hyphens))
}

/// vLLM takes `--max_model_len` for `--max-model-len`.
fn with_hyphens(argument: OsString) -> OsString {
    match argument.to_str().filter(|argument| argument.starts_with("--")) {
        Some(flag) => {
            let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
            (name.replace('_', "-") + value).into()
        }
        None => argument,
    }
}
