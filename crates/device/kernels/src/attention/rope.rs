//! The norm and the rotary position embedding (RoPE) of one head.

use crate::Norm;
use crate::simd::Simd;

/// Applies the norm, if there is one, and RoPE to `head`, and writes the result to `rotated`, padded with zeros.
///
/// Both `rotated` and `spare` must be as long as a padded head.
#[inline(always)]
pub(super) fn norm_and_rope<S: Simd>(
    simd: S,
    head: &[f32],
    norm: Option<&Norm>,
    rotation: &[f32],
    rotated: &mut [f32],
    spare: &mut [f32],
) {
    let head = match norm {
        None => head,
        Some(norm) => {
            copy_padded(simd, head, rotated);
            for (normalised, value) in spare.iter_mut().zip(norm.apply(simd, rotated)) {
                *normalised = value;
            }
            &spare[..head.len()]
        }
    };
    apply_rope(simd, head, rotation, rotated);
}

/// Turns channel `i` together with channel `i + n`, for a `rotation` of `n` cosines and `n` sines. Whatever `rotated`
/// has beyond the length of `head` becomes zero.
#[inline(always)]
pub(super) fn apply_rope<S: Simd>(simd: S, head: &[f32], rotation: &[f32], rotated: &mut [f32]) {
    let half = rotation.len() / 2;
    // The slices are cut to one length, so that the loops need few bounds checks.
    let cosines = &rotation[..half];
    let sines = &rotation[half..][..half];
    let low = &head[..half];
    let high = &head[half..][..half];
    let (rotated_low, rotated) = rotated.split_at_mut(half);
    let (rotated_high, rotated_rest) = rotated.split_at_mut(half);
    let mut at = 0;
    while at + S::LANES <= half {
        let cosine = simd.load(&cosines[at..]);
        let sine = simd.load(&sines[at..]);
        let a = simd.load(&low[at..]);
        let b = simd.load(&high[at..]);
        simd.store(simd.sub(simd.mul(a, cosine), simd.mul(b, sine)), &mut rotated_low[at..]);
        simd.store(simd.add(simd.mul(b, cosine), simd.mul(a, sine)), &mut rotated_high[at..]);
        at += S::LANES;
    }
    for at in at..half {
        rotated_low[at] = low[at] * cosines[at] - high[at] * sines[at];
        rotated_high[at] = high[at] * cosines[at] + low[at] * sines[at];
    }
    copy_padded(simd, &head[2 * half..], rotated_rest);
}

/// Copies `from` to the start of `to`, and clears the rest. Heads are so short that a call of `memcpy` would show.
#[inline(always)]
fn copy_padded<S: Simd>(simd: S, from: &[f32], to: &mut [f32]) {
    for (index, to) in to.chunks_mut(S::LANES).enumerate() {
        simd.store_part(simd.load_part(from.get(index * S::LANES..).unwrap_or_default()), to);
    }
}
