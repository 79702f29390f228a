//! Choosing an instruction set at run time.

#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512};
use crate::simd::{Portable, Simd};

/// An instruction set that this CPU has. Only detection can make one.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Token);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512<true, true>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512<true, false>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false, false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Portable(Portable),
}

impl Isa {
    /// Every instruction set of this CPU, fastest first. The last is the portable one.
    pub fn available() -> Vec<Self> {
        let tokens = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Token::Avx512Bf16),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Token::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Token::Avx2),
            Some(Token::Portable(Portable)),
        ];
        tokens.into_iter().flatten().map(Self).collect()
    }

    #[inline(always)]
    pub(crate) fn tile_columns(self) -> usize {
        fn of<S: Simd>(_: S) -> usize {
            S::TILE_COLUMNS
        }
        self::with_simd!(self, |simd| of(simd))
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Bf16(_) => "avx512-vnni-bf16",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => "avx2",
            Token::Portable(_) => "portable",
        }
    }
}

/// Evaluates `$body` with `$simd` bound to the token of `$isa`, compiling it once for each instruction set.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Token::Avx512Bf16($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Token::Avx512Vnni($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Token::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Token::Avx2($simd) => $body,
            $crate::isa::Token::Portable($simd) => $body,
        }
    };
}
pub(crate) use with_simd;
