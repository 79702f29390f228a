//! Checks mixtures of experts: their routing, their counts, and their products.

use std::fmt::Debug;
use std::ops::Range;

use flowrig_device::Executable;
use flowrig_program::{Experts, Mixture, Operation, Store};
use flowrig_quant::{Activation, Gate};
use flowrig_spec::{Routing, SigmoidScores};
use rand::prelude::*;

use super::{Kind, Layer, Model, assert_close, batch_of, bits, push, run, values};

/// These have every feature of routing: groups that straddle a warp's lanes, a choice without a bias, the most experts
/// of a published model, and scales after a softmax.
pub const ROUTINGS: [Routing; 4] = {
    let grouped = SigmoidScores { has_choice_bias: true, groups: 7, chosen_groups: 3, epsilon: 0.25 };
    let ungrouped = SigmoidScores { groups: 1, chosen_groups: 1, ..grouped };
    let unbiased = SigmoidScores { has_choice_bias: false, ..ungrouped };
    [
        Routing { sigmoid: Some(grouped), scale: 2.5, ..Routing::softmax(35, 6) },
        Routing { sigmoid: Some(unbiased), normalises: false, ..Routing::softmax(7, 2) },
        Routing { sigmoid: Some(ungrouped), scale: 5.0, ..Routing::softmax(512, 22) },
        Routing { has_expert_scales: true, ..Routing::softmax(5, 2) },
    ]
};

/// A model of one mixture, with its inputs. Only the first row has a NaN among its scores.
pub struct Case {
    pub model: Model,
    experts: Experts,
    /// This counts the first row too.
    rows: usize,
    scores: Vec<f32>,
    inputs: Vec<f32>,
}

impl Case {
    /// The device holds every `spacing`-th expert. If it holds them all, their sum is added to the input. Experts with
    /// sigmoid scores have no gate and no norm, and add to another buffer, as latent experts do.
    pub fn new(kind: Kind, [hidden, inner]: [usize; 2], rows: usize, routing: Routing, spacing: usize) -> Self {
        let random = &mut StdRng::seed_from_u64(6);
        let mut model = Model::new(rows + 1);
        model.settings.counts_experts = true;
        let held = Vec::from_iter((0..routing.experts).step_by(spacing));
        let is_latent = routing.sigmoid.is_some();
        let first = if is_latent { Activation::SquaredRelu } else { Activation::Gated(Gate::Silu) };
        let shapes = [([hidden, inner], first), ([inner, hidden], Activation::None)];
        let [gate_up, down] = shapes.map(|(shape, activation)| {
            model.linear(held.iter().map(|_| Layer::new(random, kind, shape, activation)).collect(), Some(held.clone()))
        });
        let input = model.buffer(hidden);
        let has_choice_bias = routing.sigmoid.is_some_and(|sigmoid| sigmoid.has_choice_bias);
        let [choice_bias, expert_scales] = [has_choice_bias, routing.has_expert_scales]
            .map(|exists| exists.then(|| model.vector(values(random, routing.experts))));
        let mixture = Mixture { layer: 0, routing, choice_bias, expert_scales, gate_up, down, is_counted: true };
        let experts = Experts {
            input,
            norm: (!is_latent).then(|| model.norm(values(random, hidden))),
            scores: model.buffer(routing.experts),
            mixture: push(&mut model.program.mixtures, mixture),
            inner: model.buffer(inner),
            output: if spacing == 1 && !is_latent { input } else { model.buffer(hidden) },
            store: if spacing == 1 || is_latent { Store::Add } else { Store::Overwrite },
        };
        model.program.buffers[experts.inner].rows_per_token = routing.chosen;

        // Whole numbers make ties, and the first expert gets nearly all rows.
        let mut scores =
            Vec::from_iter(values(random, (rows + 1) * routing.experts).into_iter().map(|score| (3.0 * score).round()));
        scores.iter_mut().step_by(routing.experts).for_each(|score| *score += 4.0);
        scores[routing.experts - 1] = f32::NAN;
        let inputs = values(random, (rows + 1) * hidden);
        Self { model, experts, rows: rows + 1, scores, inputs }
    }

    fn compute(&self, executable: &mut dyn Executable, batch: Range<usize>) -> Vec<f32> {
        executable.write_rows(self.experts.scores, 0..self.rows, &self.scores);
        executable.write_rows(self.experts.output, 0..self.rows, &vec![0.5; self.inputs.len()]);
        executable.write_rows(self.experts.input, 0..self.rows, &self.inputs);
        run(executable, Operation::Experts(self.experts), &batch_of(batch.clone()));
        executable.read_rows(self.experts.output, batch).unwrap()
    }

    /// Returns the outputs of all rows without a NaN.
    pub fn outputs(&self, device: &mut dyn Executable) -> Vec<f32> {
        self.compute(device, 1..self.rows)
    }

    /// Compares a device that has run nothing yet with the interpreter, and returns its [`Self::outputs`].
    pub fn check(&self, device: &mut dyn Executable, tolerance: f32, case: impl Debug) -> Vec<f32> {
        let counts = |executable: &dyn Executable| Vec::from_iter(executable.expert_counters()[0].read());
        let mut oracle = self.model.interpreted();
        let whole = self.outputs(device);
        assert_close(&whole, &self.outputs(oracle.as_mut()), tolerance, &case);
        assert_eq!(counts(device), counts(oracle.as_ref()), "{case:?}");
        let alone = self.compute(device, self.rows - 1..self.rows);
        assert!(bits(&whole).ends_with(&bits(&alone)), "the batch changes the bits of {case:?}");
        assert!(self.compute(device, 0..1).iter().all(|value| value.is_nan()), "a NaN score must show in {case:?}");
        whole
    }
}
