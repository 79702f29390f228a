//! The flags that say where a model's files come from.

use std::convert::Infallible;
use std::path::PathBuf;

use clap::Args;
use flowrig_runtime::settings::{Hub, HubToken};

/// A bare flag stands for `true`, which is also how a file of flags asks for the stored token.
fn parse_token(text: &str) -> Result<HubToken, Infallible> {
    Ok(match text.trim() {
        "" => HubToken::Implicit,
        "true" => HubToken::Stored,
        token => HubToken::Given(token.into()),
    })
}

#[derive(Args)]
#[command(next_help_heading = "Files")]
pub struct SourceOptions {
    /// A hub id or a folder whose tokenizer and chat template replace the model's
    #[arg(long, value_name = "NAME")]
    pub tokenizer: Option<String>,
    /// The tokenizer's branch, tag or commit [default: --revision]
    #[arg(long, value_name = "REVISION")]
    pub tokenizer_revision: Option<String>,
    /// Where downloads are kept [default: Hugging Face's cache]
    #[arg(long, value_name = "FOLDER")]
    download_dir: Option<PathBuf>,
    /// The hub's token, which other users can see in a list of processes [default: HF_TOKEN, or the stored one]
    #[arg(long, value_name = "TOKEN", value_parser = parse_token)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    hf_token: Option<HubToken>,
}

impl SourceOptions {
    pub fn hub(&self) -> Hub {
        let token = self.hf_token.clone().unwrap_or_default();
        Hub { download_dir: self.download_dir.clone(), token, skips_weights: false }
    }
}
