//! Quantizes the parameters of one sublayer. The `weights` that these functions take hold only that sublayer.

use std::io;

use flowrig_program::{Cut, Linear, LinearId, Mixture, Program, Tap, Taps};
use flowrig_spec::{AttentionSpec, Body};
use flowrig_weights::Weights;

use crate::calibration::CalibrationPass;
use crate::floats::{Floats, not_finite};
use crate::gptq::{self, Techniques};
use crate::moments::{Hessian, Moments};
use crate::plan::{self, Plan};
use crate::tensor_file::{TensorFile, stored_name};

/// The blocks of inputs that matter most get more than four bits. These are the extra bits for each weight of a
/// sublayer that mixes positions, such as attention, and of a feed-forward network. Attention suffers more for its
/// size.
const SPARE_BITS: [f64; 2] = [0.6, 0.18];
/// A relative error costs this many times more in a sublayer's other linear layers than in its last. They compute
/// two or three things, each of which passes its error on.
const OPENING_SENSITIVITY: f64 = 2.0;

/// Adds what stays in floats: norms, other small tensors, and linear layers such as routers.
pub(crate) fn add_unquantized(file: &mut TensorFile, weights: &Weights) -> io::Result<()> {
    let program = &weights.program;
    for (name, shape) in program.small_tensors() {
        file.add_floats(stored_name(name, None), &shape, &weights.stored_values(name)?);
    }
    for (id, linear) in program.linears.iter().enumerate().filter(|(_, linear)| linear.name.role.stays_in_floats()) {
        let module = stored_name(linear.name, None);
        file.add_matrix(&module, &Floats::read(weights.linear(id))?, weights.served_format(id, None));
        file.add_bias(&module, weights.linear(id).bias()?);
    }
    Ok(())
}

/// Returns the linear layers that are quantized.
fn quantized(program: &Program) -> impl Iterator<Item = LinearId> {
    (0..program.linears.len()).filter(|&id| !program.linears[id].name.role.stays_in_floats())
}

/// Returns what the stored format calls a linear layer, or that of one expert if it has several.
fn module_name(linear: &Linear, expert: usize) -> String {
    stored_name(linear.name, linear.experts.is_some().then_some(expert))
}

pub(crate) fn add_int8(file: &mut TensorFile, weights: &Weights) -> io::Result<()> {
    for id in quantized(&weights.program) {
        for (expert, linear) in weights.experts(id).enumerate() {
            let module = module_name(&weights.program.linears[id], expert);
            file.add_int8(&module, Floats::batches(linear)?)?;
            file.add_bias(&module, linear.bias()?);
        }
    }
    Ok(())
}

/// Adds what belongs to no layer and is no table, given the weights of the whole model. Its matrices are few and reach
/// every layer, so they keep eight bits.
pub(crate) fn add_outside_layers(file: &mut TensorFile, weights: &Weights) -> io::Result<()> {
    let program = &weights.program;
    for (name, shape) in program.small_tensors().filter(|(name, _)| name.layer.is_none()) {
        file.add_floats(stored_name(name, None), &shape, &weights.stored_values(name)?);
    }
    for (id, Linear { name, .. }) in program.linears.iter().enumerate() {
        if name.layer.is_none() && !name.is_table() {
            file.add_int8(&stored_name(*name, None), Floats::batches(weights.linear(id))?)?;
        }
    }
    Ok(())
}

/// Quantizes sublayers to four bits, in the order in which they run.
pub(crate) struct Calibrator<'a> {
    pub pass: CalibrationPass<'a>,
    pub techniques: Techniques,
    /// For each entry of `SPARE_BITS`, these are the bits that earlier sublayers left over, which the next may spend.
    unspent_bits: [f64; 2],
    /// The further bits for each weight that were saved by storing the embeddings and the output layer below int8.
    saved_bits: f64,
}

/// Linear layers that are rounded together, and share their spare bits: those of one expert, or all that belong to
/// none.
struct Group<'a> {
    weights: &'a Weights<'a>,
    /// This is zero if the layers belong to no expert.
    expert: usize,
    /// Each layer comes with the moments of its inputs.
    layers: Vec<(LinearId, &'a Hessian)>,
    /// Where ranks share out a layer's inputs, they keep this many together.
    unit: usize,
}

/// A linear layer that is about to be rounded.
struct Planned<'a> {
    module: String,
    weights: Floats,
    hessian: &'a Hessian,
    plan: Plan,
}

impl<'a> Calibrator<'a> {
    pub fn new(pass: CalibrationPass<'a>, techniques: Techniques, saved_bits: f64) -> Self {
        Self { pass, techniques, unspent_bits: [0.0; 2], saved_bits }
    }

