//! The checkpoints of `fixtures/pictures/` against float32 Transformers: the rows that their towers make of crops, and
//! the logprobs of a prompt with two pictures.

use std::sync::Arc;

use flowrig_checkpoint::Tensors;
use flowrig_device::Device;
use flowrig_interpreter::Interpreter;
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_runner::{Tower, TowerSettings};
use flowrig_spec::TowerSpec;
use flowrig_step::{Crop, Encoding, Grid, PlacedCrop};
use flowrig_weights::TowerWeights;
use flowrig_weights::dummy::tower_tensors;
use safetensors::SafeTensors;
use serde_json::{Value, from_value};

use crate::fixtures::{Model, folder, with_pictures};
use crate::hardware::Hardware;

const FLOAT32: WeightFormat = WeightFormat::Float(FloatFormat::F32);
/// No fixture has a larger crop.
const MAX_CROP_TOKENS: usize = 80;
/// This bounds the error of a token's row, relative to its norm.
const F32_ERROR: f32 = 2e-5;
const F16_ERROR: f32 = 1e-2;

/// An open checkpoint with a tower, and the crops of its prompt.
pub struct Fixture {
    model: Model,
    tower: TowerSpec,
    pub crops: Vec<PlacedCrop>,
    /// What Transformers makes of each crop.
    rows: Vec<Vec<f32>>,
}

impl Fixture {
    fn all() -> impl Iterator<Item = Self> {
        with_pictures().into_iter().map(Self::open)
    }

    /// Returns the fixture of a model, if that is one of those with pictures.
    pub fn of(model: &Model) -> Option<Self> {
        model.name.starts_with("pictures/").then(|| Self::open(model.name.clone()))
    }

    fn open(name: String) -> Self {
        let folder = folder(&name);
        let model = Model::open(name);
        let tower = TowerSpec::from_config(&folder.config().unwrap(), &model.spec).unwrap().unwrap();
        let expected = folder.json("expected.json").unwrap();
        let bytes = std::fs::read(folder.path("expected.safetensors")).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        let crop = |(index, placed): (usize, &Value)| {
            let pixels = tensors.tensor(&format!("pixels.{index}")).unwrap();
            let [height, width] = from_value(placed["grid"].clone()).unwrap();
            let crop = Crop {
                hash: [index as u8; 32],
                height: pixels.shape()[0],
                width: pixels.shape()[1],
                pixels: pixels.data().into(),
                normalisation: from_value(expected["normalisation"].clone()).unwrap(),
                grid: Grid { height, width },
            };
            let rows = bytemuck::pod_collect_to_vec(tensors.tensor(&format!("rows.{index}")).unwrap().data());
            (PlacedCrop { start: from_value(placed["start"].clone()).unwrap(), crop: Arc::new(crop) }, rows)
        };
        let (crops, rows) = expected["crops"].as_array().unwrap().iter().enumerate().map(crop).unzip();
        Self { model, tower, crops, rows }
    }

    pub fn load(&self, device: &dyn Device, weights: WeightFormat, cache: FloatFormat) -> Tower {
        self.load_from(&self.model.tensors, device, weights, cache)
    }

    fn load_from(&self, tensors: &Tensors, device: &dyn Device, weights: WeightFormat, cache: FloatFormat) -> Tower {
        let settings = TowerSettings {
            weight_format: Some(weights),
            cache_format: cache.into(),
            max_crop_tokens: MAX_CROP_TOKENS,
            tunes: false,
        };
        let tower = TowerWeights::find(&self.tower, tensors).unwrap();
        Tower::load(device, &tower, &self.model.weights().program, settings).unwrap()
    }

