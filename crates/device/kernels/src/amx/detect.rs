//! Finds out whether AMX can be used: the CPU has it, Linux permits it, and it gives the sums that AVX-512 gives.

use std::arch::x86_64::{__cpuid, __cpuid_count};
use std::io;
use std::sync::OnceLock;

use bytemuck::{cast, cast_slice};
use half::bf16;

use super::native::Native;
use super::product::{self, BLOCK_STEPS, Factors, InputTile, MAX_ROWS};
use super::{Amx, Implementation, Instructions, ROW_BYTES, RowSums, TILE_ROWS, TILES, Vectors};
use crate::format::Operand;
use crate::simd::{Simd, vectorized};
use crate::tile::{self, MAX_TILE_VECTORS, Operands};
use crate::unit::UnitFormat;

/// The bits for bf16, the tiles and int8 in EDX of CPUID's leaf 7.
const FEATURES: u32 = 1 << 22 | 1 << 24 | 1 << 25;
const TILE_LEAF: u32 = 0x1D;
const MULTIPLIER_LEAF: u32 = 0x1E;
/// The check takes two blocks, so that it also sees sums carried from one to the next.
const CHECKED_STEPS: usize = 2 * BLOCK_STEPS;

impl Amx {
    /// Returns `None` if the CPU has no AMX, and an error if it has one that cannot be used.
    pub fn detect() -> Option<Result<Self, &'static str>> {
        static DETECTED: OnceLock<Result<Amx, String>> = OnceLock::new();
        let vectors = Vectors::detect().filter(|_| __cpuid_count(7, 0).edx & FEATURES == FEATURES)?;
        let detected = DETECTED.get_or_init(|| start(vectors).map_err(|reason| format!("AMX is not used: {reason}")));
        Some(detected.as_ref().copied().map_err(String::as_str))
    }

    #[cfg(debug_assertions)]
    pub fn model() -> Option<Self> {
        let vectors = Vectors::detect()?;
        let model = super::model::Model(vectors);
        check(vectors, model).expect("the model passes the check that a CPU must pass");
        Some(Self { vectors, implementation: Implementation::Model(model) })
    }
}

fn start(vectors: Vectors) -> Result<Amx, String> {
    if !has_full_tiles() {
        return Err("the CPU does not report eight tiles of 16 rows of 64 bytes".into());
    }
    request_permission()
        .map_err(|error| format!("the system refused the tile registers, which need Linux 5.16 or later: {error}"))?;
    // SAFETY: The caller found the instructions, and the system has just permitted them.
    let native = unsafe { Native::new() };
    check(vectors, native)?;
    Ok(Amx { vectors, implementation: Implementation::Native(native) })
}

/// Whether palette 1 and the multiplier have the sizes that the kernels are written for.
fn has_full_tiles() -> bool {
    if __cpuid(0).eax < MULTIPLIER_LEAF || __cpuid_count(TILE_LEAF, 0).eax == 0 {
        return false;
    }
    let palette = __cpuid_count(TILE_LEAF, 1);
    let multiplier = __cpuid_count(MULTIPLIER_LEAF, 0).ebx;
    let limits = [
        (palette.ebx >> 16, TILES),
        (palette.ebx & 0xFFFF, ROW_BYTES),
        (palette.ecx & 0xFFFF, TILE_ROWS),
        (multiplier & 0xFF, TILE_ROWS),
        (multiplier >> 8 & 0xFFFF, ROW_BYTES),
    ];
    limits.into_iter().all(|(limit, needed)| limit as usize >= needed)
}

/// Asks for the tile registers for all threads. Without that, Linux ends a process that touches one, because they make
/// its signal frames 8 KiB larger.
#[cfg(target_os = "linux")]
fn request_permission() -> io::Result<()> {
    const ARCH_REQ_XCOMP_PERM: libc::c_ulong = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_ulong = 18;
    // SAFETY: The call takes two numbers, and touches no memory of this process.
    match unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(not(target_os = "linux"))]
fn request_permission() -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Runs each loop of the product in each of its formats, and compares their sums with the vector kernel's. The bf16
/// values are small integers, whose sums are exact in any order.
pub(super) fn check(vectors: Vectors, instructions: impl Instructions) -> Result<(), String> {
    check_format::<<Vectors as Simd>::Int8>(vectors, instructions, UnitFormat::Int8, cast)?;
    check_format::<<Vectors as Simd>::Bf16>(vectors, instructions, UnitFormat::Bf16, |[.., first, second]| {
        cast([first, second].map(|byte| bf16::from_f32(byte.cast_signed().into())))
    })
}

fn check_format<F: Operand>(
    vectors: Vectors,
    instructions: impl Instructions,
    format: UnitFormat,
    word_of: fn([u8; 4]) -> f32,
) -> Result<(), String> {
    let scrambled = |index: usize| word_of((index as u32).pow(2).wrapping_mul(0x9E37_79B9).to_le_bytes());
    let words = Vec::from_iter((0..(MAX_ROWS + Vectors::TILE_COLUMNS) * CHECKED_STEPS).map(scrambled));
    let (inputs, panel) = words.split_at(MAX_ROWS * CHECKED_STEPS);
    let tile_at = |row: usize| InputTile {
        words: &inputs[row * CHECKED_STEPS..],
        row_stride: CHECKED_STEPS,
        block_stride: BLOCK_STEPS,
    };
    let zeros = [vectors.zero(); MAX_TILE_VECTORS];
    let bits = |vector| vectors.to_array(vector).map(f32::to_bits);
    let compare = |sums: &[RowSums], steps: usize| {
        for (row, actual) in inputs.chunks(CHECKED_STEPS).zip(sums) {
            let operands = Operands::<F, 1>::of_panel::<Vectors>([row], cast_slice(panel), steps);
            let mut expected = [zeros];
            vectorized!(vectors, tile::multiply(vectors, &mut expected, MAX_TILE_VECTORS, operands, || ()));
            if actual.map(bits) != expected[0].map(bits) {
                return Err(format!("its {format:?} sums for {} rows differ from those of AVX-512", sums.len()));
            }
        }
        Ok(())
    };
    let mut sums = [zeros; MAX_ROWS];
    instructions.configure(BLOCK_STEPS);
    for (rows, lower) in [(TILE_ROWS, None), (MAX_ROWS, Some(tile_at(TILE_ROWS)))] {
        let factors = Factors { format, upper: tile_at(0), lower, panel: cast_slice(panel), ahead: &[] };
        product::multiply(instructions, &factors, &mut sums);
        compare(&sums[..rows], CHECKED_STEPS)?;
    }
    if format == UnitFormat::Int8 {
        instructions.configure(BLOCK_STEPS / 2);
        product::start_group(instructions, tile_at(0), 0, cast_slice(panel));
        product::store_four(instructions, &mut sums);
        compare(&sums[..TILE_ROWS], BLOCK_STEPS / 2)?;
    }
    Ok(())
}
