// Conversions and arithmetic that the host does not do as a GPU does.
#include <climits>
#include <cmath>

#include "machine.h"

using Floats = float __attribute__((vector_size(16)));
using Halves = short __attribute__((vector_size(16)));

// A conversion to 16 bits gives this for every NaN.
constexpr u32 NAN_OF_16_BITS = 0x7FFF;

u32 permute_bytes(u32 low, u32 high, u32 selectors) {
    u64 bytes = (u64)high << 32 | low;
    u32 result = 0;
    for (int place = 0; place < 4; place++, selectors >>= 4) {
        signed char byte = bytes >> (selectors & 7) * 8;
        result |= (u32)(u8)(selectors & 8 ? byte >> 7 : byte) << place * 8;
    }
    return result;
}

int round_to_int(float value) {
    if (std::isnan(value)) return 0;
    return value >= 0x1p31f ? INT_MAX : value <= -0x1p31f ? INT_MIN : (int)nearbyintf(value);
}

float flush_subnormal(float value) { return fabsf(value) < 0x1p-126f ? copysignf(0, value) : value; }
float fast_exp2(float value) { return flush_subnormal(exp2f(value)); }
float fast_reciprocal(float value) { return flush_subnormal(1 / flush_subnormal(value)); }

template <Element ELEMENT> static u32 narrow(float value) {
    if (std::isnan(value)) return NAN_OF_16_BITS;
    if (ELEMENT == F16) return (u16)__builtin_ia32_vcvtps2ph(Floats{value}, 0)[0];
    return (bits_of(value) + 0x7FFF + (bits_of(value) >> 16 & 1)) >> 16;
}

template <Element ELEMENT> u32 pack_pair(float first, float second) {
    return narrow<ELEMENT>(first) | narrow<ELEMENT>(second) << 16;
}
template u32 pack_pair<BF16>(float, float);
template u32 pack_pair<F16>(float, float);

template <Element ELEMENT> Floats2 unpack_pair(u32 pair) {
    if (ELEMENT == BF16) return {float_of(pair << 16), float_of(pair & 0xFFFF0000u)};
    Floats values = __builtin_ia32_vcvtph2ps(Halves{(short)pair, (short)(pair >> 16)});
    return {values[0], values[1]};
}
template Floats2 unpack_pair<BF16>(u32);
template Floats2 unpack_pair<F16>(u32);

static u32 narrow_to_fp8(float value) {
    if (std::isnan(value)) return 0x7F;
    float size = fminf(fabsf(value), 448.0f);
    int exponent = size < 0x1p-6f ? -6 : ilogbf(size);
    // These eighths include the leading one of a normal number, and may carry into the exponent.
    u32 eighths = nearbyintf(ldexpf(size, 3 - exponent));
    return (bits_of(value) >> 24 & 0x80) | (8 * (exponent + 6) + eighths);
}

u32 pack_fp8_pair(float first, float second) { return narrow_to_fp8(first) | narrow_to_fp8(second) << 8; }

// A float that is rounded to odd rounds to the same f16 as the exact value does.
static float round_to_odd(double exact) {
    float rounded = exact;
    if (rounded == exact || !std::isfinite(rounded)) return rounded;
    return float_of((bits_of(rounded) - (fabs(rounded) > fabs(exact))) | 1);
}

u32 multiply_add_halves(u32 a, u32 b, u32 c) {
    Floats2 x = unpack_pair<F16>(a);
    Floats2 y = unpack_pair<F16>(b);
    Floats2 z = unpack_pair<F16>(c);
    auto half = [&](int index) { return round_to_odd((double)x.at[index] * y.at[index] + z.at[index]); };
    return pack_pair<F16>(half(0), half(1));
}

// A float has more than twice the bits of an f16, so rounding twice does no harm in these two.
u32 subtract_halves(u32 a, u32 b) {
    Floats2 x = unpack_pair<F16>(a);
    Floats2 y = unpack_pair<F16>(b);
    return pack_pair<F16>(x.at[0] - y.at[0], x.at[1] - y.at[1]);
}

u32 multiply_halves(u32 a, u32 b) {
    Floats2 x = unpack_pair<F16>(a);
    Floats2 y = unpack_pair<F16>(b);
    return pack_pair<F16>(x.at[0] * y.at[0], x.at[1] * y.at[1]);
}
