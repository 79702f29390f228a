//! Finds one expert's quantized matrix in a tensor that stacks all of them, with a byte for each weight.

use flowrig_checkpoint::{Dtype, Error};
use flowrig_quant::packed::{Format, Packing};
use flowrig_spec::Method;

use super::find::{FP8_BLOCKS, NEEDLESS, Names, unfit};
use super::{IntegerTensor, Number, Scaled, Scales};
use crate::experts::Place;
use crate::lookup::Lookup;

impl<'a> Lookup<'a> {
    /// Returns how a stack is quantized and the name of its scales, or `None` unless it has a byte for each weight.
    /// Granite's stacks are the weights of a module, and Qwen3-VL's are bare tensors.
    fn stack_names(&mut self, stack: &str) -> Result<Option<(Names, String)>, Error> {
        let Some(module) = stack.strip_suffix(".weight") else {
            let is_fp8 =
                self.spec.quantization.method == Method::Fp8 && self.tensors.dtype(stack) == Some(Dtype::F8_E4M3);
            return Ok(is_fp8.then(|| (FP8_BLOCKS, format!("{stack}_scale_inv"))));
        };
        let Some((names, Packing::SignedBytes)) = self.scaled_names(module) else { return Ok(None) };
        let name = |tensor| format!("{module}.{tensor}");
        if let Some(other) = [names.zeros, names.groups].map(name).iter().find(|name| self.tensors.has(name)) {
            return Err(unfit(other, "it is not supported for experts that are stacked in one tensor"));
        }
        NEEDLESS.into_iter().for_each(|tensor| self.pass_over(name(tensor)));
        let scales = name(names.scales);
        Ok(Some((names, scales)))
    }

    /// Returns `None` unless the stack is quantized so. If its matrices are transposed, their scales are too.
    pub(crate) fn scaled_expert(
        &mut self,
        stack: &str,
        Place { expert, count }: Place,
        [rows, inputs]: [usize; 2],
        is_transposed: bool,
    ) -> Result<Option<Scaled<'a>>, Error> {
        let Some((names, scales)) = self.stack_names(stack)? else { return Ok(None) };
        let oriented = |[rows, columns]: [usize; 2]| if is_transposed { [columns, rows] } else { [rows, columns] };
        let stacked = |shape| [&[count][..], &oriented(shape)].concat();
        let dtype = if names.number == Number::Fp8 { Dtype::F8_E4M3 } else { Dtype::I8 };
        let bytes = self.raw(stack.into(), dtype, &stacked([rows, inputs]))?.part(expert, count);
        let packing = Packing::SignedBytes;
        let format = Format { rows, columns: inputs, bits: 8, packing, is_transposed, is_lowered: false };
        let counts = match self.tensors.shape(&scales) {
            Some(&[_, rows, groups]) => oriented([rows, groups]),
            _ => [rows, 1],
        };
        let matrix = Scaled {
            names: names.format,
            codes: IntegerTensor { bytes, format },
            number: names.number,
            zeros: None,
            scales: Scales::Floats(self.tensor(scales.clone(), &stacked(counts))?.part(expert, count)),
            scale_factor: 1.0,
            block: self.block(&scales, [rows, inputs], counts)?,
            groups: None,
            run: None,
        };
        Ok(Some(Scaled { run: matrix.longest_run(), ..matrix }))
    }
}
