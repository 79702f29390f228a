//! Finds and reads a linear layer of a folder that `flowrig quantize` wrote, in the format of
//! [`flowrig_quant::stored`].

use std::io;
use std::ops::Range;

use flowrig_checkpoint::{Bytes, Error, Tensor};
use flowrig_quant::groups::{BLOCK, Part, Row, Scheme};
use flowrig_quant::stored::{BITS, CODES, Codec, LEVELS, ORDER, ROW_SCALES, SCALES};
use flowrig_quant::{WeightFormat, int8};
use flowrig_spec::Method;

use crate::lookup::Lookup;
use crate::rows::Rows;

pub(crate) struct Stored<'a> {
    /// Each weight row has an equal part of these bytes.
    codes: Bytes<'a>,
    scales: Tensor<'a>,
    rows: usize,
    inputs: usize,
    /// This is `None` for int8, which has one scale for each weight row.
    codec: Option<Codec>,
    /// The input that each stored column belongs to, if the quantizer has reordered them.
    pub order: Option<Vec<u32>>,
}

impl<'a> Lookup<'a> {
    /// Finds a module's tensors, or returns `None` if the module is not stored in this format.
    pub(crate) fn stored(&mut self, module: &str, rows: usize, inputs: usize) -> Result<Option<Stored<'a>>, Error> {
        let (name, blocks) = (|tensor| format!("{module}.{tensor}"), inputs.div_ceil(BLOCK));
        if self.spec.quantization.method != Method::Own || !self.tensors.has(&name(CODES)) {
            return Ok(None);
        }
        if !self.tensors.has(&name(BITS)) {
            let (codes, scales) =
                (self.bytes(name(CODES), &[rows, blocks * BLOCK])?, self.tensor(name(ROW_SCALES), &[rows])?);
            return Ok(Some(Stored { codes, scales, rows, inputs, codec: None, order: None }));
        }
        let levels = self.small(LEVELS.into(), &[16], |bytes| bytemuck::try_pod_read_unaligned(&bytes).ok())?;
        let codec = self.small(name(BITS), &[blocks], |bits| Codec::new(&bits, levels))?;
        let permutation = |bytes: Vec<u8>| {
            let order = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes));
            let mut sorted = order.clone();
            sorted.sort_unstable();
            sorted.into_iter().eq(0..inputs as u32).then_some(order)
        };
        let order =
            self.tensors.has(&name(ORDER)).then(|| self.small(name(ORDER), &[inputs, 4], permutation)).transpose()?;
        let (codes, scales) =
            (self.bytes(name(CODES), &[rows, codec.row_bytes()])?, self.tensor(name(SCALES), &[rows, blocks])?);
        Ok(Some(Stored { codes, scales, rows, inputs, codec: Some(codec), order }))
    }

    /// Reads a small tensor at once. If `parse` refuses it, the folder is damaged.
    fn small<T>(&mut self, name: String, shape: &[usize], parse: impl Fn(Vec<u8>) -> Option<T>) -> Result<T, Error> {
        let parsed = self.bytes(name.clone(), shape)?.to_vec().ok().and_then(parse);
        parsed.ok_or_else(|| damaged(&name))
    }
}

pub(crate) fn damaged(subject: &str) -> Error {
    Error::new(subject, "this part of the quantized model is damaged", "copy or quantize the model again")
}

impl Stored<'_> {
    pub fn format(&self) -> WeightFormat {
        if self.codec.is_some() { WeightFormat::Groups("calibrated int4") } else { WeightFormat::Int8 }
    }

    pub fn scheme(&self) -> Option<Scheme> {
        let parts = vec![Part { rows: self.rows, layouts: self.codec.as_ref()?.layouts.clone() }];
        Some(Scheme { is_rotated: true, order: self.order.clone(), parts })
    }

    fn codes(&self, row: usize) -> io::Result<Vec<u8>> {
        self.codes.part(row, self.rows).to_vec()
    }

    pub fn rows(&self) -> io::Result<Rows<'_>> {
        let scales = self.scales.to_vec()?;
        let Some((codec, scheme)) = self.codec.as_ref().zip(self.scheme()) else {
            // A row's largest code is 127, so packing these floats finds the same codes.
            return Ok(Rows::Floats(Box::new(move |rows: Range<usize>, values: &mut [f32]| {
                for (row, values) in rows.zip(values.chunks_exact_mut(self.inputs)) {
                    let codes = bytemuck::cast_vec(self.codes(row)?);
                    values.copy_from_slice(&int8::Row { codes, scale: scales[row] }.decode()[..self.inputs]);
                }
                Ok(())
            })));
        };
        let read = move |range: Range<usize>, rows: &mut [Row]| {
            for (index, row) in range.zip(rows) {
                row.reset(self.inputs);
                codec.decode(&self.codes(index)?, &mut row.levels);
                for (block, &scale) in scales[index * codec.layouts.len()..][..codec.layouts.len()].iter().enumerate() {
                    row.set_group(block * BLOCK, BLOCK, scale, 0.0);
                }
            }
            Ok(())
        };
        Ok(Rows::Groups(scheme, Box::new(read)))
    }
}