    pub fn add_sublayer(
        &mut self,
        file: &mut TensorFile,
        weights: &Weights,
        taps: &Taps,
        number: usize,
        body: &Body,
    ) -> io::Result<()> {
        let program = &weights.program;
        let moments_of = |tap: &Tap| {
            let is_needed = quantized(program).any(|id| tap.readers.contains(&id));
            is_needed.then(|| Moments::new(program.buffers[tap.buffer].columns))
        };
        let mut moments = Vec::from_iter(taps.inputs.iter().map(moments_of));
        let visit = self.pass.visit(number, |tap, row| moments[tap].iter_mut().for_each(|own| own.add(row, 1.0)))?;
        let hessians = Vec::from_iter(moments.into_iter().map(|own| own.map(Moments::finish)));
        let with_hessian = |id: LinearId| {
            let tap = taps.inputs.iter().position(|tap| tap.readers.contains(&id));
            (id, tap.and_then(|tap| hessians[tap].as_ref()).expect("each linear layer's input is tapped"))
        };
        // Ranks share out the heads that read the same keys together, and other bodies by single channels.
        let unit = match body {
            Body::Attention(AttentionSpec { latent: Some(latent), .. }) => latent.output_head_size,
            Body::Attention(attention) => attention.output_size() / attention.kv_heads,
            Body::DeltaNet(net) => net.output_size() / net.key_heads,
            Body::Mamba(mamba) if mamba.groups == 1 => mamba.head_size,
            Body::Mamba(mamba) => mamba.output_size() / mamba.groups,
            _ => 1,
        };
        let layers = quantized(program).filter(|&id| program.linears[id].experts.is_none()).map(with_hessian).collect();
        self.add_group(file, &Group { weights, expert: 0, layers, unit })?;
        for (expert, routed) in visit.routed.iter().enumerate() {
            let &Mixture { gate_up, down, .. } = program.mixtures.last().expect("it has routed tokens");
            let mut inner = Moments::new(program.linears[down].whole_inputs);
            self.pass.expert(number, expert, routed, |row, weight| inner.add(row, weight))?;
            // A step encodes its rows once for all experts, so they share one order, and the moments of all rows serve
            // each.
            let inner = inner.finish();
            let layers = vec![with_hessian(gate_up), (down, &inner)];
            self.add_group(file, &Group { weights, expert, layers, unit })?;
        }
        self.pass.leave(visit);
        Ok(())
    }

    /// Returns the order to store the inputs of one of a group's layers in.
    fn order(&self, group: &Group, id: LinearId) -> Vec<usize> {
        let Linear { whole_inputs: inputs, ref cut, .. } = group.weights.program.linears[id];
        let (_, hessian) = group.layers.iter().find(|(own, _)| *own == id).expect("the layer is in the group");
        let slice_len = if matches!(cut, Cut::Inputs { .. }) { plan::slice_len(inputs, group.unit) } else { inputs };
        plan::order(hessian, inputs, if self.techniques.reordering { slice_len } else { 1 })
    }

    fn add_group(&mut self, file: &mut TensorFile, group: &Group) -> io::Result<()> {
        let linears = &group.weights.program.linears;
        let next_of = |id: LinearId| if let Cut::Feeds { next, .. } = linears[id].cut { Some(next) } else { None };
        let fed = Vec::from_iter(group.layers.iter().filter_map(|&(id, _)| next_of(id)));
        let mut all = Vec::new();
        for &(id, hessian) in &group.layers {
            let module = module_name(&linears[id], group.expert);
            let linear = group.weights.experts(id).nth(group.expert).expect("a piece holds all experts");
            let mut weights = Floats::read(linear)?;
            let mut bias = linear.bias()?;
            if let Some(next) = next_of(id) {
                // The next layer's order costs nothing when the model runs, since this one writes its outputs in it.
                let order = self.order(group, next);
                let firsts = (0..linear.row_count()).step_by(linear.outputs);
                let rows = Vec::from_iter(firsts.flat_map(|first| order.iter().map(move |row| first + row)));
                let row_of = |row: &usize| &weights.values[row * linear.inputs..][..linear.inputs];
                weights.values = Vec::from_iter(rows.iter().map(row_of)).concat();
                bias = bias.map(|bias| rows.iter().map(|&row| bias[row]).collect());
            }
            let order = self.order(group, id);
            if group.expert == 0 && !fed.contains(&id) {
                file.add_order(&module, &order);
            }
            file.add_bias(&module, bias);
            let sensitivity = if matches!(linears[id].cut, Cut::Inputs { .. }) { 1.0 } else { OPENING_SENSITIVITY };
            all.push(Planned { module, plan: Plan::new(&weights, hessian, order, sensitivity), weights, hessian });
        }
        if self.techniques.outliers && !all.is_empty() {
            let kind = usize::from(!fed.is_empty());
            let mut plans = Vec::from_iter(all.iter_mut().map(|planned| &mut planned.plan));
            let weights: usize = plans.iter().map(|plan| plan.weights()).sum();
            self.unspent_bits[kind] += (SPARE_BITS[kind] + self.saved_bits) * weights as f64;
            plan::widen(&mut plans, &mut self.unspent_bits[kind]);
        }
        for Planned { module, weights, hessian, plan } in all {
            let rows = gptq::quantize(&weights, hessian, &plan, self.techniques).ok_or_else(|| not_finite(&module))?;
            file.add_groups(&module, &rows, &plan.bits, self.techniques.levels());
        }
        Ok(())
    }
}
