//! The floating-point formats that checkpoints use.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatFormat {
    Bf16,
    F16,
    F32,
}

impl FloatFormat {
    pub const ALL: [Self; 3] = [Self::Bf16, Self::F16, Self::F32];

    pub fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// Returns the narrowest format that holds every value of both formats exactly.
    pub fn covering(self, other: Self) -> Self {
        if self == other { self } else { Self::F32 }
    }

    /// Returns the nearest value that this format can hold.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::Bf16 => bf16::from_f32(value).to_f32(),
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::F32 => value,
        }
    }

    /// Converts little-endian `bytes`, which need no alignment, to `f32`.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), values.len() * self.bytes());
        match self {
            Self::Bf16 => widen(bytes, values, |pair| f32::from_bits(u32::from(u16::from_le_bytes(pair)) << 16)),
            Self::F16 => widen(bytes, values, |pair| f16::from_le_bytes(pair).to_f32_const()),
            Self::F32 => widen(bytes, values, f32::from_le_bytes),
        }
    }
}

/// Every weight of a checkpoint passes through this loop, so it is also compiled for wider vectors than all CPUs have.
fn widen<const N: usize>(bytes: &[u8], values: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
    pulp::Arch::new().dispatch(
        #[inline(always)]
        || values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, stored)| *value = convert(*stored)),
    );
}

impl std::fmt::Display for FloatFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
        })
    }
}

/// Returns the power of two that divides the largest of `values` to just below `2^top`. For f16, `top` is at most 15.
pub fn power_for<'a>(values: impl Iterator<Item = &'a f32>, top: u32) -> f32 {
    let exponent = values.map(|value| value.abs().to_bits() >> 23).max().unwrap_or(0).clamp(20, 254);
    f32::from_bits((exponent + 1 - top) << 23)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_decodes_its_own_bytes() {
        let cases: [(FloatFormat, &[u8]); 3] = [
            (FloatFormat::Bf16, &[0x80, 0x3f, 0x20, 0xc0]),
            (FloatFormat::F16, &[0x00, 0x3c, 0x00, 0xc1]),
            (FloatFormat::F32, &[0, 0, 0x80, 0x3f, 0, 0, 0x20, 0xc0]),
        ];
        for (format, bytes) in cases {
            let mut values = [0.0; 2];
            format.decode(bytes, &mut values);
            assert_eq!(values, [1.0, -2.5], "{format}");
        }
    }
}
