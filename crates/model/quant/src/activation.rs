//! The functions that follow a linear layer.

/// How a gate scales its value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    Silu,
    /// GELU in its approximation by `tanh`.
    GeluTanh,
    /// SiLU with a `slope`, on a gate of at most `limit`, times one more than a value within `±limit`.
    Clamped {
        slope: f32,
        limit: f32,
    },
}

impl Gate {
    pub fn apply(self, gate: f32, value: f32) -> f32 {
        let sigmoid = |x: f32| (1.0 + (-x).exp()).recip();
        match self {
            Self::Silu => gate * sigmoid(gate) * value,
            Self::GeluTanh => {
                let inner = std::f32::consts::FRAC_2_PI.sqrt() * (gate + 0.044715 * gate.powi(3));
                0.5 * gate * (1.0 + inner.tanh()) * value
            }
            Self::Clamped { slope, limit } => {
                let gate = gate.clamp(f32::NEG_INFINITY, limit);
                gate * sigmoid(slope * gate) * (value.clamp(-limit, limit) + 1.0)
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    None,
    /// The layer has two rows for each output: first all gates, then all values.
    Gated(Gate),
    /// Gives `cap * tanh(sum / cap)`.
    Capped(f32),
}

impl Activation {
    pub fn rows_per_output(self) -> usize {
        if matches!(self, Self::Gated(_)) { 2 } else { 1 }
    }
}
