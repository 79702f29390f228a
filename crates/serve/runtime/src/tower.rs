//! Finds a model's vision tower, and says what it takes on some hardware. A tower that cannot be used never stops the
//! start: the model then serves text, and its pictures are refused with a reason.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use flowrig_checkpoint::files::CONFIG;
use flowrig_checkpoint::{Error, Tensors};
use flowrig_cpu::machine;
use flowrig_device::Device;
use flowrig_device::backend::{Hardware, show_bytes};
use flowrig_program::Program;
use flowrig_quant::{CacheFormat, WeightFormat};
use flowrig_runner::{Tower, TowerSettings};
use flowrig_spec::{PositionTable, TowerSpec};
use flowrig_weights::dummy::{read_float_format, tower_tensors};
use flowrig_weights::{TowerWeights, Weights};
use tracing::{info, warn};

use crate::files::ModelFiles;
use crate::settings::ModelSettings;

/// Unless the processor is given options, the buffers take at most this fraction of the host's available memory. Qwen's
/// processors allow crops that need gigabytes, which must not keep a small machine from starting.
const BUFFER_FRACTION: usize = 8;
/// That limit always leaves room for a crop of so many tokens, which is more than any of Gemma's has.
const MIN_CROP_TOKENS: usize = 1280;

/// What a model's small files say of its tower.
pub struct TowerConfig {
    pub(crate) spec: TowerSpec,
    /// A larger crop is refused.
    max_crop_tokens: usize,
    dummy_tensors: Option<Tensors>,
}

impl TowerConfig {
    /// Reads the tower of a model that has a processor, or says why its pictures are refused.
    pub(crate) fn read(files: &ModelFiles, settings: &ModelSettings) -> Result<Self, String> {
        let ModelFiles { folder, spec: text, model, .. } = files;
        if folder.gguf().is_some() {
            return Err("a GGUF file has no image encoder, and `mmproj` files are not read".into());
        }
        let processor = model.pictures.clone()?.processor(None).map_err(|error| error.to_string())?;
        if text.pooler.is_some() {
            return Err("it is served for pooling".into());
        }
        let config = folder.config().map_err(|_| format!("its {CONFIG} cannot be read"))?;
        let in_config = |error| format!("in its {CONFIG}, {error}");
        let spec = TowerSpec::from_config(&config, text).map_err(in_config)?.ok_or("it has no image encoder")?;
        if spec.row_len() != text.hidden_size * (1 + text.crops.deepstack_layers) {
            return Err("the rows of its image encoder do not fit its language model".into());
        }
        let max_crop_tokens = processor.max_crop_tokens();
        let has_positions = match spec.positions {
            Some(PositionTable::Square(side)) => max_crop_tokens * spec.patches_per_token() == side * side,
            Some(PositionTable::Axes { len, .. }) => max_crop_tokens * spec.merger.side <= len,
            _ => true,
        };
        if !has_positions || processor.token_side() != spec.token_side() {
            return Err("the sizes of its image processor do not fit its image encoder".into());
        }
        let mut max_crop_tokens = max_crop_tokens.min(model.limits.max_model_len);
        let affordable = affordable_tokens(&spec, machine::available_memory());
        if affordable < max_crop_tokens && settings.media.processor_options.is_empty() {
            warn!(
                "to save memory, a picture of more than {affordable} tokens is refused; with `max_pixels` in \
                 --mm-processor-kwargs, you choose the limit, and larger pictures are scaled down"
            );
            max_crop_tokens = affordable;
        }
        let dummy_tensors = settings.has_dummy_weights.then(|| {
            let format = read_float_format(&config).map_err(in_config)?;
            tower_tensors(CONFIG.as_ref(), &spec, format).map_err(|error| error.to_string())
        });
        Ok(Self { dummy_tensors: dummy_tensors.transpose()?, spec, max_crop_tokens })
    }

    /// Finds the tower's weights among the checkpoint's `tensors`. `text` are those of the whole language model.
    pub fn find<'a>(&'a self, tensors: &'a Tensors, text: &Weights) -> Result<TowerToLoad<'a>, Error> {
        self.find_part(&self.spec, self.max_crop_tokens, tensors, text)
    }

    /// Does the same for a smaller tower that has some of this one's layers, and takes crops of so many tokens.
    pub(crate) fn find_part<'a>(
        &'a self,
        spec: &'a TowerSpec,
        max_crop_tokens: usize,
        tensors: &'a Tensors,
        text: &Weights,
    ) -> Result<TowerToLoad<'a>, Error> {
        let weights = TowerWeights::find(spec, self.dummy_tensors.as_ref().unwrap_or(tensors))?;
        Ok(TowerToLoad { weights, max_crop_tokens, text: Arc::clone(&text.program) })
    }
}

/// Returns the tokens of the largest crop that is given buffers by default, on a host with so much memory available.
fn affordable_tokens(spec: &TowerSpec, host_bytes: usize) -> usize {
    let (program, _) = Program::lower_tower(spec);
    let values: usize = program.buffers.iter().map(|own| own.rows(spec.patches_per_token(), 0) * own.columns).sum();
    (host_bytes / BUFFER_FRACTION / size_of::<f32>() / values).max(MIN_CROP_TOKENS)
}

