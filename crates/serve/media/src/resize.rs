//! Resizes RGB pictures to the same bytes as torchvision's antialiased `resize`, which Transformers' processors call.
//!
//! That fixes the arithmetic: the width is changed first and then the height, each with sixteen-bit weights, and each
//! pass rounds to eight bits.

use std::f64::consts::PI;

/// Both passes work on this many pixels side by side, which the compiler turns into vector instructions.
const LANES: usize = 16;
type Lanes = [u8; 3 * LANES];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Size {
    pub height: usize,
    pub width: usize,
}

impl Size {
    pub fn square(side: usize) -> Self {
        Self { height: side, width: side }
    }

    pub fn pixels(self) -> usize {
        self.height * self.width
    }
}

/// A rectangle within a picture.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Area {
    pub top: usize,
    pub left: usize,
    pub size: Size,
}

impl Area {
    pub fn whole(size: Size) -> Self {
        Self { top: 0, left: 0, size }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn at(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
        let x = distance.abs();
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - x,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// The weights of one pass.
struct Weights {
    /// For each output, this has its first input and the weights of the inputs from there on.
    taps: Vec<(usize, Vec<i16>)>,
    /// The weights have this many bits after the point.
    precision: u32,
}

impl Weights {
    fn new(inputs: usize, outputs: usize, filter: Filter) -> Self {
        let scale = inputs as f64 / outputs as f64;
        let stretch = scale.max(1.0);
        let reach = filter.radius() * stretch;
        let exact_taps = |output: usize| {
            let centre = scale * (output as f64 + 0.5);
            let first = (centre - reach + 0.5) as usize;
            let end = ((centre + reach + 0.5) as usize).min(inputs);
            let weight = |input: usize| filter.at((input as f64 - centre + 0.5) * stretch.recip());
            let total: f64 = (first..end).map(weight).sum();
            (first, (first..end).map(|input| weight(input) / total).collect())
        };
        let exact: Vec<(usize, Vec<f64>)> = (0..outputs).map(exact_taps).collect();
        let largest = exact.iter().flat_map(|(_, weights)| weights).fold(0.0, |largest, weight| weight.max(largest));
        let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round();
        let precision = (1..=22).rev().find(|&bits| fixed(largest, bits) <= f64::from(i16::MAX)).unwrap_or(1);
        let rounded = |weights: Vec<f64>| weights.into_iter().map(|weight| fixed(weight, precision) as i16).collect();
        Self { taps: exact.into_iter().map(|(first, weights)| (first, rounded(weights))).collect(), precision }
    }

    /// Returns each output for a run of inputs.
    fn apply<'a>(&'a self, inputs: &'a [Lanes]) -> impl Iterator<Item = Lanes> + 'a {
        self.taps.iter().map(|(first, weights)| blend(&inputs[*first..], weights, self.precision))
    }
}

/// The sums cannot overflow. They are written as wrapping, since a debug build's checks would keep the loop scalar.
fn blend(inputs: &[Lanes], weights: &[i16], precision: u32) -> Lanes {
    let mut sums = [1 << (precision - 1); 3 * LANES];
    for (input, &weight) in inputs.iter().zip(weights) {
        for (sum, &value) in sums.iter_mut().zip(input) {
            *sum = i32::from(value).wrapping_mul(weight.into()).wrapping_add(*sum);
        }
    }
    let mut output = [0; 3 * LANES];
    for (output, sum) in output.iter_mut().zip(sums) {
        *output = sum.wrapping_shr(precision).clamp(0, 255) as u8;
    }
    output
}

/// The red, green and blue of each pixel, line after line.
pub(crate) struct Rgb {
    pub size: Size,
    pub pixels: Vec<u8>,
}

impl Rgb {
    /// Returns an area of the picture at another size. No pixel outside the area has a part in it.
    pub fn resize(&self, area: Area, size: Size, filter: Filter) -> Self {
        let line = |y: usize| &self.pixels[3 * (y * self.size.width + area.left)..][..3 * area.size.width];
        let lines: Vec<&[u8]> = (area.top..area.top + area.size.height).map(line).collect();
        let pixels = match (size.width == area.size.width, size.height == area.size.height) {
            (true, true) => lines.concat(),
            (true, false) => change_height(&lines, size.height, filter),
            (false, true) => change_width(&lines, size.width, filter),
            (false, false) => {
                let between = change_width(&lines, size.width, filter);
                change_height(&between.chunks_exact(3 * size.width).collect::<Vec<_>>(), size.height, filter)
            }
        };
        Self { size, pixels }
    }
}

/// Each lane is one of a band of lines.
fn change_width(lines: &[&[u8]], width: usize, filter: Filter) -> Vec<u8> {
    let mut inputs = vec![[0; 3 * LANES]; lines[0].len() / 3];
    let weights = Weights::new(inputs.len(), width, filter);
    let mut outputs = Vec::new();
    let mut pixels = vec![[0; 3]; lines.len() * width];
    for (band, new_band) in lines.chunks(LANES).zip(pixels.chunks_mut(LANES * width)) {
        for (lane, line) in band.iter().enumerate() {
            for (input, pixel) in inputs.iter_mut().zip(line.as_chunks::<3>().0) {
                input.as_chunks_mut().0[lane] = *pixel;
            }
        }
        outputs.clear();
        outputs.extend(weights.apply(&inputs));
        for (lane, line) in new_band.chunks_exact_mut(width).enumerate() {
            for (pixel, output) in line.iter_mut().zip(&outputs) {
                *pixel = output.as_chunks().0[lane];
            }
        }
    }
    pixels.into_flattened()
}

/// Each lane is one of a strip of columns.
fn change_height(lines: &[&[u8]], height: usize, filter: Filter) -> Vec<u8> {
    let line_len = lines[0].len();
    let mut inputs = vec![[0; 3 * LANES]; lines.len()];
    let weights = Weights::new(inputs.len(), height, filter);
    let mut pixels = vec![0; height * line_len];
    for start in (0..line_len).step_by(3 * LANES) {
        let len = (line_len - start).min(3 * LANES);
        for (input, line) in inputs.iter_mut().zip(lines) {
            input[..len].copy_from_slice(&line[start..][..len]);
        }
        for (line, output) in pixels.chunks_exact_mut(line_len).zip(weights.apply(&inputs)) {
            line[start..][..len].copy_from_slice(&output[..len]);
        }
    }
    pixels
}
