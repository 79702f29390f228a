//! The forms in which a device reads the weight rows of a linear layer.

use std::io;
use std::ops::Range;

use flowrig_quant::groups::{Row, Scheme};

/// Fills the slice with the weight rows of the range, one after the other.
pub(crate) type ReadRows<'a, T> = Box<dyn Fn(Range<usize>, &mut [T]) -> io::Result<()> + Sync + 'a>;

/// A reader of a layer's weight rows. In a gated layer, all gates come before the values that they scale.
pub enum Rows<'a> {
    Floats(ReadRows<'a, f32>),
    /// The bytes are laid out as in [`flowrig_quant::mxfp4`].
    Mxfp4(ReadRows<'a, u8>),
    /// Quantized codes with a scale for each group.
    Groups(Scheme, ReadRows<'a, Row>),
}
