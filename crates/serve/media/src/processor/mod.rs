//! A model's processor decides how a picture is cut and resized, and which tokens stand around its crops. Each family
//! follows the class of the same name in Transformers, down to how that rounds.

mod config;
mod gemma3;
mod gemma4;
mod idefics3;
mod qwen;

use std::fmt::Debug;
use std::sync::Arc;

use flowrig_step::Grid;
use serde_json::{Map, Value};

use self::config::Config;
pub use self::config::ProcessorFiles;
use crate::decode::Header;
use crate::resize::{Area, Filter, Size};
use crate::{MediaError, Picture, Result, excerpt, require, sources};

const FAMILIES: [&Family; 4] = [&idefics3::FAMILY, &qwen::FAMILY, &gemma3::FAMILY, &gemma4::FAMILY];

struct Family {
    /// The names of its classes begin with one of these.
    classes: &'static [&'static str],
    /// This JSON object has the values of the fields and tokens that a model's files leave out.
    defaults: &'static str,
    /// A flag or a request may change these fields. The others have to suit the model's weights.
    options: &'static [&'static str],
    read: fn(&Config) -> Result<Arc<dyn Method>>,
}

trait Method: Debug + Send + Sync {
    /// Returns the side of the square of pixels that one token stands for.
    fn token_side(&self) -> usize;
    fn max_crop_tokens(&self) -> usize;
    fn placeholder(&self) -> &str;
    fn marker(&self) -> &str {
        self.placeholder()
    }
    fn lay_out(&self, picture: Size) -> Layout;
}

#[derive(Debug)]
pub(crate) struct Layout {
    /// The whole picture is first resized to each of these in turn.
    pub resizes: Vec<Size>,
    /// Each of these parts of the result is then resized to `crop_size`.
    pub areas: Vec<Area>,
    pub crop_size: Size,
    pub text: String,
}

impl Layout {
    fn one_crop(picture: Size, crop_size: Size, text: String) -> Self {
        Self { resizes: Vec::new(), areas: vec![Area::whole(picture)], crop_size, text }
    }
}

/// All that decides a picture's crops, other than its pixels.
#[derive(Debug)]
pub(crate) struct Plan {
    pub layout: Layout,
    pub grid: Grid,
    pub filter: Filter,
    pub normalisation: [[f32; 2]; 3],
}

#[derive(Clone)]
pub struct Processor {
    family: &'static Family,
    config: Config,
    method: Arc<dyn Method>,
    filter: Filter,
    normalisation: [[f32; 2]; 3],
    /// The image encoder's buffers are made for this, so a request's options do not raise it.
    max_crop_tokens: usize,
}

impl Processor {
    pub fn read(files: &ProcessorFiles) -> Result<Self> {
        let class = files.class()?;
        let family = FAMILIES.into_iter().find(|family| family.classes.iter().any(|name| class.starts_with(name)));
        let family = family.ok_or_else(|| MediaError(format!("{class} is not supported")))?;
        Self::new(family, files.config(family.defaults))
    }

    fn new(family: &'static Family, config: Config) -> Result<Self> {
        require!(config.flag("do_resize")?, "`do_resize` must be true");
        let method = (family.read)(&config)?;
        Ok(Self {
            family,
            filter: config.filter()?,
            normalisation: config.normalisation()?,
            max_crop_tokens: method.max_crop_tokens(),
            method,
            config,
        })
    }

    /// Applies `--mm-processor-kwargs`.
    pub fn with_options(&self, options: &Map<String, Value>) -> Result<Self> {
        let nested = options.get("images_kwargs").and_then(Value::as_object);
        let outer = options.iter().filter(|(name, _)| nested.is_none() || *name != "images_kwargs");
        let mut changes = Map::new();
        for (name, value) in outer.chain(nested.into_iter().flatten()) {
            require!(
                self.family.options.contains(&name.as_str()) || self.config.get(name) == value,
                "`{}` cannot be set for this model, whose options are {}",
                excerpt(name),
                self.family.options.join(", ")
            );
            let sizes = value.as_object().filter(|_| name == "size").into_iter().flatten();
            for (field, value) in sizes {
                let is_known = value.is_null() || !self.config.get("size")[field].is_null();
                require!(is_known, "`size.{}` cannot be set for this model", excerpt(field));
            }
            changes.insert(name.clone(), value.clone());
        }
        let mut config = self.config.clone();
        config.update(&changes);
        Self::new(self.family, config)
    }

    pub(crate) fn for_request(&self, options: &Map<String, Value>) -> Result<Self> {
        let changed =
            self.with_options(options).map_err(|error| MediaError(format!("mm_processor_kwargs: {error}")))?;
        Ok(Self { max_crop_tokens: self.max_crop_tokens, ..changed })
    }

    pub(crate) fn describe(&self) -> String {
        format!("{:?}", (&self.method, self.filter, self.normalisation))
    }

    /// Returns the token that a chat template writes for a picture.
    pub fn marker(&self) -> &str {
        self.method.marker()
    }

    /// Returns the token whose embedding a crop's rows replace.
    pub fn placeholder(&self) -> &str {
        self.method.placeholder()
    }

    /// Returns the side of the square of pixels that one token stands for.
    pub fn token_side(&self) -> usize {
        self.method.token_side()
    }

    pub fn max_crop_tokens(&self) -> usize {
        self.max_crop_tokens
    }

    /// Reads the header of a picture's file, checks the limits, and plans its crops.
    pub fn open(&self, bytes: Vec<u8>) -> Result<Picture> {
        sources::check_len(bytes.len() as u64)?;
        let header = Header::read(&bytes)?;
        let layout = self.method.lay_out(header.size);
        let side = self.token_side();
        let grid = Grid { height: layout.crop_size.height / side, width: layout.crop_size.width / side };
        require!(
            grid.tokens() <= self.max_crop_tokens,
            "with these mm_processor_kwargs the image has {} tokens, and the server allows {}; its \
             --mm-processor-kwargs can raise that",
            grid.tokens(),
            self.max_crop_tokens
        );
        let plan = Plan { layout, grid, filter: self.filter, normalisation: self.normalisation };
        Ok(Picture { bytes, header, plan })
    }
}
