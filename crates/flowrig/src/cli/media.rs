//! The flags about the pictures in prompts.

use std::path::PathBuf;

use clap::Args;
use flowrig_media::{MediaSettings, Sources, limits};
use serde_json::{Map, Value};
use url::Host;

use super::values::parse_object;

#[derive(Args)]
#[command(next_help_heading = "Images")]
pub struct MediaOptions {
    /// The hosts that an image's http or https URL may name, and be redirected to [default: none]
    #[arg(long, value_name = "HOST", num_args = 1.., value_parser = parse_host)]
    allowed_media_domains: Vec<Host>,
    /// The folder under which an image's file URL may lie [default: none]
    #[arg(long, value_name = "FOLDER", value_parser = parse_folder)]
    allowed_local_media_path: Option<PathBuf>,
    /// The most images in a prompt, such as {"image": 4}; at 0 the image encoder is not loaded [default: 999]
    #[arg(long, value_name = "JSON", value_parser = parse_limits)]
    limit_mm_per_prompt: Option<usize>,
    /// Serve only text, and do not load the image encoder
    #[arg(long, overrides_with = "no_language_model_only")]
    language_model_only: bool,
    #[arg(long, hide = true, overrides_with = "language_model_only")]
    no_language_model_only: bool,
    /// Options of the model's image processor, such as {"max_pixels": 1003520}
    #[arg(long, value_name = "JSON", value_parser = parse_object)]
    mm_processor_kwargs: Option<Map<String, Value>>,
}

impl MediaOptions {
    pub fn settings(&self) -> MediaSettings {
        let limit = self.limit_mm_per_prompt.unwrap_or(limits::DEFAULT_COUNT);
        MediaSettings {
            sources: Sources::new(self.allowed_media_domains.clone(), self.allowed_local_media_path.clone()),
            max_pictures: if self.language_model_only { 0 } else { limit },
            processor_options: self.mm_processor_kwargs.clone().unwrap_or_default(),
        }
    }
}

fn parse_host(text: &str) -> Result<Host, &'static str> {
    let host = text.parse().map(Host::Ipv6).or_else(|_| Host::parse(text));
    host.ok().filter(|_| !text.contains(['*', ','])).ok_or("expected a host's whole name, without a scheme or a port")
}

fn parse_folder(text: &str) -> Result<PathBuf, &'static str> {
    std::path::absolute(text).ok().filter(|path| path.is_dir()).ok_or("expected a folder that exists")
}

/// Returns the limit on images. Beside a count, vLLM takes the sizes of inputs to profile with, which are ignored.
fn parse_limits(text: &str) -> Result<usize, String> {
    let pair = |pair: &str| {
        let (modality, count) = pair.split_once('=')?;
        Some((modality.trim().to_string(), count.trim().parse::<u64>().ok()?.into()))
    };
    // Older versions of vLLM take `image=4,video=0`.
    let limits = text.split(',').map(pair).collect::<Option<_>>().map_or_else(|| parse_object(text), Ok)?;
    let mut images = limits::DEFAULT_COUNT;
    for (modality, limit) in &limits {
        let count = match limit {
            Value::Object(options) => options.get("count").map_or(Some(limits::DEFAULT_COUNT as u64), Value::as_u64),
            count => count.as_u64(),
        };
        let count = count.ok_or_else(|| format!("the limit of {modality:?} must be a whole number"))?;
        match modality.as_str() {
            "image" => images = count as usize,
            "video" | "audio" => {}
            _ => return Err(format!("{modality:?} is not \"image\", \"video\" or \"audio\"")),
        }
    }
    Ok(images)
}

#[cfg(test)]
mod tests {
    use crate::cli::ModelOptions;

    fn limit(flags: &[&str]) -> Option<usize> {
        let options = ModelOptions::from_flags(flags.iter().map(Into::into).collect());
        options.ok().map(|options| options.settings().media.max_pictures)
    }

    #[test]
    fn the_limit_on_images_takes_vllms_forms() {
        for form in [r#"{"image": 3, "video": 0}"#, r#"{"image": {"count": 3, "width": 512}}"#, "video=1,image=3"] {
            assert_eq!(limit(&["--limit-mm-per-prompt", form]), Some(3), "{form}");
        }
        assert_eq!(limit(&["--limit-mm-per-prompt.image", "3", "--limit-mm-per-prompt.video", "0"]), Some(3));
        assert_eq!(limit(&["--limit-mm-per-prompt", "image=3", "--language-model-only"]), Some(0));
        for form in [r#"{"images": 3}"#, r#"{"image": -1}"#, "3"] {
            assert_eq!(limit(&["--limit-mm-per-prompt", form]), None, "{form}");
        }
    }
}
