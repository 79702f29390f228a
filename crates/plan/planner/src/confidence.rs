//! Says how far a prediction can be trusted, by comparing the simulated deployment with the measurements that the cost
//! model's constants were fitted to.

use serde_json::{Value, json};

use crate::fitted::{Errors, Evidence, FITTED, Range};
use crate::{Calibration, Deployment, Device, Engine, Run, Setup, Shape, Unfit, Usage, Workload};

/// A size counts as measured if it is within this factor of the measured range.
const NEAR: f64 = 2.0;
/// With waits of this many seconds the replicas are saturated, and a small error in speed is a large one in the queue.
const SATURATED_WAIT: f64 = 20.0;

/// The expected errors of a prediction, and the reasons to doubt it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Confidence {
    pub errors: Errors,
    /// The ways in which the prediction is outside what was measured.
    pub outside: Vec<String>,
}

/// The model and the mean request that one group of replicas has served.
struct Demand<'a> {
    shape: &'a Shape,
    setup: &'a Setup,
    clients: f64,
    input: f64,
    output: f64,
}

fn is_near(value: f64, [least, most]: Range) -> bool {
    (least as f64 / NEAR..=most as f64 * NEAR).contains(&value)
}

/// Returns whether this engine has been timed as a server on this device, in a calibration or in the built-in runs.
pub(crate) fn is_measured(device: &Device, engine: Engine) -> bool {
    let is_its = |evidence: &Evidence| evidence.engine == engine && evidence.device == device.name;
    device.calibrated.contains_key(&engine) || FITTED.evidence.iter().any(|one| one.is_served && is_its(one))
}

impl Confidence {
    pub fn of(shape: &Shape, deployment: &Deployment, workload: &Workload, run: &Run) -> Self {
        let errors = if shape.has_experts() { FITTED.experts } else { FITTED.dense };
        let mut confidence = Self { errors, outside: Vec::new() };
        for (group, &Usage { requests, input_tokens, output_tokens, peak_running, .. }) in
            deployment.groups().zip(&run.usage)
        {
            let [input, output] = [input_tokens, output_tokens].map(|tokens| tokens as f64 / requests.max(1) as f64);
            let setup = &group.replica.setup;
            let asked = Demand { shape, setup, clients: peak_running as f64, input, output };
            let is_its =
                |evidence: &&Evidence| (evidence.engine, &evidence.device) == (setup.engine, &setup.device.name);
            match (setup.device.calibrated.get(&setup.engine), FITTED.evidence.iter().find(is_its)) {
                (Some(calibration), _) => confidence.weigh_calibration(&asked, calibration),
                (None, Some(evidence)) => confidence.weigh_evidence(&asked, evidence),
                (None, None) => {
                    confidence.doubt(format!("{} has not been measured on {}", setup.engine, setup.device.name))
                }
            }
            if setup.engine == Engine::Flowrig && !shape.is_supported {
                confidence.doubt(Unfit::Unsupported.to_string());
            }
            if setup.engine == Engine::Flowrig && shape.has_latent_attention() {
                confidence.doubt("the constants were not fitted on flowrig's latent attention".into());
            }
            if setup.tensor_parallel > setup.device.per_node {
                confidence.doubt("tensor parallelism across nodes has not been measured".into());
            }
        }
        let layers = shape.attention_layers();
        let is_uneven =
            layers.clone().zip(layers.clone().skip(1)).any(|(one, next)| one.read_per_head != next.read_per_head);
        let unfitted = [
            (shape.state_bytes > 0, "recurrent layers"),
            (layers.clone().any(|layer| layer.budget.is_some()), "sparse attention"),
            (layers.clone().any(|layer| layer.cached_per_head == 0), "layers that share a KV cache"),
            (is_uneven, "heads of several sizes"),
        ];
        for (_, what) in unfitted.into_iter().filter(|(has, _)| *has) {
            confidence.doubt(format!("the constants were not fitted on any model with {what}"));
        }
        if deployment.pools.iter().any(|pool| pool.prefill.is_some()) {
            confidence.doubt("split prefill and decode have not been measured".into());
        }
        let waits = run.timings.iter().filter_map(|timing| timing.ttft());
        if workload.clients.is_none() && waits.fold(0.0, f64::max) > SATURATED_WAIT && workload.seconds() > 0.0 {
            confidence
                .note("requests queue for a long time, so a small error in speed is a large one in their wait".into());
        }
        confidence
    }

    fn note(&mut self, text: String) {
        if !self.outside.contains(&text) {
            self.outside.push(text);
        }
    }

