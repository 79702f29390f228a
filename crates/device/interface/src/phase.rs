//! Assigns each operation to the phase under which `flowrig bench` reports its time.

use flowrig_profile::Phase;
use flowrig_program::{Gate, Gating, Operation, Program};
use flowrig_spec::Role;

/// Returns `None` for an operation whose time counts under the phase around it.
pub fn phase_of(program: &Program, operation: &Operation) -> Option<Phase> {
    let role = match operation {
        Operation::Project(project) => program.linears[project.linear].name.role,
        Operation::ProjectHeads(project) => program.linears[project.linear].name.role,
        Operation::Normalise(normalise) => program.norms[normalise.norm].name.role,
        Operation::Embed(_) => return Some(Phase::Embedding),
        Operation::Experts(_)
        | Operation::Gate(Gate { columns_per_gate: 2.., .. } | Gate { function: Gating::Gelu, .. }) => {
            return Some(Phase::FeedForward);
        }
        Operation::Streams(_) | Operation::Map(_) => return Some(Phase::Encoding),
        Operation::Select { .. } | Operation::Pool(_) | Operation::Exchange(_) => return None,
        // The other operations combine a sequence's positions, as attention does, so they count as attention.
        _ => return Some(Phase::Attention),
    };
    Some(phase_of_role(role))
}

/// Returns the phase in which the parameter with this role is used.
pub fn phase_of_role(role: Role) -> Phase {
    match role {
        Role::Router
        | Role::GateUp
        | Role::Down
        | Role::SharedGateUp
        | Role::SharedDown
        | Role::ExpertsInput
        | Role::ExpertsOutput
        | Role::SharedOutputNorm
        | Role::ExpertsOutputNorm
        | Role::LayerInputGate
        | Role::LayerInputOutput
        | Role::LayerInputOutputNorm
        | Role::FeedForwardOutputNorm => Phase::FeedForward,
        Role::Embeddings | Role::LayerProjection | Role::LayerProjectionNorm => Phase::Embedding,
        Role::Output => Phase::Logits,
        Role::ValueUp
        | Role::AttentionOutput
        | Role::AttentionOutputNorm
        | Role::ConvolutionOutput
        | Role::DeltaOutput
        | Role::MambaOutput => Phase::AttentionOutput,
        _ => Phase::Qkv,
    }
}
