//! Detects the CPU's instruction sets at run time, and dispatches generic kernels to the chosen one.

#[cfg(target_arch = "aarch64")]
use crate::simd::Neon;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512, avx2};
use crate::simd::{Portable, Simd};
use crate::unit::Unit;

/// A vector instruction set that this CPU has, perhaps with a matrix unit. Only detection makes one, so it is always
/// safe to run.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Token, &'static str, Option<Unit>);

/// Holds the [`Simd`] value of an instruction set. That value is called a *token*, since it proves that the CPU has the
/// set.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512<true, true>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512<true, false>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false, false>),
    #[cfg(target_arch = "x86_64")]
    Avx2Vnni(Avx2<{ avx2::VNNI }>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<{ avx2::PAIRED }>),
    #[cfg(target_arch = "x86_64")]
    Avx2Crossed(Avx2<{ avx2::CROSSED }>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable(Portable),
}

impl Isa {
    /// Returns every instruction set of this CPU, the fastest first. The last is the portable one.
    pub fn available() -> Vec<Self> {
        let vectors = Self::vectors();
        let with_unit = Unit::detect().and_then(Result::ok).map(|unit| vectors[0].with(unit));
        with_unit.into_iter().chain(vectors).collect()
    }

    /// Returns those without a matrix unit. Unlike [`Self::available`], this neither asks the system for one nor runs it.
    pub fn vectors() -> Vec<Self> {
        let tokens = [
            #[cfg(target_arch = "x86_64")]
            (Avx512::detect().map(Token::Avx512Bf16), "avx512-vnni-bf16"),
            #[cfg(target_arch = "x86_64")]
            (Avx512::detect().map(Token::Avx512Vnni), "avx512-vnni"),
            #[cfg(target_arch = "x86_64")]
            (Avx512::detect().map(Token::Avx512), "avx512"),
            #[cfg(target_arch = "x86_64")]
            (Avx2::detect().map(Token::Avx2Vnni), "avx2-vnni"),
            #[cfg(target_arch = "x86_64")]
            (Avx2::detect().filter(|_| avx2::has_one_multiplier()).map(Token::Avx2Crossed), "avx2-winograd"),
            #[cfg(target_arch = "x86_64")]
            (Avx2::detect().map(Token::Avx2), "avx2"),
            #[cfg(target_arch = "x86_64")]
            (Avx2::detect().filter(|_| !avx2::has_one_multiplier()).map(Token::Avx2Crossed), "avx2-winograd"),
            #[cfg(target_arch = "aarch64")]
            (Neon::detect().map(Token::Neon), "neon"),
            (Some(Token::Portable(Portable)), "portable"),
        ];
        tokens.into_iter().filter_map(|(token, name)| Some(Self(token?, name, None))).collect()
    }

    /// Returns [`Self::available`], and then the software model of AMX if this is a debug build on a CPU that has
    /// AVX-512 with BF16.
    pub fn for_tests() -> Vec<Self> {
        let mut isas = Self::available();
        isas.extend(Unit::model().map(|model| isas[0].with(model)));
        isas
    }

    /// If this CPU has a matrix unit that is not among the available instruction sets, this says why.
    pub fn unused_unit() -> Option<&'static str> {
        Unit::detect()?.err()
    }

    /// A unit is only ever detected together with the fastest vectors of its architecture, which `self` must have.
    fn with(self, unit: Unit) -> Self {
        Self(self.0, unit.name(), Some(unit))
    }

    pub(crate) fn unit(self) -> Option<Unit> {
        self.2
    }

    #[inline(always)]
    pub(crate) fn tile_columns(self) -> usize {
        fn of<S: Simd>(_: S) -> usize {
            S::TILE_COLUMNS
        }
        self::with_simd!(self, |simd| of(simd))
    }

    pub fn name(self) -> &'static str {
        self.1
    }
}

/// Evaluates `$body` with `$simd` bound to the token of `$isa`, compiling it once for each instruction set.
macro_rules! with_whole_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Token::Avx512Bf16($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Token::Avx512Vnni($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Token::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Token::Avx2Vnni($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Token::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Token::Avx2Crossed($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Token::Neon($simd) => $body,
            $crate::isa::Token::Portable($simd) => $body,
        }
    };
}

/// Like `with_whole_simd`, for work without integer products. Instruction sets that differ only in their integer
/// products then share one compiled copy.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        $crate::isa::with_whole_simd!($isa, |whole| {
            let $simd = $crate::simd::Simd::for_floats(whole);
            $body
        })
    };
}
pub(crate) use {with_simd, with_whole_simd};
