//! The activation functions that are fused into a linear layer, in their plain reference form.

/// The function of a gated feed-forward layer, which combines a gate projection with an up projection (the value).
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    Silu,
    Gelu,
    /// GELU in its approximation by `tanh`.
    GeluTanh,
    /// gpt-oss's SwiGLU: `gate * sigmoid(slope * gate) * (value + 1)`, with `gate <= limit` and `|value| <= limit`.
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
            Self::Gelu => 0.5 * gate * libm::erfcf(-gate * std::f32::consts::FRAC_1_SQRT_2) * value,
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
    /// The layer has two weight rows for each output: first all gates, then all values.
    Gated(Gate),
    /// The function of a feed-forward layer without a gate. It takes the sum as its gate, and one as its value.
    Ungated(Gate),
    /// Another activation of such a layer, which gives `max(sum, 0)^2`.
    SquaredRelu,
    /// Soft-caps each output, which gives `cap * tanh(sum / cap)`.
    Capped(f32),
}

impl Activation {
    pub fn rows_per_output(self) -> usize {
        if matches!(self, Self::Gated(_)) { 2 } else { 1 }
    }

    /// Whether this is the activation between the two layers of a feed-forward network, whose outputs go only to the
    /// second layer.
    pub fn is_inner(self) -> bool {
        matches!(self, Self::Gated(_) | Self::Ungated(_) | Self::SquaredRelu)
    }
}
