//! Qwen's processor keeps a picture near its own size, in whole tokens and between two bounds on its pixels.

use std::sync::Arc;

use super::config::Config;
use super::{Family, Layout, Method};
use crate::resize::Size;
use crate::{Result, limits, require};

pub(super) const FAMILY: Family = Family {
    classes: &["Qwen2VL", "Qwen2_5_VL", "Qwen3VL"],
    defaults: r#"{
        "resample": 3, "size": {"shortest_edge": 3136, "longest_edge": 1003520}, "patch_size": 14, "merge_size": 2,
        "image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711],
        "image_token": "<|image_pad|>"
    }"#,
    options: &["min_pixels", "max_pixels", "size"],
    read,
};

#[derive(Debug)]
struct SmartResize {
    token_side: usize,
    min_pixels: usize,
    max_pixels: usize,
    placeholder: String,
}

fn read(config: &Config) -> Result<Arc<dyn Method>> {
    let pixels = |name, alias| {
        let count = config.count(name, 1..=limits::PICTURE_PIXELS);
        count.map_err(|error| crate::MediaError(format!("`{alias}` or {error}")))
    };
    let min_pixels = pixels("size.shortest_edge", "min_pixels")?;
    let max_pixels = pixels("size.longest_edge", "max_pixels")?;
    require!(min_pixels <= max_pixels, "`min_pixels` is {min_pixels}, which is above `max_pixels`, {max_pixels}");
    Ok(Arc::new(SmartResize {
        token_side: config.count("patch_size", 1..=256)? * config.count("merge_size", 1..=16)?,
        min_pixels,
        max_pixels,
        placeholder: config.token("image_token")?,
    }))
}

impl Method for SmartResize {
    fn token_side(&self) -> usize {
        self.token_side
    }

    /// A crop can pass `max_pixels` in two ways: its shorter side is at least one token however thin the picture is,
    /// and both sides of a small picture are rounded up.
    fn max_crop_tokens(&self) -> usize {
        let [least, most] =
            [self.min_pixels, self.max_pixels].map(|pixels| pixels as f64 / self.token_side.pow(2) as f64);
        let ratio = limits::ASPECT_RATIO as f64;
        let thin = (most * ratio).sqrt();
        let enlarged = ((least * ratio).sqrt() + 1.0) * ((least / ratio).sqrt() + 1.0);
        most.max(thin).max(enlarged) as usize
    }

    fn placeholder(&self) -> &str {
        &self.placeholder
    }

    fn lay_out(&self, picture: Size) -> Layout {
        let sides = [picture.height, picture.width].map(|side| side as f64);
        let [token, least, most] = [self.token_side, self.min_pixels, self.max_pixels].map(|count| count as f64);
        let nearest = sides.map(|side| (side / token).round_ties_even());
        let pixels = nearest[0] * nearest[1] * token * token;
        let tokens = if pixels > most {
            let shrink = (sides[0] * sides[1] / most).sqrt();
            sides.map(|side| (side / shrink / token).floor().max(1.0))
        } else if pixels < least {
            let growth = (least / (sides[0] * sides[1])).sqrt();
            sides.map(|side| (side * growth / token).ceil())
        } else {
            nearest
        };
        let [height, width] = tokens.map(|tokens| tokens as usize * self.token_side);
        Layout::one_crop(picture, Size { height, width }, self.placeholder.clone())
    }
}
