// Turns heads in f32 into what the tensor cores and the cache take. Sixteen lanes share a head, and all lanes of a warp
// must call these functions.
//
// The host defines ROTARY_PAIRS, and VECTOR: the number of floats that are loaded at once.
#pragma once
#include "cache.cuh"

constexpr int HEAD_LANES = 16;
constexpr int CTA_HEADS = THREADS / HEAD_LANES;

struct alignas(4 * VECTOR) Vector { float at[VECTOR]; };

DEVICE int head_lane() { return lane_index() % HEAD_LANES; }
// Returns the first channel of one of this lane's pieces.
DEVICE int channel_of(int piece) { return 8 * (piece * HEAD_LANES + head_lane()); }

// This lane's pieces of a head. Channels beyond the head's size are zero.
template <int WIDTH> struct Head {
    static constexpr int PIECES = divide_up(WIDTH, 8 * HEAD_LANES);
    float at[PIECES][8];

    template <typename Visit> METHOD void for_each(Visit visit) {
        UNROLL for (int piece = 0; piece < PIECES; piece++) {
            UNROLL for (int index = 0; index < 8; index++) visit(at[piece][index], channel_of(piece) + index);
        }
    }

    template <typename Visit> METHOD void for_each_with(const Head& other, Visit visit) {
        UNROLL for (int i = 0; i < 8 * PIECES; i++) visit(at[i / 8][i % 8], other.at[i / 8][i % 8]);
    }
};

// This lane's pieces in the cache's format. A piece of codes fills only the first one or two of its words.
template <int WIDTH> struct EncodedHead {
    Words4 pieces[Head<WIDTH>::PIECES];
    u32 grid;
};

// The heads of one warp may differ in whether they have a norm.
struct HeadNorm {
    const float* gains;
    float epsilon;
    bool applies;

    METHOD float factor(float own_squares, int size) const {
        const float squares = sum_lanes<HEAD_LANES>(own_squares);
        return applies ? 1 / sqrtf(squares * (1.0f / size) + epsilon) : 1.0f;
    }
};

// Loads a query or a key, normalised and rotated. No load depends on another, so all take one trip to memory.
template <bool MAY_NORMALISE>
DEVICE Head<KEY_WIDTH> load_rotated(const float* values, const HeadNorm& norm, const float* turns) {
    const bool has_norm = MAY_NORMALISE && norm.applies;
    auto load = [](const float* from, int channel) { return *(const Vector*)(from + channel); };
    Head<KEY_WIDTH> head;
    float squares = 0;
    UNROLL for (int piece = 0; piece < head.PIECES; piece++) {
        UNROLL for (int start = 0; start < 8; start += VECTOR) {
            const bool exists = channel_of(piece) + start < KEY_SIZE;
            const int channel = exists ? channel_of(piece) + start : 0;
            const bool is_first = channel < ROTARY_PAIRS;
            const bool is_turned = channel < 2 * ROTARY_PAIRS;
            const int partner = !is_turned ? channel : is_first ? channel + ROTARY_PAIRS : channel - ROTARY_PAIRS;
            const int pair = is_turned ? lesser(channel, partner) : 0;
            const Vector own = load(values, channel);
            const Vector other = load(values, partner);
            const Vector own_gains = has_norm ? load(norm.gains, channel) : Vector{};
            const Vector other_gains = has_norm ? load(norm.gains, partner) : Vector{};
            const Vector cosines = ROTARY_PAIRS ? load(turns, pair) : Vector{};
            const Vector sines = ROTARY_PAIRS ? load(turns, ROTARY_PAIRS + pair) : Vector{};
            UNROLL for (int i = 0; i < VECTOR; i++) {
                const float value = has_norm ? own.at[i] * own_gains.at[i] : own.at[i];
                const float cross = (has_norm ? other.at[i] * other_gains.at[i] : other.at[i]) * sines.at[i];
                const float turned = fmaf(value, cosines.at[i], is_first ? -cross : cross);
                head.at[piece][start + i] = !exists ? 0 : is_turned ? turned : value;
                squares += exists ? own.at[i] * own.at[i] : 0;
            }
        }
    }
    if constexpr (MAY_NORMALISE) {
        // The rotation is linear, so the norm's common factor may follow it.
        const float factor = norm.factor(squares, KEY_SIZE);
        head.for_each([&](float& value, int) { value *= factor; });
    }
    return head;
}

