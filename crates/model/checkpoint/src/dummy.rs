//! Dummy tensors, whose contents are computed as they are read. Each value depends only on its tensor's name and on its
//! place, so all readers and ranks see the same, however they cut their reads.

use std::ops::Range;
use std::path::Path;

use flowrig_quant::FloatFormat;
use safetensors::Dtype;

use crate::tensors::{Entry, Kind, Source, TensorFile};
use crate::{Error, Tensors};

/// A tensor's random words come in runs of this length. Each run is the exclusive or of two windows of [`NOISE`], which
/// is several times as fast as a hash for each word. The table stays in the CPU's first cache.
const RUN: usize = 512;
const WINDOWS: usize = 2048;
static NOISE: [u32; 2 * WINDOWS + 2 * RUN] = {
    let mut words = [0; _];
    let mut index = 0;
    while index < words.len() {
        words[index] = mix(index as u64) as u32;
        index += 1;
    }
    words
};
/// This prime is larger than any size in a config, so multiplying by it permutes the indices of a tensor.
const SHUFFLING_STRIDE: u64 = 16_777_259;
const SIGN: u32 = 1 << 31;

/// This is the output function of SplitMix64.
const fn mix(seed: u64) -> u64 {
    let mut bits = seed.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ bits >> 31
}

/// What a dummy tensor holds.
#[derive(Clone, Debug)]
pub enum Fill {
    /// The values are spread evenly from `centre - radius` to `centre + radius`. None is zero or subnormal.
    Floats {
        format: FloatFormat,
        centre: f32,
        radius: f32,
    },
    RandomBytes(Dtype),
    /// FP8 numbers of both signs, whose magnitudes are from 0.5 to 1.875.
    RandomFp8,
    RepeatedBytes(Dtype, Vec<u8>),
    /// The tensor's words of 32 bits are a permutation of their own indices, each divided by this number.
    ShuffledIndices(Dtype, usize),
}

pub struct DummyTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub fill: Fill,
}

impl Tensors {
    /// Returns tensors that lie in no file. Errors name `model`.
    pub fn dummy(model: &Path, tensors: Vec<DummyTensor>) -> Result<Self, Error> {
        let file = |DummyTensor { name, shape, fill }| {
            let (kind, width) = match fill {
                Fill::Floats { format, .. } => (Kind::Floats(format), format.bytes()),
                Fill::RandomFp8 => (Kind::Other(Dtype::F8_E4M3), 1),
                Fill::RandomBytes(dtype) | Fill::RepeatedBytes(dtype, _) | Fill::ShuffledIndices(dtype, _) => {
                    (Kind::Other(dtype), dtype.bitsize() / 8)
                }
            };
            let len = shape.iter().product::<usize>() * width;
            let seed = name.bytes().fold(0, |seed, byte| mix(seed ^ u64::from(byte)));
            let entries = vec![(name, Entry { kind, shape, start: 0, len })];
            TensorFile::new(model.into(), Source::Dummy(Generator { fill, seed, len }), entries)
        };
        Self::new(model, crate::files::CONFIG, tensors.into_iter().map(file).collect())
    }
}

/// Computes the contents of one tensor of `len` bytes.
pub(crate) struct Generator {
    fill: Fill,
    seed: u64,
    len: usize,
}

impl Generator {
    /// Converts the random words from number `first` on into `values`.
    fn convert_words<T>(&self, mut first: usize, mut values: &mut [T], convert: impl Fn(u32) -> T) {
        while !values.is_empty() {
            let within = first % RUN;
            let run = values.split_off_mut(..values.len().min(RUN - within)).expect("the run is no longer");
            let hash = mix(self.seed.wrapping_add((first / RUN) as u64));
            let low = &NOISE[hash as usize % WINDOWS + within..];
            let high = &NOISE[WINDOWS + RUN + (hash >> 16) as usize % WINDOWS + within..];
            for ((value, low), high) in run.iter_mut().zip(low).zip(high) {
                *value = convert(low ^ high ^ (hash >> 32) as u32);
            }
            first += run.len();
        }
    }

    /// Computes a tensor of floats from value number `first` on.
    pub fn floats(&self, first: usize, values: &mut [f32]) {
        let Fill::Floats { format, centre, radius } = self.fill else { unreachable!("the tensor's type was checked") };
        let (dropped_bits, least) = match format {
            FloatFormat::Bf16 => (16, f32::MIN_POSITIVE),
            FloatFormat::F16 => (13, 2f32.powi(-14)),
            FloatFormat::F32 => (0, f32::MIN_POSITIVE),
        };
        let scale = radius / SIGN as f32;
        self.convert_words(first, values, |word| {
            let value = centre + word.cast_signed() as f32 * scale;
            let magnitude = (value.abs() + least).to_bits() & u32::MAX << dropped_bits;
            f32::from_bits(magnitude | value.to_bits() & SIGN)
        });
    }

    /// Computes a tensor of codes from byte number `first` on.
    pub fn bytes(&self, first: usize, bytes: &mut [u8]) {
        let indices: Range<usize> = first / 4..(first + bytes.len()).div_ceil(4);
        let mut words = vec![[0; 4]; indices.len()];
        match &self.fill {
            Fill::Floats { .. } => unreachable!("the tensor's type was checked"),
            Fill::RandomBytes(_) => self.convert_words(indices.start, &mut words, u32::to_le_bytes),
            Fill::RandomFp8 => {
                self.convert_words(indices.start, &mut words, |word| (word & 0x8F8F_8F8F | 0x3030_3030).to_le_bytes());
            }
            Fill::RepeatedBytes(_, pattern) => {
                let repeated = pattern.iter().cycle().skip(4 * indices.start % pattern.len());
                words.as_flattened_mut().iter_mut().zip(repeated).for_each(|(byte, &own)| *byte = own);
            }
            Fill::ShuffledIndices(_, divisor) => {
                for (word, index) in words.iter_mut().zip(indices) {
                    let shuffled = index as u64 * SHUFFLING_STRIDE % (self.len / 4) as u64;
                    *word = ((shuffled / *divisor as u64) as u32).to_le_bytes();
                }
            }
        }
        bytes.copy_from_slice(&words.as_flattened()[first % 4..][..bytes.len()]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_are_exact_in_their_format_never_zero_and_the_same_in_any_cut() {
        for format in FloatFormat::ALL {
            let fill = Fill::Floats { format, centre: 0.0, radius: 0.003 };
            let tensor = |name: &str| DummyTensor { name: name.into(), shape: vec![30, 700], fill: fill.clone() };
            let tensors = Tensors::dummy(Path::new("model"), vec![tensor("a"), tensor("b")]).unwrap();
            let [a, b] = ["a", "b"].map(|name| tensors.get(name, &[30, 700]).unwrap());
            let values = a.to_vec().unwrap();
            assert!(values.iter().all(|&value| value != 0.0 && format.round(value) == value), "{format}");
            let mean = |other: &[f32]| values.iter().zip(other).map(|(a, b)| a * b).sum::<f32>() / 21_000.0 / 3e-6;
            assert!((mean(&values) - 1.0).abs() < 0.1 && mean(&b.to_vec().unwrap()).abs() < 0.03, "{format}");

            let mut cut = vec![0.0; 600];
            a.part(1, 3).read_from(2, 33, &mut cut).unwrap();
            assert_eq!(cut, values[12 * 700 + 33..][..600]);
        }
    }
}
