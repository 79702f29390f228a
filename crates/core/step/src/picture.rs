//! The pictures in a prompt. A model's processor turns each into one or more *crops*. The image encoder takes one crop
//! at a time, and makes a row for each of the prompt's tokens that stand for it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// A hash of all that decides a crop's rows: its pixels, its sizes and its normalisation.
pub type CropHash = [u8; 32];

/// A whole picture or a part of one, which has been resized for the image encoder.
#[derive(PartialEq)]
pub struct Crop {
    pub hash: CropHash,
    pub height: usize,
    pub width: usize,
    /// The red, green and blue of each pixel, line after line.
    pub pixels: Vec<u8>,
    /// The encoder takes `value * scale + shift`. These are the scale and the shift of each colour.
    pub normalisation: [[f32; 2]; 3],
    pub grid: Grid,
}

impl fmt::Debug for Crop {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "a crop of {} by {} pixels", self.width, self.height)
    }
}

/// How a crop's tokens lie over it. They follow each other in the prompt line after line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub height: usize,
    pub width: usize,
}

impl Grid {
    pub fn tokens(self) -> usize {
        self.height * self.width
    }

    /// With multimodal RoPE, a crop takes up only as many rotary positions as its longer side has tokens. This returns
    /// how many that saves.
    pub fn saved_positions(self) -> usize {
        self.tokens() - self.height.max(self.width)
    }
}

/// A crop in a request. The prompt has a placeholder token at each of its positions.
#[derive(Clone, Debug, PartialEq)]
pub struct PlacedCrop {
    pub start: usize,
    pub crop: Arc<Crop>,
}

impl PlacedCrop {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.crop.grid.tokens()
    }
}

/// A crop in a span, after the image encoder has run. It may begin before the span, and end after it.
#[derive(Clone, Debug, PartialEq)]
pub struct EncodedCrop {
    pub start: usize,
    pub grid: Grid,
    /// The rows of the tokens at `with_rows`, one after the other. They take the place of the placeholders' embeddings.
    pub rows: Arc<[f32]>,
    /// This has at least those of the crop's positions that lie in the span. Other ranks are sent no more.
    pub with_rows: Range<usize>,
}

impl EncodedCrop {
    /// Takes the rows of all the crop's tokens.
    pub fn new(start: usize, grid: Grid, rows: Arc<[f32]>) -> Self {
        Self { start, grid, rows, with_rows: start..start + grid.tokens() }
    }

    /// Returns the rows of some positions of the sequence, which must lie both in the crop and in its span.
    pub fn rows_at(&self, positions: Range<usize>) -> &[f32] {
        let row_len = self.rows.len() / self.with_rows.len();
        &self.rows[(positions.start - self.with_rows.start) * row_len..][..positions.len() * row_len]
    }

    /// Returns those of the crop's positions that lie in `range`.
    pub fn positions_in(&self, range: &Range<usize>) -> Range<usize> {
        self.start.max(range.start)..self.positions().end.min(range.end)
    }

    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.grid.tokens()
    }
}

/// Asks the image encoder for a piece of its work on a crop, so that a large one holds up no other request. The encoder
/// has one crop in progress: a piece starts where the one before has ended, or at zero, which drops any other crop.
#[derive(Clone, Debug, PartialEq)]
pub struct Encoding {
    pub crop: Arc<Crop>,
    /// This lies within the crop's [`ImageEncoder::cost`]. The piece that reaches the end of that gives the rows.
    pub piece: Range<usize>,
}

/// What a scheduler knows of a model's image encoder.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ImageEncoder {
    /// The encoder's arithmetic for each of a crop's tokens and for each pair of them, in units of what the language
    /// model needs for one token.
    pub token_cost: f64,
    pub pair_cost: f64,
    /// Whether a crop's tokens attend to each other in both directions. If so, no span may end within a crop.
    pub is_bidirectional: bool,
    /// The most tokens that one crop may have.
    pub max_crop_tokens: usize,
    /// The number of values that the encoder makes for each token.
    pub row_len: usize,
}

impl ImageEncoder {
    /// Returns how much of a step's token budget a crop takes in all. It is at least one.
    pub fn cost(&self, grid: Grid) -> usize {
        let tokens = grid.tokens() as f64;
        (tokens * (self.token_cost + tokens * self.pair_cost)) as usize + 1
    }
}