// Loads a head as it is, or zeros unless it `is_wanted`.
template <int SIZE> DEVICE Head<width_of(SIZE)> load_head(const float* values, bool is_wanted) {
    Head<width_of(SIZE)> head;
    UNROLL for (int piece = 0; piece < head.PIECES; piece++) {
        UNROLL for (int start = 0; start < 8; start += VECTOR) {
            const int channel = channel_of(piece) + start;
            const Vector own = is_wanted && channel < SIZE ? *(const Vector*)(values + channel) : Vector{};
            UNROLL for (int i = 0; i < VECTOR; i++) head.at[piece][start + i] = own.at[i];
        }
    }
    return head;
}

template <int SIZE> DEVICE void normalise_head(Head<width_of(SIZE)>& head, const HeadNorm& norm) {
    float squares = 0;
    head.for_each([&](float value, int) { squares += value * value; });
    const float factor = norm.factor(squares, SIZE);
    head.for_each_with(load_head<SIZE>(norm.gains, norm.applies), [&](float& value, float gain) {
        if (norm.applies) value = value * factor * gain;
    });
}

// Applies the Hadamard transform that `flowrig_quant::cache::rotate` defines. It is its own inverse.
template <int WIDTH> DEVICE void apply_hadamard(Head<WIDTH>& head) {
    constexpr int BLOCK = WIDTH & -WIDTH;
    auto butterfly = [](float& low, float& high) {
        const float sum = low + high;
        high = low - high;
        low = sum;
    };
    UNROLL for (int piece = 0; piece < head.PIECES; piece++) {
        UNROLL for (int step = 1; step < 8; step *= 2) {
            UNROLL for (int i = 0; i < 8; i++) if (!(i & step)) butterfly(head.at[piece][i], head.at[piece][i | step]);
        }
    }
    UNROLL for (int step = 1; step < lesser(BLOCK / 8, HEAD_LANES); step *= 2) {
        head.for_each([&](float& value, int) {
            const float other = shuffle_xor(value, step);
            value = head_lane() & step ? other - value : value + other;
        });
    }
    UNROLL for (int step = 1; step < BLOCK / (8 * HEAD_LANES); step *= 2) {
        UNROLL for (int piece = 0; piece < head.PIECES; piece++) {
            if (piece & step) continue;
            UNROLL for (int i = 0; i < 8; i++) butterfly(head.at[piece][i], head.at[piece | step][i]);
        }
    }
    head.for_each([](float& value, int) { value *= 1 / sqrtf((float)BLOCK); });
}

// Rounds a head to 16 bits. What is too large saturates, and what is not finite becomes NaN.
template <int WIDTH> DEVICE EncodedHead<WIDTH> round_head(Head<WIDTH> head) {
    const float largest = ELEMENT == BF16 ? float_of(0x7F7F0000u) : 65504.0f;
    head.for_each([&](float& value, int) { value = fmaf(value, 0.0f, fmaxf(fminf(value, largest), -largest)); });
    EncodedHead<WIDTH> encoded = {};
    UNROLL for (int piece = 0; piece < head.PIECES; piece++) {
        UNROLL for (int i = 0; i < 4; i++) {
            encoded.pieces[piece].at[i] = pack_pair<ELEMENT>(head.at[piece][2 * i], head.at[piece][2 * i + 1]);
        }
    }
    return encoded;
}

constexpr int LARGEST_CODE = (1 << CACHE_BITS) - 1;

