//! A picture on its way into a prompt, and what a served model needs to take one.

use std::iter::repeat_n;
use std::sync::Arc;

use flowrig_step::{Crop, Grid};
use serde_json::{Map, Value};

use crate::cache::CropCache;
use crate::decode::Header;
use crate::processor::Plan;
use crate::resize::{Area, Rgb};
use crate::{MediaSettings, Processor, Result, Sources, limits, require};

/// A picture whose header has been read and checked. Its pixels are not yet decoded.
pub struct Picture {
    pub(crate) bytes: Vec<u8>,
    pub(crate) header: Header,
    pub(crate) plan: Plan,
}

impl Picture {
    /// Returns what takes the place of [`Processor::marker`]. It has one [`Processor::placeholder`] for each crop.
    pub fn text(&self) -> &str {
        &self.plan.layout.text
    }

    pub fn grids(&self) -> Vec<Grid> {
        vec![self.plan.grid; self.plan.layout.areas.len()]
    }

    /// Returns how many placeholders stand for the picture once they are expanded.
    pub fn tokens(&self) -> usize {
        self.plan.grid.tokens() * self.plan.layout.areas.len()
    }

    /// Decodes and resizes the picture. [`Pictures::crops`] does so through a cache.
    pub fn crops(&self) -> Result<Vec<Arc<Crop>>> {
        let Plan { layout, grid, filter, normalisation } = &self.plan;
        let mut picture = self.header.decode(&self.bytes)?;
        for &size in &layout.resizes {
            if size != picture.size {
                picture = picture.resize(Area::whole(picture.size), size, *filter);
            }
        }
        let crop = |area: &Area| {
            let Rgb { size, pixels } = picture.resize(*area, layout.crop_size, *filter);
            let mut hasher = blake3::Hasher::new();
            let hash =
                hasher.update(format!("{size:?}{grid:?}{normalisation:?}").as_bytes()).update(&pixels).finalize();
            Arc::new(Crop {
                hash: hash.into(),
                height: size.height,
                width: size.width,
                pixels,
                normalisation: *normalisation,
                grid: *grid,
            })
        };
        Ok(layout.areas.iter().map(crop).collect())
    }
}

/// A served model's processor, with the operator's settings and a cache.
pub struct Pictures {
    processor: Processor,
    placeholder_id: u32,
    settings: MediaSettings,
    cache: CropCache,
}

impl Pictures {
    /// The processor has the settings' options already.
    pub fn new(processor: Processor, placeholder_id: u32, settings: MediaSettings) -> Self {
        Self { processor, placeholder_id, settings, cache: CropCache::default() }
    }

    pub fn sources(&self) -> &Sources {
        &self.settings.sources
    }

    pub fn placeholder_id(&self) -> u32 {
        self.placeholder_id
    }

    /// Returns a text that differs if two servers would make other tokens or crops of a picture.
    pub fn describe(&self) -> String {
        self.processor.describe()
    }

    pub fn check_count(&self, count: usize) -> Result<()> {
        let limit = self.settings.max_pictures;
        require!(
            count <= limit,
            "the prompt has {count} images, and the server's --limit-mm-per-prompt allows {limit}"
        );
        Ok(())
    }

    /// Returns the processor for a request that has these `mm_processor_kwargs`.
    pub fn processor(&self, options: Option<&Map<String, Value>>) -> Result<Processor> {
        options.map_or_else(|| Ok(self.processor.clone()), |options| self.processor.for_request(options))
    }

    /// Returns a picture's crops, which may block for as long as decoding takes. Only a request with the same `salt`
    /// finds them in the cache, so the time taken tells nobody else what has been sent.
    pub fn crops(&self, picture: &Picture, salt: &[u8]) -> Result<Vec<Arc<Crop>>> {
        let mut key = blake3::Hasher::new_keyed(blake3::hash(salt).as_bytes());
        key.update(blake3::hash(format!("{:?}", picture.plan).as_bytes()).as_bytes()).update(&picture.bytes);
        self.cache.get_or_make(key.finalize().into(), || picture.crops())
    }
}

impl Processor {
    /// Opens all the pictures of a request, within the limit on their pixels together.
    pub fn open_all(&self, files: Vec<Vec<u8>>) -> Result<Vec<Picture>> {
        let pictures = files.into_iter().map(|file| self.open(file)).collect::<Result<Vec<_>>>()?;
        let pixels: usize = pictures.iter().map(|picture| picture.header.size.pixels()).sum();
        let limit = limits::REQUEST_PIXELS;
        require!(pixels <= limit, "the images have {pixels} pixels together, and the limit is {limit}");
        Ok(pictures)
    }
}

/// Repeats each placeholder in a prompt for all of its crop's tokens. This also returns where each crop starts.
pub fn expand(tokens: &[u32], placeholder: u32, grids: &[Grid]) -> Result<(Vec<u32>, Vec<usize>)> {
    let found = tokens.iter().filter(|&&token| token == placeholder).count();
    require!(
        found == grids.len(),
        "the prompt has {found} image tokens where its images need {}; its text must not hold the model's image token",
        grids.len()
    );
    let mut expanded = Vec::new();
    let mut starts = Vec::new();
    for (index, text) in tokens.split(|&token| token == placeholder).enumerate() {
        expanded.extend_from_slice(text);
        if let Some(grid) = grids.get(index) {
            starts.push(expanded.len());
            expanded.extend(repeat_n(placeholder, grid.tokens()));
        }
    }
    Ok((expanded, starts))
}
