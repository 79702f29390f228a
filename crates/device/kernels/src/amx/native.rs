//! AMX's instructions on the CPU. Stable Rust has no intrinsics for them.
//!
//! The compiler never allocates tile registers, and it keeps `asm!` blocks that are not `pure` in their order. So a
//! tile holds its value from one block to the next.

use std::arch::asm;

use super::{Config, Instructions, ROW_BYTES, TILE_ROWS};

#[derive(Clone, Copy, Debug)]
pub(super) struct Native(());

impl Native {
    /// # Safety
    /// The CPU must have AMX with int8 and bf16, and the system must have given this process the tile registers.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

/// Panics unless `bytes` has room for the largest tile that palette 1 allows.
#[inline(always)]
fn assert_holds_tile(bytes: &[u8], stride: usize) {
    assert!(stride.saturating_mul(TILE_ROWS - 1).saturating_add(ROW_BYTES) <= bytes.len());
}

/// Runs an instruction that touches only tile registers.
macro_rules! on_tiles {
    ($template:literal, $($tile:ident),*) => {
        // SAFETY: The token proves that the instruction may be used, and it touches no memory.
        unsafe { asm!($template, $(const $tile,)* options(nomem, nostack, preserves_flags)) }
    };
}

/// Runs an instruction that moves a tile from or to the memory at `$start`, which must hold it.
macro_rules! on_rows {
    ($template:literal, $tile:ident, $start:expr, $stride:expr $(, $option:ident)?) => {
        asm!($template, const $tile, in(reg) $start, in(reg) $stride, options(nostack, preserves_flags $(, $option)?))
    };
}

impl Instructions for Native {
    #[inline(always)]
    fn load_config(self, config: &Config) {
        // SAFETY: The token proves that the instruction may be used, and it reads the 64 bytes of `config`.
        unsafe { asm!("ldtilecfg [{}]", in(reg) config, options(readonly, nostack, preserves_flags)) }
    }

    #[inline(always)]
    fn config(self) -> Config {
        let mut config = Config::default();
        // SAFETY: The token proves that the instruction may be used, and it writes the 64 bytes of `config`.
        unsafe { asm!("sttilecfg [{}]", in(reg) &raw mut config, options(nostack, preserves_flags)) }
        config
    }

    #[inline(always)]
    fn zero<const TILE: usize>(self) {
        on_tiles!("tilezero tmm{}", TILE);
    }

    #[inline(always)]
    fn load<const TILE: usize>(self, bytes: &[u8], stride: usize) {
        assert_holds_tile(bytes, stride);
        // SAFETY: The token proves that the instruction may be used, and the rows were just checked.
        unsafe { on_rows!("tileloadd tmm{}, [{} + {} * 1]", TILE, bytes.as_ptr(), stride, readonly) }
    }

    #[inline(always)]
    fn stream<const TILE: usize>(self, bytes: &[u8], stride: usize) {
        assert_holds_tile(bytes, stride);
        // SAFETY: The token proves that the instruction may be used, and the rows were just checked.
        unsafe { on_rows!("tileloaddt1 tmm{}, [{} + {} * 1]", TILE, bytes.as_ptr(), stride, readonly) }
    }

    #[inline(always)]
    fn store<const TILE: usize>(self, bytes: &mut [u8], stride: usize) {
        assert_holds_tile(bytes, stride);
        // SAFETY: The token proves that the instruction may be used, and the rows were just checked.
        unsafe { on_rows!("tilestored [{1} + {2} * 1], tmm{0}", TILE, bytes.as_mut_ptr(), stride) }
    }

    #[inline(always)]
    fn dot_int8<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self) {
        on_tiles!("tdpbsud tmm{}, tmm{}, tmm{}", SUMS, INPUTS, WEIGHTS);
    }

    #[inline(always)]
    fn dot_bf16<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self) {
        on_tiles!("tdpbf16ps tmm{}, tmm{}, tmm{}", SUMS, INPUTS, WEIGHTS);
    }
}
