//! FP8 weights as the checkpoint has them, for a device that multiplies E4M3 codes.

use flowrig_quant::WeightFormat;

use crate::linear::LinearWeights;
use crate::rows::ReadRows;

/// With scales for blocks, so many consecutive inputs share one.
pub const FP8_BLOCK: usize = 128;

/// Says which weights of a weight row share a scale. The inputs of a product get their scales in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fp8Scaling {
    /// All of them do. A scale of the whole tensor is repeated for each weight row.
    Rows,
    /// Each [`FP8_BLOCK`] do. The first block lacks `offset` inputs if a rank's shard starts within it.
    Blocks { offset: usize },
}

impl Fp8Scaling {
    /// This is what the log and the fingerprint call layers that keep their codes.
    pub const FORMAT: WeightFormat = WeightFormat::Groups("fp8");

    /// Returns the scaling of a layer that is served in `format`, if all its `experts` can keep their codes alike.
    pub fn shared_by<'a, 'w: 'a>(
        experts: impl IntoIterator<Item = &'a LinearWeights<'w>>,
        format: WeightFormat,
    ) -> Option<Self> {
        let mut all = experts.into_iter().map(LinearWeights::fp8_scaling);
        let first = all.next()?.filter(|_| matches!(format, WeightFormat::Groups(_)))?;
        all.all(|own| own == Some(first)).then_some(first)
    }

    pub fn offset(self) -> usize {
        if let Self::Blocks { offset } = self { offset } else { 0 }
    }

    /// Returns the index of an input's scale within its row.
    pub fn scale_of(self, input: usize) -> usize {
        if let Self::Blocks { offset } = self { (offset + input) / FP8_BLOCK } else { 0 }
    }
}

/// One weight row. A weight is its code's value times its scale.
#[derive(Clone, Debug, Default)]
pub struct Fp8Row {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
}

/// A reader of a layer's weight rows. In a gated layer, all gates come before the values that they scale.
pub type Fp8Rows<'a> = ReadRows<'a, Fp8Row>;
