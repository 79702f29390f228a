//! Idefics3 and SmolVLM cut a picture into square tiles, and follow those with the whole of it at a tile's size.

use std::sync::Arc;

use super::config::{Config, MAX_SIDE};
use super::{Family, Layout, Method};
use crate::Result;
use crate::resize::{Area, Size};

pub(super) const FAMILY: Family = Family {
    classes: &["Idefics3", "SmolVLM"],
    defaults: r#"{
        "resample": 1, "size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364},
        "do_image_splitting": true, "image_seq_len": 169,
        "image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"
    }"#,
    options: &["size", "do_image_splitting"],
    read,
};

#[derive(Debug)]
struct Tiles {
    longest_edge: usize,
    splits: bool,
    tile_side: usize,
    grid_side: usize,
    placeholder: String,
    border: String,
    overview: String,
}

fn read(config: &Config) -> Result<Arc<dyn Method>> {
    let tile_side = config.count("max_image_size.longest_edge", 1..=MAX_SIDE)?;
    Ok(Arc::new(Tiles {
        longest_edge: config.count("size.longest_edge", 1..=MAX_SIDE)?,
        splits: config.flag("do_image_splitting")?,
        tile_side,
        grid_side: config.grid_side("image_seq_len", tile_side)?,
        placeholder: config.token("image_token")?,
        border: config.token("fake_image_token")?,
        overview: config.token("global_image_token")?,
    }))
}

/// Gives a picture this longer side, and rounds the other up to a multiple.
fn scale(picture: Size, longer: usize, multiple: usize) -> Size {
    let ratio = picture.width as f64 / picture.height as f64;
    let rounded = |side: f64| (side as usize).next_multiple_of(multiple).max(1);
    if picture.width >= picture.height {
        Size { height: rounded(longer as f64 / ratio), width: longer }
    } else {
        Size { height: longer, width: rounded(longer as f64 * ratio) }
    }
}

impl Method for Tiles {
    fn token_side(&self) -> usize {
        self.tile_side / self.grid_side
    }

    fn max_crop_tokens(&self) -> usize {
        self.grid_side.pow(2)
    }

    fn placeholder(&self) -> &str {
        &self.placeholder
    }

    fn lay_out(&self, picture: Size) -> Layout {
        let Self { tile_side: side, placeholder, border, overview, .. } = self;
        let tile = Size::square(*side);
        let scaled = scale(picture, self.longest_edge, 2);
        let tiled = match self.splits {
            true => scale(scaled, scaled.height.max(scaled.width).next_multiple_of(*side), *side),
            false => tile,
        };
        let mut areas = Vec::new();
        let mut text = String::new();
        if tiled != tile {
            for row in 0..tiled.height / side {
                for column in 0..tiled.width / side {
                    areas.push(Area { top: row * side, left: column * side, size: tile });
                    text += &format!("{border}<row_{}_col_{}>{placeholder}", row + 1, column + 1);
                }
                text.push('\n');
            }
            text.push('\n');
        }
        areas.push(Area::whole(tiled));
        text += &format!("{border}{overview}{placeholder}{border}");
        Layout { resizes: vec![scaled, tiled], areas, crop_size: tile, text }
    }
}
