//! A fake image encoder, which checks the order of its pieces and the crops of each span.
//!
//! A row has two values: its token's *input*, which tells the picture, the grid and the token apart from all others,
//! and the number of the encoding that made it.

use std::collections::HashMap;
use std::sync::Arc;

use flowrig_scheduler::*;

use crate::executor::Truth;

const ROW_LEN: usize = 2;
pub const ROW_BYTES: usize = ROW_LEN * size_of::<f32>();

pub fn image_encoder(token_cost: f64, is_bidirectional: bool) -> ImageEncoder {
    ImageEncoder { token_cost, pair_cost: 0.0, is_bidirectional, max_crop_tokens: 100, row_len: ROW_LEN }
}

pub fn place(start: usize, picture: u8, grid: Grid) -> PlacedCrop {
    let mut hash = [picture; 32];
    hash[1..3].copy_from_slice(&[grid.height as u8, grid.width as u8]);
    let crop = Crop { hash, height: 0, width: 0, pixels: Vec::new(), normalisation: [[1.0, 0.0]; 3], grid };
    PlacedCrop { start, crop: Arc::new(crop) }
}

fn crop_inputs(crop: &Crop) -> impl Iterator<Item = u32> {
    let first = u32::from(crop.hash[0]) << 16 | u32::from(crop.hash[1]) << 12 | u32::from(crop.hash[2]) << 8;
    first..first + crop.grid.tokens() as u32
}

/// Returns what the model takes in at each position of a request's `tokens`.
pub fn inputs(request: &Request, tokens: &[u32]) -> Vec<u32> {
    let mut inputs = tokens.to_vec();
    for placed in &request.crops {
        inputs.splice(placed.positions(), crop_inputs(&placed.crop));
    }
    inputs
}

#[derive(Default)]
pub struct FakeEncoder {
    /// The crop in progress, and where its next piece starts.
    progress: Option<(CropHash, usize)>,
    encodings: u32,
    /// The cache salt of the requests that have used the rows of each encoding.
    salts: HashMap<u32, String>,
}

impl FakeEncoder {
    pub fn run(&mut self, encoder: &ImageEncoder, encoding: &Encoding) -> Option<(CropHash, Arc<[f32]>)> {
        let Encoding { crop, piece } = encoding;
        let cost = encoder.cost(crop.grid);
        assert!(piece.start < piece.end && piece.end <= cost);
        assert!(piece.start == 0 || self.progress == Some((crop.hash, piece.start)), "a piece continues the last");
        self.progress = Some((crop.hash, piece.end));
        self.encodings += u32::from(piece.end == cost);
        let rows = crop_inputs(crop).flat_map(|input| [input as f32, self.encodings as f32]);
        (piece.end == cost).then(|| (crop.hash, rows.collect()))
    }

    pub fn check(&mut self, encoder: &ImageEncoder, span: &Span, Truth { request, inputs, .. }: &Truth) {
        let passed = request.crops.iter().filter(|placed| placed.positions().end <= span.start);
        assert_eq!(span.saved_positions, passed.map(|placed| placed.crop.grid.saved_positions()).sum::<usize>());
        let mut given = span.tokens.clone();
        for crop in &span.crops {
            assert!(request.crops.iter().any(|placed| (placed.start, placed.crop.grid) == (crop.start, crop.grid)));
            assert!(!encoder.is_bidirectional || crop.positions().end <= span.positions().end, "the crop is cut");
            let positions = crop.positions_in(&span.positions());
            assert!(!positions.is_empty());
            for (position, row) in positions.clone().zip(crop.rows_at(positions).chunks(ROW_LEN)) {
                given[position - span.start] = row[0] as u32;
                let salt = self.salts.entry(row[1] as u32).or_insert_with(|| request.cache_salt.clone());
                assert_eq!(*salt, request.cache_salt, "rows are shared between salts");
            }
        }
        assert_eq!(given, inputs[span.positions()]);
    }
}
