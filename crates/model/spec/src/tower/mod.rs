//! The description of a vision tower: the image encoder of a multimodal checkpoint.
//!
//! A tower cuts a crop into square *patches*, embeds each, and passes them through a stack of layers. Its *merger* then
//! makes one token of the language model from each square of patches.

mod families;
mod gemma4;
mod names;
mod qwen;
mod siglip;

pub use names::{Bound, Module, STORED_TOWER};

use crate::{Activation, ModelSpec};

/// Everything about a tower but its weights.
#[derive(Clone, Debug, PartialEq)]
pub struct TowerSpec {
    /// The layers, with the width, the norms and the names of the whole tower. They have no vocabulary.
    pub stack: ModelSpec,
    pub patches: Patches,
    pub positions: Option<PositionTable>,
    pub rope: Option<AxialRope>,
    pub windows: Option<Windows>,
    /// Whether the input and the output of each module in the layers are clamped to bounds that the checkpoint stores.
    pub is_clipped: bool,
    /// Whether the patches are normalised after the last layer.
    pub has_final_norm: bool,
    pub merger: Merger,
    /// Each of these layers is followed by a merger of its own, which normalises the patches after it has joined them.
    /// A token's row has the main merger's result, and then theirs.
    pub deepstack: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Patches {
    /// The number of pixels along a side.
    pub size: usize,
    pub layout: PatchLayout,
    /// The tower multiplies each normalised value by the first of these, and adds the second.
    pub rescaling: [f32; 2],
    pub has_bias: bool,
    /// Whether there is a LayerNorm before the embedding, and another after it.
    pub has_norms: bool,
}

/// The order of a patch's values, which is that of the inputs of its embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatchLayout {
    /// The embedding is a convolution, so all red values come first.
    Planes,
    /// The convolution also spans so many frames of a video. A picture is repeated in each.
    Frames(usize),
    /// The embedding is a linear layer, which takes one pixel after the other.
    Pixels,
}

/// The learned embeddings of the patches' places, which are added to those of the patches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PositionTable {
    /// It has an embedding for each patch of a square with this side, and a crop must be that square.
    Square(usize),
    /// Such a square is stretched over the crop, corner to corner, by bilinear interpolation.
    Interpolated(usize),
    /// A patch gets the embedding of its column plus that of its line, and there are `len` of each. The tensor has all
    /// columns first, unless it is interleaved.
    Axes { len: usize, is_interleaved: bool },
}

/// RoPE in two dimensions. Half of a head's pairs of channels turn with the patch's line, and half with its column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AxialRope {
    pub theta: f32,
    /// With this, the column has the first half of a head and the line has the second, and channels form pairs within
    /// their half. Otherwise a pair is half a head apart, and the line's pairs come first.
    pub splits_heads: bool,
}

/// In most layers, a patch attends only to its own square of the crop. The squares start at the top left.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Windows {
    /// The number of tokens along the side of a square.
    pub side: usize,
    /// These layers attend to the whole crop.
    pub full_layers: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Merger {
    /// The number of patches along the side of a token.
    pub side: usize,
    pub merging: Merging,
    /// The norm of the merged patches.
    pub norm: Option<MergerNorm>,
    /// With this, a layer that keeps the width and has this activation comes before the last one.
    pub activation: Option<Activation>,
    pub has_bias: bool,
    /// Whether the last layer is a bare tensor with a row for each input.
    pub is_transposed: bool,
    /// The width of the language model.
    pub output_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merging {
    /// The patches are put side by side, line after line.
    Join,
    Mean,
    /// The mean is multiplied by the root of the width. It may then be standardised with stored means and scales.
    ScaledMean {
        is_standardised: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MergerNorm {
    /// The checkpoint stores the gains less one.
    OffsetRms,
    RmsWithoutGains {
        epsilon: f32,
    },
}

impl TowerSpec {
    /// Returns a tower that knows nothing of its patches' places. A family changes what differs.
    pub(crate) fn plain(stack: ModelSpec, patches: Patches, merger: Merger) -> Self {
        Self {
            stack,
            patches,
            positions: None,
            rope: None,
            windows: None,
            is_clipped: false,
            has_final_norm: true,
            merger,
            deepstack: Vec::new(),
        }
    }

    /// Returns the number of channels in a head of attention, or zero if there are no layers.
    pub fn head_size(&self) -> usize {
        self.stack.attentions().next().map_or(0, |(_, attention)| attention.head_size)
    }

    /// Returns the smallest tower that has every kind of operation of this one. It takes crops of any shape.
    pub fn excerpt(&self) -> Self {
        let mut excerpt = self.clone();
        let full_layer = self.windows.as_ref().and_then(|windows| windows.full_layers.first().copied());
        excerpt.stack.sublayers.retain(|sublayer| sublayer.layer == 0 || Some(sublayer.layer) == full_layer);
        excerpt.deepstack = Vec::from_iter(self.deepstack.first().map(|_| 0));
        if let Some(PositionTable::Square(side)) = self.positions {
            excerpt.positions = Some(PositionTable::Interpolated(side));
        }
        excerpt
    }

    /// Returns the number of values that the tower makes for each token.
    pub fn row_len(&self) -> usize {
        self.merger.output_size * (1 + self.deepstack.len())
    }

    pub fn patches_per_token(&self) -> usize {
        self.merger.side * self.merger.side
    }

    /// Returns the number of pixels along the side of a token.
    pub fn token_side(&self) -> usize {
        self.patches.size * self.merger.side
    }
}

impl Merger {
    /// Returns a merger that joins the patches, and has one layer without a bias.
    pub(crate) fn plain(side: usize, output_size: usize) -> Self {
        Self {
            side,
            merging: Merging::Join,
            norm: None,
            activation: None,
            has_bias: false,
            is_transposed: false,
            output_size,
        }
    }
}

impl Patches {
    pub(crate) fn plain(size: usize, layout: PatchLayout, has_bias: bool) -> Self {
        Self { size, layout, rescaling: [1.0, 0.0], has_bias, has_norms: false }
    }

    /// Returns the shape of the embedding's weights for one output.
    pub fn shape(&self) -> Vec<usize> {
        match self.layout {
            PatchLayout::Planes => vec![3, self.size, self.size],
            PatchLayout::Frames(frames) => vec![3, frames, self.size, self.size],
            PatchLayout::Pixels => vec![3 * self.size * self.size],
        }
    }

    pub fn value_count(&self) -> usize {
        self.shape().iter().product()
    }
}
