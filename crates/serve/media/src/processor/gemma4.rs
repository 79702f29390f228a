//! Gemma 4 keeps a picture's shape, and makes it as large as a budget of tokens allows.

use std::sync::Arc;

use super::config::Config;
use super::{Family, Layout, Method};
use crate::resize::Size;
use crate::{Result, require};

pub(super) const FAMILY: Family = Family {
    classes: &["Gemma4"],
    defaults: r#"{
        "resample": 3, "do_normalize": false, "image_mean": 0.0, "image_std": 1.0,
        "patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280,
        "image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"
    }"#,
    options: &["max_soft_tokens"],
    read,
};

/// The models were trained with these budgets.
const BUDGETS: [usize; 5] = [70, 140, 280, 560, 1120];

#[derive(Debug)]
struct Budget {
    token_side: usize,
    tokens: usize,
    placeholder: String,
    begin: String,
    end: String,
}

fn read(config: &Config) -> Result<Arc<dyn Method>> {
    let tokens = config.get("max_soft_tokens").as_u64().unwrap_or(0) as usize;
    require!(BUDGETS.contains(&tokens), "`max_soft_tokens` must be one of {BUDGETS:?}");
    Ok(Arc::new(Budget {
        token_side: config.count("patch_size", 1..=64)? * config.count("pooling_kernel_size", 1..=8)?,
        tokens,
        placeholder: config.token("image_token")?,
        begin: config.token("boi_token")?,
        end: config.token("eoi_token")?,
    }))
}

impl Method for Budget {
    fn token_side(&self) -> usize {
        self.token_side
    }

    fn max_crop_tokens(&self) -> usize {
        self.tokens
    }

    fn placeholder(&self) -> &str {
        &self.placeholder
    }

    fn lay_out(&self, picture: Size) -> Layout {
        let Size { height, width } = picture;
        let scale = ((self.tokens * self.token_side.pow(2)) as f64 / (height * width) as f64).sqrt();
        let tokens = match [height, width].map(|side| (scale * side as f64 / self.token_side as f64) as usize) {
            [0, _] => [1, (width / height).min(self.tokens)],
            [_, 0] => [(height / width).min(self.tokens), 1],
            tokens => tokens,
        };
        let [height, width] = tokens.map(|tokens| tokens * self.token_side);
        Layout::one_crop(picture, Size { height, width }, format!("{}{}{}", self.begin, self.placeholder, self.end))
    }
}
