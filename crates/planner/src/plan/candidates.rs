//! The ways to run the model on one kind of device.

use std::sync::Arc;

use super::Question;
use super::estimate::{Duty, largest};
use super::traffic::Lengths;
use crate::{Device, Engine, Precision, Replica, Setup, Unfit};

const SIZES: [usize; 5] = [1, 2, 4, 8, 16];
const MAX_REPLICA_DEVICES: usize = 32;
const STEP_TOKENS: [usize; 9] = [32, 64, 128, 256, 512, 1024, 2048, 4096, 8192];

impl Question<'_> {
    pub(super) fn engine_on(&self, device: &Device) -> Engine {
        if device.is_cpu() && !device.calibrated.contains_key(&self.engine) { Engine::Flowrig } else { self.engine }
    }

    /// Each layout and precision that fits, or else why the largest does not.
    pub(super) fn layouts(&self, device: &Arc<Device>) -> Result<Vec<Replica>, Unfit> {
        let engine = self.engine_on(device);
        let mut precisions = Vec::from_iter(self.lower_precisions.iter().map(|precision| precision.on(engine)));
        let stored = Precision::stored(self.shape);
        precisions
            .retain(|lower| lower.bytes() < stored.bytes() && (engine != Engine::Flowrig || *lower != Precision::Fp4));
        precisions.insert(0, stored);
        // flowrig's ranks run only on CPUs.
        let most = if engine == Engine::Flowrig && !device.is_cpu() { 1 } else { MAX_REPLICA_DEVICES };
        let most = most.min(device.supply.unwrap_or(most));
        let (mut replicas, mut problem) = (Vec::new(), None);
        for weights in precisions {
            for (tensor_parallel, pipeline_parallel) in SIZES.into_iter().flat_map(|tp| SIZES.map(|pp| (tp, pp))) {
                if tensor_parallel > device.per_node || tensor_parallel * pipeline_parallel > most {
                    continue;
                }
                let has_choice = self.shape.experts.is_some() && tensor_parallel > 1;
                for expert_parallel in [false, true].into_iter().take(1 + usize::from(has_choice)) {
                    let plain = Setup::new(device, engine, weights);
                    match Replica::new(
                        self.shape,
                        Setup { tensor_parallel, pipeline_parallel, expert_parallel, ..plain },
                    ) {
                        Ok(replica) => replicas.push(replica),
                        Err(Unfit::Heads { .. } | Unfit::Stages { .. } | Unfit::Experts) => {}
                        Err(unfit) => problem = Some(unfit),
                    }
                }
            }
        }
        problem.filter(|_| replicas.is_empty()).map_or(Ok(replicas), Err)
    }

    /// With batch limits that are worth a try, the likeliest first.
    pub(super) fn with_limits(&self, replica: &Replica, lengths: &Lengths, duty: Duty) -> Vec<Replica> {
        let (setup, tpot) = (&replica.setup, self.target.tpot);
        let streams = largest(setup.max_running as f64, |streams| replica.step_seconds(lengths, streams, 0.0) <= tpot);
        let full_step =
            |tokens: usize| replica.step_seconds(lengths, (streams / 4.0).min(tokens as f64 / 8.0), tokens as f64);
        // If even a full step keeps the target, no prompt can make a stream miss it.
        let smooth = STEP_TOKENS.into_iter().rfind(|&tokens| full_step(tokens) <= tpot).unwrap_or(STEP_TOKENS[0]);
        let mut choices = match duty {
            Duty::Both => vec![smooth, 2 * smooth, setup.step_tokens.max(smooth)],
            Duty::Prefill | Duty::Decode => vec![setup.step_tokens],
        };
        choices.retain(|&tokens| tokens <= setup.step_tokens.max(smooth));
        choices.dedup();
        let limited = |step_tokens: usize| {
            let most = (streams.ceil() as usize * setup.steps_in_flight()).next_multiple_of(8);
            let most = if duty == Duty::Prefill { setup.max_running } else { most.min(setup.max_running) };
            let setup = Setup { step_tokens, max_running: most.min(step_tokens * 3 / 4), ..setup.clone() };
            Replica::with_constants(self.shape, setup, replica.constants).ok()
        };
        choices.into_iter().filter_map(limited).collect()
    }
}
