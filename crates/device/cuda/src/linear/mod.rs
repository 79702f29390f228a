//! Linear layers: their weights on the GPU, and the products and embeddings that use them.

mod embed;
mod encode;
mod format;
mod heads;
mod pack;
mod product;
mod products;
mod tiles;
mod tuner;

use std::io;

use bytemuck::{Pod, Zeroable};
pub(crate) use embed::Embeddings;
use flowrig_device::parameters::LinearReader;
use flowrig_quant::Activation;
pub(crate) use format::Packing;
pub(crate) use heads::HeadProducts;
pub(crate) use products::{ExpertRoutes, Products};
use rayon::prelude::*;
pub use tiles::Tile;

use self::format::STRIP_ROWS;
use self::pack::{Packer, RowFactors, Source};
use crate::driver::{Address, Buffer};
use crate::layer_norm::TURN_COLUMNS;
use crate::operand::Element;
use crate::stream::Stream;

/// Each of the host's threads packs about this much before it copies it to the GPU.
const CHUNK_BYTES: usize = 1 << 20;

/// A packed layer as kernels take it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Layer {
    weights: Address,
    factors: Address,
    table: [u8; 16],
    narrow_zero: [u16; 2],
    strips: u32,
    slices: u32,
    narrow_slices: u32,
    strip_bytes: u64,
}

/// A linear layer on the GPU, or the same layer of several experts.
pub(crate) struct Linear {
    pub inputs: usize,
    pub outputs: usize,
    activation: Activation,
    experts: usize,
    packing: Packing,
    layer: Layer,
    /// If the weight rows hold their inputs in another order, this has the input that each stored weight multiplies.
    order: Option<Buffer>,
    _memory: [Buffer; 2],
}

impl Linear {
    pub fn load(stream: &Stream, reader: &LinearReader) -> io::Result<Self> {
        let &LinearReader { inputs, outputs, activation, experts, .. } = reader;
        let packing = Packing::of(&stream.gpu, reader);
        let context = &stream.context;
        let strip_bytes = packing.strip_bytes();
        let strip_factor_bytes = STRIP_ROWS / 2 * size_of::<RowFactors>();
        let weights = Buffer::zeroed(context, experts * packing.bytes())?;
        let factors = Buffer::zeroed(context, experts * packing.strips * strip_factor_bytes)?;

        let chunk_strips = CHUNK_BYTES.div_ceil(strip_bytes);
        (0..experts).into_par_iter().try_for_each(|expert| {
            let rows = Source::open(reader, &packing, expert)?;
            (0..packing.strips).into_par_iter().step_by(chunk_strips).try_for_each(|first| {
                let count = chunk_strips.min(packing.strips - first);
                let mut words = vec![0; count * strip_bytes / 4];
                let mut own_factors = vec![RowFactors::default(); count * STRIP_ROWS / 2];
                let mut packer = Packer::new(reader, &rows, &packing);
                let strips = words.chunks_mut(strip_bytes / 4).zip(own_factors.chunks_mut(STRIP_ROWS / 2));
                strips.zip(first..).try_for_each(|((words, factors), strip)| packer.pack(strip, words, factors))?;
                let place = expert * packing.strips + first;
                weights.upload(place * strip_bytes, &words)?;
                factors.upload(place * strip_factor_bytes, &own_factors)
            })
        })?;

        let (table, narrow_zero) = packing.codebook();
        let layer = Layer {
            weights: weights.address,
            factors: factors.address,
            table,
            narrow_zero: [narrow_zero.to_bits(); 2],
            strips: packing.strips as u32,
            slices: packing.slices.len() as u32,
            narrow_slices: packing.narrow_slices as u32,
            strip_bytes: strip_bytes as u64,
        };
        let order = input_order(reader, &packing).map(|order| Buffer::of(context, &order)).transpose()?;
        Ok(Self { inputs, outputs, activation, experts, packing, layer, order, _memory: [weights, factors] })
    }

    /// Says whether the operand is just the input rounded to bf16, so that the kernel before can write it.
    pub fn takes_plain_bf16(&self) -> bool {
        self.packing.format.element == Element::Bf16 && self.packing.padded_inputs() == self.inputs
    }

    /// Says whether `encode` shares out the inputs among its threads as a LayerNorm does, and so can apply one.
    pub fn takes_layer_norm(&self) -> bool {
        self.order.is_none() && self.packing.padded_inputs() <= TURN_COLUMNS
    }

    /// Returns what the speed of its products depends on, beside its shape.
    pub fn packing_summary(&self) -> String {
        format!("{} bytes in {:?}", self.packing.bytes(), self.packing.format)
    }

    fn order_address(&self) -> Address {
        self.order.as_ref().map_or(0, |order| order.address)
    }
}

/// Returns the input of each stored weight, unless they are in their own order. Padding has an index beyond the inputs.
fn input_order(reader: &LinearReader, packing: &Packing) -> Option<Vec<u32>> {
    let given = reader.schemes.first().and_then(|scheme| scheme.order.as_deref()).unwrap_or_default();
    let slice_len = packing.format.element.slice_len();
    let columns = packing.slices.iter().flat_map(|slice| slice * slice_len..(slice + 1) * slice_len);
    let input = |column: usize| given.get(column).copied().unwrap_or(column.wrapping_sub(packing.offset) as u32);
    let order = Vec::from_iter(columns.map(input));
    (!order.is_sorted()).then_some(order)
}
