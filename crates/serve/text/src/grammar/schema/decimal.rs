//! Exact decimal numbers for JSON schemas. A double would round a 64-bit id, and miss that 0.3 is a multiple of 0.1.

use std::cmp::Ordering;

use serde_json::Number;

/// The value is `mantissa * 10^exponent`. The mantissa has no trailing zeros, so equal numbers are equal values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Decimal {
    pub mantissa: i128,
    pub exponent: i32,
}

impl Decimal {
    pub const ZERO: Self = Self { mantissa: 0, exponent: 0 };
    pub const ONE: Self = Self { mantissa: 1, exponent: 0 };

    pub fn new(mut mantissa: i128, mut exponent: i32) -> Self {
        if mantissa == 0 {
            return Self::ZERO;
        }
        while mantissa % 10 == 0 {
            (mantissa, exponent) = (mantissa / 10, exponent + 1);
        }
        Self { mantissa, exponent }
    }

    /// Returns `None` for a number beyond 64 bits, which the JSON parser may have rounded.
    pub fn exact(number: &Number) -> Option<Self> {
        match (number.as_i128(), number.as_f64()?) {
            (Some(whole), _) => Some(Self::new(whole, 0)),
            (None, double) if double.abs() >= -(i64::MIN as f64) => None,
            (None, double) if double.fract() == 0.0 => Some(Self::new(double as i128, 0)),
            (None, double) => Some(Self::shortest(double)),
        }
    }

    /// Returns the shortest decimal that reads back as `double`.
    pub fn shortest(double: f64) -> Self {
        let text = format!("{:e}", double.clamp(f64::MIN, f64::MAX));
        let (mantissa, exponent) = text.split_once('e').expect("the format has an exponent");
        let places = mantissa.split_once('.').map_or(0, |(_, fraction)| fraction.len() as i32);
        let exponent: i32 = exponent.parse().expect("an exponent is a small number");
        Self::new(mantissa.replace('.', "").parse().expect("a double has at most 17 digits"), exponent - places)
    }

    pub fn approximate(self) -> f64 {
        self.mantissa as f64 * 10f64.powi(self.exponent)
    }

    pub fn negated(self) -> Self {
        Self { mantissa: -self.mantissa, ..self }
    }

    /// Returns the number of digits after the point.
    pub fn places(self) -> usize {
        (-self.exponent).max(0) as usize
    }

    pub fn is_multiple_of(self, divisor: Self) -> bool {
        let shift = |remainder: i128, _| remainder * 10 % divisor.mantissa;
        // A divisor has fewer than 128 factors of two or five, so more zeros change nothing.
        let zeros = (self.exponent - divisor.exponent).min(128);
        self == Self::ZERO || zeros >= 0 && (0..zeros).fold(self.mantissa % divisor.mantissa, shift) == 0
    }

    /// Returns the digits before and after the point.
    pub fn digits(self) -> (String, String) {
        let digits = self.mantissa.unsigned_abs().to_string() + &"0".repeat(self.exponent.max(0) as usize);
        let mut whole = format!("{digits:0>width$}", width = self.places() + 1);
        let fraction = whole.split_off(whole.len() - self.places());
        (whole, fraction)
    }

    pub fn text(self) -> String {
        let (whole, fraction) = self.digits();
        let (sign, point) = (if self.mantissa < 0 { "-" } else { "" }, if fraction.is_empty() { "" } else { "." });
        format!("{sign}{whole}{point}{fraction}")
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        // The magnitude as a power of ten and as 38 leading digits.
        let magnitude = |number: &Self| {
            let (digits, log) = (number.mantissa.unsigned_abs(), number.mantissa.unsigned_abs().max(1).ilog10());
            (log as i32 + number.exponent, digits * 10u128.pow(37u32.saturating_sub(log)))
        };
        let magnitudes = magnitude(self).cmp(&magnitude(other));
        let signs = self.mantissa.signum().cmp(&other.mantissa.signum());
        signs.then(if self.mantissa < 0 { magnitudes.reverse() } else { magnitudes })
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
