//! Finds the two linear layers of each expert of a mixture, in any of the layouts of [`ExpertNames`].

use flowrig_checkpoint::Error;
use flowrig_program::Linear;
use flowrig_quant::{WeightFormat, mxfp4};
use flowrig_spec::ExpertNames;

use crate::linear::{LinearWeights, Storage};
use crate::lookup::Lookup;
use crate::stacked::Matrix;
use crate::stored::damaged;

/// One expert's place among the `count` experts of a tensor.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub expert: usize,
    pub count: usize,
}

impl<'a> Lookup<'a> {
    /// Returns the first layer of all `count` experts, and then the second layer of all.
    pub fn experts(
        &mut self,
        prefix: &str,
        count: usize,
        pair: [&Linear; 2],
    ) -> Result<[Vec<LinearWeights<'a>>; 2], Error> {
        let names = self.first_present(self.spec.names.experts, |names| match names {
            ExpertNames::Separate { experts, down, .. } => format!("{prefix}{experts}.0.{down}.weight"),
            ExpertNames::Stacked { down, .. } | ExpertNames::Interleaved { down, .. } => format!("{prefix}{down}"),
            ExpertNames::StackedModules { gate_up, .. } => format!("{prefix}{}.weight", gate_up[0]),
        });
        let mut layers = [Vec::new(), Vec::new()];
        for place in (0..count).map(|expert| Place { expert, count }) {
            for (which, linear) in pair.into_iter().enumerate() {
                layers[which].push(match names {
                    ExpertNames::Separate { experts, gate_up, down } => self.modules(
                        &format!("{prefix}{experts}.{}.", place.expert),
                        [gate_up, &[*down][..]][which],
                        linear,
                    ),
                    ExpertNames::Stacked { gate_up, down } => {
                        self.stacked(format!("{prefix}{}", [gate_up, down][which]), place, linear)
                    }
                    ExpertNames::StackedModules { gate_up, down } => {
                        self.stacked_modules(prefix, [gate_up, &[*down][..]][which], place, linear)
                    }
                    ExpertNames::Interleaved { gate_up, down } => {
                        self.interleaved(format!("{prefix}{}", [gate_up, down][which]), place, linear)
                    }
                }?);
            }
        }
        for experts in &mut layers {
            Matrix::agree_on_order(experts.iter_mut().flat_map(LinearWeights::matrices));
        }
        share_stored_order(&mut layers).ok_or_else(|| damaged(&format!("the experts of `{prefix}`")))?;
        Ok(layers)
    }

    fn stacked(&mut self, name: String, place: Place, linear: &Linear) -> Result<LinearWeights<'a>, Error> {
        let [rows, inputs] = [linear.modules.iter().sum(), linear.whole_inputs];
        // As in Transformers, only its shape tells that a stack has a row for each input.
        let transposed = [place.count, inputs, rows];
        let is_transposed = rows != inputs && self.tensors.shape(&name) == Some(&transposed[..]);
        let matrix = match self.scaled_expert(&name, place, [rows, inputs], is_transposed)? {
            Some(scaled) => Matrix::Scaled(scaled.into()),
            None if is_transposed => {
                let tensor = self.tensor(name, &transposed)?.part(place.expert, place.count);
                return Ok(LinearWeights::new(linear, Storage::Transposed { tensor, alternates: false }, Vec::new()));
            }
            None => Matrix::Tensor(self.tensor(name, &[place.count, rows, inputs])?.part(place.expert, place.count)),
        };
        Ok(LinearWeights::new(linear, Storage::Stacked(vec![matrix]), Vec::new()))
    }

    fn stacked_modules(
        &mut self,
        prefix: &str,
        modules: &[&str],
        Place { expert, count }: Place,
        linear: &Linear,
    ) -> Result<LinearWeights<'a>, Error> {
        let (mut matrices, mut biases) = (Vec::new(), Vec::new());
        for (module, &rows) in modules.iter().zip(&linear.modules) {
            let all = self.tensor(format!("{prefix}{module}.weight"), &[count, rows, linear.whole_inputs])?;
            matrices.push(Matrix::Tensor(all.part(expert, count)));
            if linear.has_bias {
                biases.push(self.tensor(format!("{prefix}{module}.bias"), &[count, rows])?.part(expert, count));
            }
        }
        Ok(LinearWeights::new(linear, Storage::Stacked(matrices), biases))
    }

    fn interleaved(&mut self, name: String, place: Place, linear: &Linear) -> Result<LinearWeights<'a>, Error> {
        let Place { expert, count } = place;
        let (rows, inputs) = (linear.modules.iter().sum(), linear.whole_inputs);
        let bias = self.tensor(format!("{name}_bias"), &[count, rows])?.part(expert, count);
        let codes = format!("{name}_blocks");
        let storage = if self.tensors.has(&codes) {
            if !inputs.is_multiple_of(mxfp4::BLOCK_LEN) {
                let problem = format!("its rows of {inputs} weights are not whole blocks of MXFP4");
                return Err(Error::new(codes, problem, "check that config.json is this model's"));
            }
            let groups = inputs / mxfp4::BLOCK_LEN;
            Storage::Mxfp4 {
                codes: self.bytes(codes, &[count, rows, groups, mxfp4::CODE_BYTES])?.part(expert, count),
                exponents: self.bytes(format!("{name}_scales"), &[count, rows, groups])?.part(expert, count),
            }
        } else {
            let tensor = self.tensor(name, &[count, inputs, rows])?.part(expert, count);
            Storage::Transposed { tensor, alternates: true }
        };
        Ok(LinearWeights::new(linear, storage, vec![bias]))
    }
}

/// Gives every expert's first layer the input order of the first expert's, in a folder that `flowrig quantize` wrote. A
/// step permutes and quantizes its activations once for all experts, so they need one order. Returns `None` if the
/// experts' formats differ, or if a second layer has an order of its own.
fn share_stored_order([gate_ups, downs]: &mut [Vec<LinearWeights>; 2]) -> Option<()> {
    let format = |linear: &LinearWeights| linear.format(Some(WeightFormat::Int8));
    let Storage::Stored(first) = &gate_ups[0].storage else { return Some(()) };
    let order = first.order.clone();
    let first_formats = [format(&gate_ups[0]), format(&downs[0])];
    for (gate_up, down) in gate_ups.iter_mut().zip(downs) {
        let is_alike = [format(gate_up), format(down)] == first_formats;
        match (&mut gate_up.storage, &down.storage) {
            (Storage::Stored(gate_up), Storage::Stored(down)) if is_alike && down.order.is_none() => {
                gate_up.order.clone_from(&order);
            }
            _ => return None,
        }
    }
    Some(())
}
