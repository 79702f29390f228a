//! Matrix units: instructions that multiply two small matrices at once, where a vector instruction takes one row.
//!
//! A unit adds micro-kernels for linear layers to the CPU's best vector instruction set, which still does all other
//! work. It is no [`Simd`](crate::simd::Simd) token for that reason, and no other kernel is compiled again for it.

#[cfg(target_arch = "x86_64")]
use crate::amx::Amx;
#[cfg(target_arch = "aarch64")]
use crate::i8mm::I8mm;

/// A matrix unit that this CPU has, and that this process may use.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Unit {
    #[cfg(target_arch = "x86_64")]
    Amx(Amx),
    #[cfg(target_arch = "aarch64")]
    I8mm(I8mm),
}

/// The operands that a unit may be able to multiply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UnitFormat {
    Int8,
    Bf16,
}

/// Evaluates `$body` with `$own` bound to the token of `$unit`.
macro_rules! with_unit {
    ($unit:expr, |$own:ident| $body:expr) => {
        match $unit {
            #[cfg(target_arch = "x86_64")]
            $crate::unit::Unit::Amx($own) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::unit::Unit::I8mm($own) => $body,
        }
    };
}
pub(crate) use with_unit;

impl Unit {
    /// Returns the CPU's unit if it has one, or else the reason why that unit cannot be used.
    pub fn detect() -> Option<Result<Self, &'static str>> {
        let found = [
            #[cfg(target_arch = "x86_64")]
            Amx::detect().map(|amx| amx.map(Self::Amx)),
            #[cfg(target_arch = "aarch64")]
            I8mm::detect().map(|i8mm| Ok(Self::I8mm(i8mm))),
            None,
        ];
        found[0]
    }

    /// Returns a software model of a unit, if this build has one and this CPU has the vectors that go with it.
    pub fn model() -> Option<Self> {
        let found = [
            #[cfg(all(target_arch = "x86_64", debug_assertions))]
            Amx::model().map(Self::Amx),
            None,
        ];
        found[0]
    }

    pub fn name(self) -> &'static str {
        with_unit!(self, |own| own.name())
    }

    pub fn multiplies(self, format: UnitFormat) -> bool {
        with_unit!(self, |own| own.multiplies(format))
    }

    /// Keeps the unit busy for about `cycles` without touching memory, and returns the operations that it did.
    pub fn spin(self, format: UnitFormat, cycles: usize) -> usize {
        with_unit!(self, |own| own.spin(format, cycles))
    }
}
