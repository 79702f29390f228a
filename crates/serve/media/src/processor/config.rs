//! Gathers a processor's fields from a model's files, and reads them with their bounds.

use std::ops::RangeInclusive;

use serde_json::{Map, Value, json};

use crate::resize::Filter;
use crate::{MediaError, Result, require};

/// These fields name tokens, which the tokenizer's config may do too.
const TOKENS: [&str; 5] = ["image_token", "boi_token", "eoi_token", "fake_image_token", "global_image_token"];
/// Qwen's older files have these names for the fields of `size`.
const SIZE_ALIASES: [(&str, &str); 2] = [("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")];
pub(super) const MAX_SIDE: usize = 4096;

/// The contents of the files that describe a processor. One that is missing is null or an empty object.
#[derive(Default)]
pub struct ProcessorFiles {
    /// `preprocessor_config.json`, where older models describe their image processor.
    pub preprocessor: Value,
    /// `processor_config.json`, where newer models do so under `image_processor`.
    pub processor: Value,
    /// `tokenizer_config.json`.
    pub tokenizer: Value,
}

impl ProcessorFiles {
    fn image_processor(&self) -> &Value {
        self.processor.get("image_processor").unwrap_or(&self.preprocessor)
    }

    /// Whether the files describe any processor of pictures, be it one that is not supported.
    pub fn has_processor(&self) -> bool {
        self.class().is_ok()
    }

    pub(super) fn class(&self) -> Result<&str> {
        let fields = self.image_processor();
        let class = fields["image_processor_type"].as_str().or(fields["processor_class"].as_str());
        class.ok_or_else(|| MediaError("no `image_processor_type` is given".into()))
    }

    pub(super) fn config(&self, defaults: &str) -> Config {
        let mut config = Config(json!({
            "do_resize": true,
            "size": {},
            "do_convert_rgb": true,
            "do_rescale": true,
            "rescale_factor": 1.0 / 255.0,
            "do_normalize": true,
            "image_mean": 0.5,
            "image_std": 0.5,
        }));
        let defaults = serde_json::from_str(defaults).expect("a family's defaults are JSON");
        let lengths = ["image_seq_len", "image_seq_length"].map(|name| (name, self.processor[name].clone()));
        let tokens = TOKENS.map(|name| {
            let token = self.tokenizer.get(name).unwrap_or(&self.tokenizer["extra_special_tokens"][name]);
            (name, token.get("content").unwrap_or(token).clone())
        });
        let others = Value::from_iter(lengths.into_iter().chain(tokens));
        for fields in [&defaults, self.image_processor(), &others].into_iter().filter_map(Value::as_object) {
            config.update(fields);
        }
        config
    }
}

/// A JSON object with all of a processor's fields.
#[derive(Clone)]
pub(super) struct Config(Value);

impl Config {
    /// A null leaves its field as it is, and so does the absence of one of `size`'s fields.
    pub fn update(&mut self, changes: &Map<String, Value>) {
        let mut sizes = Map::new();
        for (name, value) in changes.iter().filter(|(_, value)| !value.is_null()) {
            match value {
                Value::Object(fields) if name == "size" => sizes = fields.clone(),
                _ => self.0[name] = value.clone(),
            }
        }
        for (alias, name) in SIZE_ALIASES {
            let inner = sizes.remove(alias);
            if let Some(value) = changes.get(alias).filter(|value| !value.is_null()).cloned().or(inner) {
                sizes.insert(name.into(), value);
            }
        }
        if let Some(size) = self.0.get_mut("size").and_then(Value::as_object_mut) {
            size.extend(sizes.into_iter().filter(|(_, value)| !value.is_null()));
        }
    }

    /// Dots in the name lead into nested objects.
    pub fn get(&self, name: &str) -> &Value {
        name.split('.').fold(&self.0, |value, part| &value[part])
    }

    fn read<T>(&self, name: &str, expected: &str, convert: impl Fn(&Value) -> Option<T>) -> Result<T> {
        convert(self.get(name)).ok_or_else(|| MediaError(format!("`{name}` must be {expected}")))
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        self.read(name, "true or false", Value::as_bool)
    }

    pub fn number(&self, name: &str) -> Result<f64> {
        self.read(name, "a number above 0", |value| value.as_f64().filter(|number| *number > 0.0))
    }

    pub fn count(&self, name: &str, range: RangeInclusive<usize>) -> Result<usize> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.read(name, &expected, |value| usize::try_from(value.as_u64()?).ok().filter(|count| range.contains(count)))
    }

    pub fn token(&self, name: &str) -> Result<String> {
        self.read(name, "a token", |value| value.as_str().filter(|text| !text.is_empty()).map(String::from))
    }

    /// Returns the side in tokens of a square crop that has `pixels` on each side, and as many tokens as a field says.
    /// A few pixels may be left over, which the image encoder ignores.
    pub fn grid_side(&self, name: &str, pixels: usize) -> Result<usize> {
        let tokens = self.count(name, 1..=pixels * pixels)?;
        let side = tokens.isqrt();
        require!(
            side * side == tokens && pixels / (pixels / side) == side,
            "`{name}` is {tokens}, which does not divide a crop of {pixels} by {pixels} pixels into squares"
        );
        Ok(side)
    }

    /// The numbers are Pillow's.
    pub fn filter(&self) -> Result<Filter> {
        self.read("resample", "1 (Lanczos), 2 (bilinear) or 3 (bicubic)", |value| match value.as_u64()? {
            1 => Some(Filter::Lanczos),
            2 => Some(Filter::Bilinear),
            3 => Some(Filter::Bicubic),
            _ => None,
        })
    }

    /// Returns the scale and the shift of each colour.
    pub fn normalisation(&self) -> Result<[[f32; 2]; 3]> {
        let rescale = if self.flag("do_rescale")? { self.number("rescale_factor")? } else { 1.0 };
        if !self.flag("do_normalize")? {
            return Ok([[rescale as f32, 0.0]; 3]);
        }
        let colours = |name| {
            self.read(name, "one number or three", |value| match value.as_array().map(Vec::as_slice) {
                Some([red, green, blue]) => Some([red.as_f64()?, green.as_f64()?, blue.as_f64()?]),
                _ => Some([value.as_f64()?; 3]),
            })
        };
        let means = colours("image_mean")?;
        let deviations = colours("image_std")?;
        require!(deviations.iter().all(|deviation| *deviation > 0.0), "`image_std` must be above 0");
        Ok([0, 1, 2].map(|colour| [rescale, -means[colour]].map(|value| (value / deviations[colour]) as f32)))
    }
}