impl ModelFiles {
    /// Returns the tower, if there is one and its weights can be read.
    pub fn find_tower<'a>(&'a self, tensors: &'a Tensors, text: &Weights) -> Option<TowerToLoad<'a>> {
        self.tower.as_ref()?.find(tensors, text).ok()
    }
}

/// A tower whose weights have been found. Its methods take the format that is `wanted` for the language model.
pub struct TowerToLoad<'a> {
    pub weights: TowerWeights<'a>,
    max_crop_tokens: usize,
    /// The program of the whole language model.
    text: Arc<Program>,
}

/// A tower is small, and nothing calibrates it, so it keeps eight bits where the language model has four.
fn weight_format(wanted: Option<WeightFormat>) -> Option<WeightFormat> {
    wanted.map(|format| if format == WeightFormat::Int4 { WeightFormat::Int8 } else { format })
}

impl TowerToLoad<'_> {
    /// Returns the tokens of the largest crop whose buffers the hardware can bind, which is zero if none fits.
    fn fitting_tokens(&self, hardware: &dyn Hardware) -> usize {
        let TowerWeights { spec, weights, .. } = &self.weights;
        let patches = spec.patches_per_token();
        let tokens = hardware.max_step_tokens(&weights.program, self.max_crop_tokens * patches) / patches;
        let has_one_size = matches!(spec.positions, Some(PositionTable::Square(_)));
        if has_one_size && tokens < self.max_crop_tokens { 0 } else { tokens }
    }

    /// Returns the number of tokens that a step needs room for, since no span may end within some models' crops.
    pub(crate) fn min_step_tokens(&self) -> usize {
        if self.text.sees_whole_crops() { self.max_crop_tokens } else { 1 }
    }

    /// Returns the memory of the weights, and that of the buffers.
    fn sizes(&self, hardware: &dyn Hardware, wanted: Option<WeightFormat>) -> [usize; 2] {
        let weights = &self.weights.weights;
        let rows = self.fitting_tokens(hardware) * self.weights.spec.patches_per_token();
        if rows == 0 {
            return [0; 2];
        }
        let values: usize = weights.program.buffers.iter().map(|own| own.rows(rows, 0) * own.columns).sum();
        // What a device keeps in reserve whatever the rows has been counted for the language model.
        let [least, most] = [1, rows].map(|rows| hardware.working_bytes(&weights.program, rows));
        let buffers = most.saturating_sub(least).max(values * size_of::<f32>());
        [hardware.weight_bytes(weights, weight_format(wanted)), buffers]
    }

    pub(crate) fn bytes(&self, hardware: &dyn Hardware, wanted: Option<WeightFormat>) -> usize {
        self.sizes(hardware, wanted).iter().sum()
    }

    /// Lists the formats that the weights are served in, as the log and the fingerprint have them.
    pub(crate) fn format_names(&self, hardware: &dyn Hardware, wanted: Option<WeightFormat>) -> String {
        let formats = self.weights.weights.distinct_formats(|own| hardware.layer_format(own, weight_format(wanted)));
        Vec::from_iter(formats.iter().map(ToString::to_string)).join(" and ")
    }

    pub(crate) fn announce(&self, hardware: &dyn Hardware, wanted: Option<WeightFormat>) {
        let [weights, buffers] = self.sizes(hardware, wanted).map(show_bytes);
        let formats = self.format_names(hardware, wanted);
        if let tokens @ 1.. = self.fitting_tokens(hardware) {
            info!("image encoder: {weights} of {formats} weights, and {buffers} for crops of up to {tokens} tokens");
        }
    }

    pub(crate) fn compile(
        &self,
        device: &dyn Device,
        wanted: Option<WeightFormat>,
        cache_format: CacheFormat,
        tunes: bool,
    ) -> io::Result<Tower> {
        let max_crop_tokens = self.max_crop_tokens;
        let settings = TowerSettings { weight_format: weight_format(wanted), cache_format, max_crop_tokens, tunes };
        Tower::load(device, &self.weights, &self.text, settings)
    }

    /// Loads the tower, or logs why this hardware cannot run it and returns `None`.
    pub(crate) fn load(
        &self,
        hardware: &dyn Hardware,
        device: &dyn Device,
        wanted: Option<WeightFormat>,
        cache_format: CacheFormat,
    ) -> io::Result<Option<Tower>> {
        let (max_crop_tokens, largest) = (self.fitting_tokens(hardware), self.max_crop_tokens);
        if max_crop_tokens == 0 {
            warn!("pictures are refused, since this GPU cannot bind the buffers of a crop of {largest} tokens");
            return Ok(None);
        }
        if max_crop_tokens < largest {
            warn!(
                "this GPU takes crops of only {max_crop_tokens} tokens, not {largest}, so larger pictures are refused; \
                 --mm-processor-kwargs can have them scaled down"
            );
        }
        let settings =
            TowerSettings { weight_format: weight_format(wanted), cache_format, max_crop_tokens, tunes: true };
        match Tower::load(device, &self.weights, &self.text, settings) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                warn!("pictures are refused, since {error}");
                Ok(None)
            }
            compiled => compiled.map(Some),
        }
    }
}