    fn widen(&mut self, Errors { tpot, ttft }: Errors) {
        let wider = |one: [f64; 2], other: [f64; 2]| [one[0].max(other[0]), one[1].max(other[1])];
        self.errors = Errors { tpot: wider(self.errors.tpot, tpot), ttft: wider(self.errors.ttft, ttft) };
    }

    /// Notes something that no measurement comes near, and widens the errors to those of an unknown GPU generation.
    fn doubt(&mut self, text: String) {
        self.widen(FITTED.new_generation);
        self.note(text);
    }

    fn weigh_calibration(&mut self, asked: &Demand, calibration: &Calibration) {
        let name = &asked.setup.device.name;
        let weights = calibration.active_weights as usize;
        self.widen(Errors { tpot: [calibration.residual; 2], ttft: [calibration.residual; 2] });
        if !is_near(asked.shape.active_weights(), [weights; 2]) || asked.shape.has_experts() != calibration.has_experts
        {
            self.doubt(format!(
                "{name} was calibrated with a model of another size or kind, {:.80?}",
                calibration.model
            ));
        }
        if asked.setup.weights != calibration.precision {
            self.doubt(format!("{name} was calibrated with {} weights", calibration.precision));
        }
        if asked.setup.devices() != calibration.devices {
            self.doubt(format!("{name} was calibrated with {} of them in a replica", calibration.devices));
        }
        if !is_near(asked.clients, [0, calibration.max_clients]) {
            self.note(format!("{name} was calibrated with at most {} requests at once", calibration.max_clients));
        }
        if !is_near(asked.input + asked.output, [0, calibration.max_sequence_len]) {
            self.note(format!(
                "{name} was calibrated with at most {} tokens in a request",
                calibration.max_sequence_len
            ));
        }
    }

    fn weigh_evidence(&mut self, asked: &Demand, evidence: &Evidence) {
        let Demand { shape, setup, .. } = asked;
        let place = format!("{} on {}", evidence.engine, evidence.device);
        if !evidence.is_served {
            evidence.batch_error.into_iter().for_each(|error| self.widen(Errors { tpot: error, ttft: error }));
            self.doubt(format!("{place} was measured only in whole batches, and in an older release"));
        }
        if setup.pipeline_parallel > evidence.pipeline_parallel {
            self.doubt(format!("{place} was not measured with {} stages", setup.pipeline_parallel));
        }
        // A precision counts as measured only in its usual format, so a weight-only variant of it may be unmeasured.
        let is_weight_only = setup.checkpoint(shape).is_some_and(|stored| stored.main.is_weight_only());
        let weights =
            format!("{} weights{}", setup.weights, if is_weight_only { " and 16-bit activations" } else { "" });
        let is_unusual = is_weight_only && !setup.weights.usual_format().is_weight_only();
        let kinds = [
            (!shape.has_experts() && !evidence.has_dense, "a dense model".into()),
            (shape.has_experts() && !evidence.has_experts, "a mixture of experts".into()),
            (shape.has_latent_attention() && !evidence.has_latent, "latent attention".into()),
            (is_unusual || !evidence.precisions.contains(&setup.weights), weights),
            (setup.tensor_parallel > evidence.tensor_parallel, format!("{} ranks in a stage", setup.tensor_parallel)),
        ];
        let sizes = [
            (shape.active_weights(), evidence.active_weights, 1e9, "billion active weights"),
            (asked.clients, [0, evidence.clients[1]], 1.0, "requests at once"),
            (asked.input, evidence.input, 1.0, "tokens in a prompt"),
            (asked.output, evidence.output, 1.0, "tokens in a reply"),
        ];
        let sizes = sizes.map(|(value, range, unit, name)| {
            let size = if value < 10.0 * unit && unit > 1.0 {
                format!("{:.1}", value / unit)
            } else {
                format!("{:.0}", value / unit)
            };
            (value > 0.0 && !is_near(value, range), format!("{size} {name}"))
        });
        let lacking = Vec::from_iter(kinds.into_iter().chain(sizes).filter_map(|(lacks, what)| lacks.then_some(what)));
        if !lacking.is_empty() {
            self.note(format!("{place} was not measured with {}", lacking.join(", or ")));
        }
    }

    pub(crate) fn write(&self, figures: &mut Value) {
        let Errors { tpot, ttft } = self.errors;
        figures["expected_error"] =
            json!({"median_tpot": tpot[0], "p90_tpot": tpot[1], "median_ttft": ttft[0], "p90_ttft": ttft[1]});
        figures["outside_measurements"] = json!(self.outside);
    }
}