// Quantizes a rotated head as `flowrig_quant::cache::Head::encode` does. Codes of four bits lie so that a shift and a
// mask give two neighbours in the halves of a word.
template <int WIDTH> DEVICE EncodedHead<WIDTH> quantize_head(Head<WIDTH> head) {
    float least = infinity();
    float greatest = -infinity();
    head.for_each([&](float value, int channel) {
        least = channel < WIDTH ? fminf(least, value) : least;
        greatest = channel < WIDTH ? fmaxf(greatest, value) : greatest;
    });
    least = reduce_lanes<HEAD_LANES>(least, [](float a, float b) { return fminf(a, b); });
    greatest = reduce_lanes<HEAD_LANES>(greatest, [](float a, float b) { return fmaxf(a, b); });
    const float size = (greatest - least) / LARGEST_CODE;
    const float per_unit = is_finite(size) && size >= float_of(0x00800000u) ? 1 / size : 0;

    EncodedHead<WIDTH> encoded = {};
    float places = 0;
    float codes = 0;
    float squares = 0;
    float products = 0;
    UNROLL for (int piece = 0; piece < head.PIECES; piece++) {
        UNROLL for (int i = 0; i < 8; i++) {
            const float place = channel_of(piece) < WIDTH ? (head.at[piece][i] - least) * per_unit : 0;
            const u32 code = round_to_int(place);
            if constexpr (CACHE_BITS == 8) encoded.pieces[piece].at[i / 4] |= code << i % 4 * 8;
            else encoded.pieces[piece].at[0] |= code << (i % 2 * 16 + i / 2 * 4);
            places += place;
            codes += code;
            squares += place * place;
            products += place * code;
        }
    }
    auto mean = [](float sum) { return sum_lanes<HEAD_LANES>(sum) / WIDTH; };
    const float place = mean(places);
    const float code = mean(codes);
    const float variance = mean(squares) - place * place;
    const float covariance = mean(products) - place * code;
    const float scale = covariance > 0 ? size * variance / covariance : 0;
    encoded.grid = pack_pair<F16>(scale, least + place * size - code * scale);
    return encoded;
}

// Says whether the tensor cores would see only finite numbers in this head.
template <int WIDTH> DEVICE bool is_finite(const EncodedHead<WIDTH>& head) {
    if constexpr (IS_QUANTIZED) {
        const Floats2 grid = unpack_pair<F16>(head.grid);
        return fabsf(fmaf(grid.at[0], (float)LARGEST_CODE, grid.at[1])) <= 65504.0f;
    } else {
        float zero = 0;
        for (const Words4& piece : head.pieces) {
            UNROLL for (int i = 0; i < 4; i++) {
                const Floats2 pair = unpack_pair<ELEMENT>(piece.at[i]);
                zero = fmaf(pair.at[0], 0.0f, fmaf(pair.at[1], 0.0f, zero));
            }
        }
        return (lanes_where(!is_finite(zero)) >> (lane_index() & HEAD_LANES) & 0xFFFF) == 0;
    }
}

// Writes a head in 16 bits with its channels in order.
template <int WIDTH> DEVICE void write_in_order(u16* to, const EncodedHead<WIDTH>& head) {
    UNROLL for (int piece = 0; piece < Head<WIDTH>::PIECES; piece++) {
        if (channel_of(piece) < WIDTH) *(Words4*)(to + channel_of(piece)) = head.pieces[piece];
    }
}

template <int WIDTH> DEVICE void write_to_part(u8* part, int position_in_slab, const EncodedHead<WIDTH>& head) {
    UNROLL for (int piece = 0; piece < Head<WIDTH>::PIECES; piece++) {
        if (channel_of(piece) >= WIDTH) continue;
        u8* to = part + piece_index(WIDTH, position_in_slab, channel_of(piece)) * PIECE_BYTES;
        const Words4& words = head.pieces[piece];
        if constexpr (CACHE_BITS == 16) *(Words4*)to = words;
        else if constexpr (CACHE_BITS == 8) *(Words2*)to = {{words.at[0], words.at[1]}};
        else *(u32*)to = words.at[0];
    }
    if (IS_QUANTIZED && head_lane() == 0) ((u32*)(part + code_bytes(WIDTH)))[position_in_slab] = head.grid;
}

// Returns a head as it is cached, which is with the Hadamard transform if it is quantized.
template <int WIDTH> DEVICE Head<WIDTH> read_from_part(const u8* part, int position_in_slab) {
    const u32* grids = (const u32*)(part + code_bytes(WIDTH));
    const Floats2 grid = unpack_pair<F16>(IS_QUANTIZED ? grids[position_in_slab] : 0);
    Head<WIDTH> head = {};
    UNROLL for (int piece = 0; piece < head.PIECES; piece++) {
        if (channel_of(piece) >= WIDTH) continue;
        const u8* from = part + piece_index(WIDTH, position_in_slab, channel_of(piece)) * PIECE_BYTES;
        // A grid with the scale one and no minimum gives the codes themselves, which are then scaled without rounding.
        const Words4 pairs = IS_QUANTIZED ? widen_piece(from, 0x3C00u) : *(const Words4*)from;
        UNROLL for (int i = 0; i < 8; i++) {
            const float value = unpack_pair<ELEMENT>(pairs.at[i / 2]).at[i % 2];
            head.at[piece][i] = IS_QUANTIZED ? fmaf(value, grid.at[0], grid.at[1]) : value;
        }
    }
    return head;
}