    /// Returns the largest relative error of a token's row, in the first crop and in the last.
    fn error(&self, tower: &mut Tower) -> f32 {
        let mut errors = Vec::new();
        for index in [0, self.crops.len() - 1] {
            let rows = tower.encode_whole(&self.crops[index].crop).unwrap();
            assert_eq!(rows.len(), self.rows[index].len());
            for (own, expected) in rows.chunks(self.tower.row_len()).zip(self.rows[index].chunks(self.tower.row_len()))
            {
                let error: f32 = own.iter().zip(expected).map(|(own, expected)| (own - expected).powi(2)).sum();
                errors.push((error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt().abs());
            }
        }
        errors.into_iter().max_by(f32::total_cmp).unwrap()
    }

    /// Encodes the last crop in pieces of these lengths, after a piece of the first that is given up.
    fn check_pieces(&self, tower: &mut Tower, lengths: &[usize]) {
        let [first, crop] = [0, self.crops.len() - 1].map(|index| &self.crops[index].crop);
        let whole = tower.encode_whole(crop).unwrap();
        let [first_cost, cost] = [first, crop].map(|crop| tower.description().cost(crop.grid));
        for &len in lengths {
            assert_eq!(tower.encode(&Encoding { crop: Arc::clone(first), piece: 0..first_cost / 2 }).unwrap(), None);
            for start in (0..cost).step_by(len) {
                let piece = start..cost.min(start + len);
                let expected = (piece.end == cost).then_some(&whole);
                let rows = tower.encode(&Encoding { crop: Arc::clone(crop), piece }).unwrap();
                assert!(rows.as_ref() == expected, "{} in pieces of {len}", self.model.name);
            }
        }
    }
}

#[test]
fn towers_agree_with_transformers_to_rounding() {
    let cpus = Hardware::cpus().into_iter().map(|cpu| (format!("{cpu:?}"), cpu.open(1)));
    let devices = Vec::from_iter(cpus.chain([("the interpreter".into(), Box::new(Interpreter) as _)]));
    for fixture in Fixture::all() {
        for (name, device) in &devices {
            let error = fixture.error(&mut fixture.load(device.as_ref(), FLOAT32, FloatFormat::F32));
            assert!(error < F32_ERROR, "{} on {name}: {error}", fixture.model.name);
        }
    }
}

#[test]
fn the_bits_of_a_tower_do_not_depend_on_its_pieces() {
    let cpu = Hardware::fastest_cpu().open(2);
    for fixture in Fixture::all() {
        for (weights, cache) in [(FLOAT32, FloatFormat::F32), (WeightFormat::Int8, FloatFormat::Bf16)] {
            fixture.check_pieces(&mut fixture.load(cpu.as_ref(), weights, cache), &[1, 7]);
        }
    }
}

/// The emulation takes the one with the most kinds of operations.
#[test]
fn towers_on_cuda_agree_with_transformers_in_any_pieces() {
    for (name, hardware) in crate::cuda::cases(with_pictures(), &["pictures/gemma4-clipped"]) {
        let fixture = Fixture::open(name);
        let tower = &mut fixture.load(&*hardware.open(1), WeightFormat::Float(FloatFormat::F16), FloatFormat::F16);
        let error = fixture.error(tower);
        assert!(error < F16_ERROR, "{} on {hardware:?}: {error}", fixture.model.name);
        fixture.check_pieces(tower, &[7]);
    }
}

#[test]
fn a_tower_refuses_a_stray_piece_and_a_crop_that_does_not_fit() {
    for fixture in Fixture::all() {
        let mut tower = fixture.load(&Interpreter, FLOAT32, FloatFormat::F32);
        let crop = &fixture.crops[0].crop;
        assert!(tower.encode(&Encoding { crop: Arc::clone(crop), piece: 1..2 }).is_err());
        let grid = Grid { width: crop.grid.width + 1, ..crop.grid };
        assert!(tower.encode_whole(&Arc::new(Crop { grid, pixels: crop.pixels.clone(), ..**crop })).is_err());
    }
}

#[test]
fn dummy_towers_give_finite_rows_that_differ() {
    let cpu = Hardware::fastest_cpu().open(1);
    for fixture in Fixture::all() {
        let tensors = tower_tensors(fixture.model.tensors.path(), &fixture.tower, FloatFormat::Bf16).unwrap();
        let mut tower = fixture.load_from(&tensors, cpu.as_ref(), FLOAT32, FloatFormat::F32);
        let rows = tower.encode_whole(&fixture.crops[0].crop).unwrap();
        let is_sound = rows.iter().all(|value| value.is_finite()) && rows[0] != rows[fixture.tower.row_len()];
        assert!(is_sound, "{}", fixture.model.name);
    }
}
