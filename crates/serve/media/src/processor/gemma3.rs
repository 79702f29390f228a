//! Gemma 3 squeezes a picture into a square. With *pan and scan*, it follows a long picture with a few parts of it.

use std::sync::Arc;

use super::config::{Config, MAX_SIDE};
use super::{Family, Layout, Method};
use crate::Result;
use crate::resize::{Area, Size};

pub(super) const FAMILY: Family = Family {
    classes: &["Gemma3Image", "Gemma3Processor"],
    defaults: r#"{
        "resample": 2, "size": {"height": 224, "width": 224}, "image_seq_length": 256,
        "do_pan_and_scan": false, "pan_and_scan_min_crop_size": 256, "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
        "image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"
    }"#,
    options: &[
        "do_pan_and_scan",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_ratio_to_activate",
    ],
    read,
};

const MAX_PARTS: usize = 64;

#[derive(Debug)]
struct PanAndScan {
    side: usize,
    grid_side: usize,
    pans: bool,
    min_part_side: usize,
    max_parts: usize,
    min_ratio: f64,
    placeholder: String,
    begin: String,
    end: String,
}

fn read(config: &Config) -> Result<Arc<dyn Method>> {
    let side = config.count("size.height", 1..=MAX_SIDE)?;
    config.count("size.width", side..=side)?;
    Ok(Arc::new(PanAndScan {
        side,
        grid_side: config.grid_side("image_seq_length", side)?,
        pans: config.flag("do_pan_and_scan")?,
        min_part_side: config.count("pan_and_scan_min_crop_size", 1..=1 << 20)?,
        max_parts: config.count("pan_and_scan_max_num_crops", 1..=MAX_PARTS)?,
        min_ratio: config.number("pan_and_scan_min_ratio_to_activate")?,
        placeholder: config.token("image_token")?,
        begin: config.token("boi_token")?,
        end: config.token("eoi_token")?,
    }))
}

impl PanAndScan {
    fn parts(&self, picture: Size) -> Vec<Area> {
        let longer = picture.height.max(picture.width);
        let shorter = picture.height.min(picture.width);
        let ratio = longer as f64 / shorter as f64;
        let count = ((ratio + 0.5) as usize).min(longer / self.min_part_side).max(2).min(self.max_parts);
        let step = longer.div_ceil(count);
        if !self.pans || ratio < self.min_ratio || step.min(shorter) < self.min_part_side {
            return Vec::new();
        }
        let part = |start: usize| {
            let len = step.min(longer - start);
            match picture.width >= picture.height {
                true => Area { top: 0, left: start, size: Size { width: len, ..picture } },
                false => Area { top: start, left: 0, size: Size { height: len, ..picture } },
            }
        };
        (0..longer).step_by(step).map(part).collect()
    }
}

impl Method for PanAndScan {
    fn token_side(&self) -> usize {
        self.side / self.grid_side
    }

    fn max_crop_tokens(&self) -> usize {
        self.grid_side.pow(2)
    }

    fn placeholder(&self) -> &str {
        &self.placeholder
    }

    fn marker(&self) -> &str {
        &self.begin
    }

    fn lay_out(&self, picture: Size) -> Layout {
        let crop = format!("\n\n{}{}{}\n\n", self.begin, self.placeholder, self.end);
        let parts = self.parts(picture);
        // The model was trained with these very words.
        let text = match parts.len() {
            0 => crop,
            count => format!(
                "Here is the original image {crop} and here are some crops to help you see better {}",
                vec![crop.as_str(); count].join(" ")
            ),
        };
        let mut layout = Layout::one_crop(picture, Size::square(self.side), text);
        layout.areas.extend(parts);
        layout
    }
}
