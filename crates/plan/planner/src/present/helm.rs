//! Writes a plan as values for the Helm chart, which runs each replica of flowrig as one process.

use serde_json::json;

use super::Answer;
use super::commands::{router_flags, stem};
use crate::Engine;

impl Answer<'_> {
    /// Returns the values as YAML, or `None` if the chart cannot run the plan.
    pub(super) fn helm_values(&self) -> Option<String> {
        let deployment = &self.plan.ranking.first()?.deployment;
        let mut lines = vec!["pools:".into(), "  default: null".into()];
        for pool in &deployment.pools {
            for (role, group) in pool.roles() {
                let setup = Some(&group.replica.setup)
                    .filter(|setup| setup.engine == Engine::Flowrig && setup.devices() == 1)?;
                let limits = match setup.device.is_cpu() {
                    true => {
                        json!({"cpu": setup.device.threads.unwrap_or(1), "memory": format!("{:.0}Mi", 1024.0 * setup.device.memory_gib)})
                    }
                    false => json!({"nvidia.com/gpu": 1, "memory": format!("{:.0}Gi", setup.device.memory_gib.ceil())}),
                };
                lines.extend([
                    format!("  # Give it a nodeSelector for {}.", setup.device.name),
                    format!("  {}:", json!(stem(deployment, pool, role))),
                    format!("    model: {}", json!(self.served_as)),
                    format!("    role: {}", role.unwrap_or("none")),
                    format!("    replicas: {}", group.count),
                    format!("    args: {}", json!(self.worker_flags(&group.replica).0)),
                    format!("    resources: {}", json!({"limits": limits})),
                ]);
                lines.extend(setup.device.has_cuda().then(|| "    cuda: true".into()));
            }
        }
        // The simulation had one router, which saw all of the load. Several would each see only a part of it.
        lines.extend([
            "router:".into(),
            "  replicas: 1".into(),
            format!("  args: {}", json!(router_flags(deployment.policy).0)),
        ]);
        if !deployment.routes.is_empty() {
            lines.push(format!(
                "  sizeRoutes: {}",
                json!(Vec::from_iter(deployment.routes.iter().map(ToString::to_string)))
            ));
        }
        Some(lines.join("\n") + "\n")
    }
}
