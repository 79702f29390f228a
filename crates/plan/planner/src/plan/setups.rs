//! Lists the setups that are worth trying on one type of device: layouts (tensor, pipeline and expert parallelism),
//! precisions and batch limits. A *stream* is a request that is decoding.

use std::sync::Arc;

use super::Question;
use super::estimate::{Duty, largest};
use super::traffic::MeanRequest;
use crate::{Device, Engine, Precision, Replica, Setup, Unfit};

const RANKS: [usize; 5] = [1, 2, 4, 8, 16];
const MAX_STAGES: usize = 16;
/// This many of the shortest pipelines that fit are tried, and of the longer ones only the powers of two.
const SHORT_PIPELINES: usize = 2;
const MAX_REPLICA_DEVICES: usize = 32;
pub(super) const STEP_TOKENS: [usize; 9] = [32, 64, 128, 256, 512, 1024, 2048, 4096, 8192];

impl Question<'_> {
    pub(super) fn engine_on(&self, device: &Device) -> Engine {
        if device.is_cpu() && !device.calibrated.contains_key(&self.engine) { Engine::Flowrig } else { self.engine }
    }

    /// Returns a replica for each layout and precision that fits, or else the reason why the largest does not.
    pub(super) fn layouts(&self, device: &Arc<Device>) -> Result<Vec<Replica>, Unfit> {
        let engine = self.engine_on(device);
        if engine == Engine::Flowrig && !self.shape.is_supported {
            return Err(Unfit::Unsupported);
        }
        let mut precisions = Vec::from_iter(self.lower_precisions.iter().map(|precision| precision.on(engine)));
        let stored = Precision::stored(self.shape);
        precisions
            .retain(|lower| lower.bytes() < stored.bytes() && (engine != Engine::Flowrig || *lower != Precision::Fp4));
        precisions.insert(0, stored);
        // Without CUDA there is no NCCL, and flowrig's rows go through the host, which the cost model does not know.
        let is_staged = engine == Engine::Flowrig && !device.is_cpu() && !device.has_cuda();
        let most = if is_staged { 1 } else { MAX_REPLICA_DEVICES };
        let mut replicas = Vec::new();
        let mut problem = None;
        for weights in precisions {
            let cuts = RANKS.into_iter().flat_map(|ranks| [(ranks, false), (ranks, true)]);
            for (tensor_parallel, expert_parallel) in cuts {
                if tensor_parallel > device.per_node || expert_parallel && tensor_parallel == 1 {
                    continue;
                }
                let plain = Setup::for_model(self.shape, device, engine, weights);
                let before = replicas.len();
                for pipeline_parallel in 1..=MAX_STAGES.min(most / tensor_parallel) {
                    if replicas.len() - before >= SHORT_PIPELINES && !pipeline_parallel.is_power_of_two() {
                        continue;
                    }
                    let setup = Setup { tensor_parallel, pipeline_parallel, expert_parallel, ..plain.clone() };
                    match Replica::new(self.shape, setup) {
                        Ok(replica) => replicas.push(replica),
                        Err(Unfit::Heads { .. } | Unfit::Stages { .. } | Unfit::Experts) => {}
                        Err(unfit) => problem = Some(unfit),
                    }
                }
            }
        }
        problem.filter(|_| replicas.is_empty()).map_or(Ok(replicas), Err)
    }

    /// Returns the replica with each set of batch limits that is worth a try, the likeliest first.
    pub(super) fn with_limits(&self, replica: &Replica, mean: &MeanRequest, duty: Duty) -> Vec<Replica> {
        let setup = &replica.setup;
        let tpot = self.target.tpot;
        let streams = self.streams(replica, mean);
        let full_step =
            |tokens: usize| replica.step_seconds(mean, (streams / 4.0).min(tokens as f64 / 8.0), tokens as f64);
        // If even a full step keeps the target, no prompt can make a stream miss it.
        let smooth = STEP_TOKENS.into_iter().rfind(|&tokens| full_step(tokens) <= tpot).unwrap_or(STEP_TOKENS[0]);
        let mut choices = match duty {
            Duty::Both => vec![smooth, 2 * smooth, setup.step_tokens.max(smooth)],
            Duty::Prefill | Duty::Decode => vec![setup.step_tokens],
        };
        choices.retain(|&tokens| tokens <= setup.step_tokens.max(smooth));
        choices.dedup();
        choices.into_iter().filter_map(|tokens| self.with_step_tokens(replica, mean, duty, tokens)).collect()
    }

    /// Returns how many streams a decode step may have within the target.
    fn streams(&self, replica: &Replica, mean: &MeanRequest) -> f64 {
        let most = replica.setup.with_default_limits().max_running as f64;
        largest(most, |streams| replica.step_seconds(mean, streams, 0.0) <= self.target.tpot)
    }

    /// Returns the replica with this step budget, and with no more running requests than keep the target.
    pub(super) fn with_step_tokens(
        &self,
        replica: &Replica,
        mean: &MeanRequest,
        duty: Duty,
        step_tokens: usize,
    ) -> Option<Replica> {
        let setup = replica.setup.with_default_limits();
        let most = (self.streams(replica, mean).ceil() as usize * setup.steps_in_flight()).next_multiple_of(8);
        let most = if duty == Duty::Prefill { setup.max_running } else { most.min(setup.max_running) };
        let setup = Setup { step_tokens, max_running: most.min(step_tokens * 3 / 4), ..setup };
        Replica::with_constants(self.shape, setup, replica.constants).ok()
    }
}
