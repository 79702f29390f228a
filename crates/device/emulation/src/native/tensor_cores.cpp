// The instructions ldmatrix, mma and wgmma. Both products go through one function, so a sum has the same bits whichever
// of them computes it, and at whatever place. The exception is FP8, of whose sums wgmma keeps fewer bits, as on Hopper.
#include <algorithm>

#include "layouts.h"
#include "machine.h"

using EightFloats = float __attribute__((vector_size(32), aligned(4)));
using EightInts = int __attribute__((vector_size(32), aligned(4)));
using EightHalves = short __attribute__((vector_size(16), aligned(4)));
using SixteenHalves = short __attribute__((vector_size(32), aligned(4)));

// Reads the 16 bytes at an offset for the whole warp.
static const u8* read_piece(u32 offset) {
    check_shared(offset, 16, Use::READ, SEVERAL_LANES);
    record_shared(offset, 16, Access{lane->warp->now, 0, (u8)lane->warp->index, Use::READ, SEVERAL_LANES});
    return cta->shared + offset;
}

template <bool TRANSPOSES> static Words4 load_four_matrices(const void* shared_row) {
    lane->words[4] = shared_offset(shared_row, 16, 16);
    if (gather(TRANSPOSES ? "load_matrices_transposed" : "load_matrices")) {
        Warp& warp = *lane->warp;
        const u16* rows[32];
        for (int index = 0; index < 32; index++) rows[index] = (const u16*)read_piece(warp.lanes[index].words[4]);
        warp.seen.at[warp.index] = ++warp.now;
        for (int each = 0; each < 32; each++) {
#pragma GCC unroll 4
            for (int index = 0; index < 4; index++) {
                layouts::Place low = layouts::of_loaded(each, index, 0, TRANSPOSES);
                layouts::Place high = layouts::of_loaded(each, index, 1, TRANSPOSES);
                warp.lanes[each].words[index] = rows[low.row][low.column] | (u32)rows[high.row][high.column] << 16;
            }
        }
    }
    return {lane->words[0], lane->words[1], lane->words[2], lane->words[3]};
}

Words4 load_matrices(const void* shared_row) { return load_four_matrices<false>(shared_row); }
Words4 load_matrices_transposed(const void* shared_row) { return load_four_matrices<true>(shared_row); }

// Returns the first or the second 16-bit float of each of eight words.
static EightFloats widen(Element element, const u32* words, int half) {
    EightInts pairs = *(const EightInts*)words;
    if (element == BF16) return (EightFloats)(half ? pairs & ~0xFFFF : pairs << 16);
    return __builtin_ia32_vcvtph2ps256(__builtin_convertvector(half ? pairs >> 16 : pairs, EightHalves));
}

// Returns one of the four E4M3 numbers of each of eight words. Its bits are read as an f16, whose bias is larger by 8.
static EightFloats widen_fp8(const u32* words, int byte) {
    EightInts codes = *(const EightInts*)words >> 8 * byte;
    EightInts halves = (codes & 0x80) << 8 | (codes & 0x7F) << 7 | (((codes & 0x7F) == 0x7F) & 0x7E00);
    return __builtin_ia32_vcvtph2ps256(__builtin_convertvector(halves, EightHalves)) * 256.0f;
}

// This is `multiply` for floats, of which `widen_word(words, index)` takes one from each of eight words.
template <int PER_WORD, typename Widen>
INLINE void multiply_floats(const u32 (&a)[16][8], const u32 (&b)[8][8], u32* sums, int stride, Widen widen_word) {
    EightFloats right[8 * PER_WORD];
    for (int k = 0; k < 8 * PER_WORD; k++) right[k] = widen_word(b[k / PER_WORD], k % PER_WORD);
    for (int row = 0; row < 16; row++) {
        EightFloats left[PER_WORD];
        for (int index = 0; index < PER_WORD; index++) left[index] = widen_word(a[row], index);
        EightFloats products = {};
#pragma GCC unroll 32
        for (int k = 0; k < 8 * PER_WORD; k++) products += left[k % PER_WORD][k / PER_WORD] * right[k];
        *(EightFloats*)(sums + row * stride) += products;
    }
}

// Adds the product of 16 rows of A and 8 columns of B to `sums`, whose rows are `stride` apart. `b[word][column]` is a
// word of a column. An instruction's products are summed first, and then added to the sum.
static void multiply(Element element, const u32 (&a)[16][8], const u32 (&b)[8][8], u32* sums, int stride) {
    if (element == INT8) {
        // Each word is split into its even and its odd bytes, as pairs of 16-bit integers.
        auto even = [](EightInts words) { return (SixteenHalves)words << 8 >> 8; };
        auto odd = [](EightInts words) { return (SixteenHalves)words >> 8; };
        for (int row = 0; row < 16; row++) {
            EightInts& sum = *(EightInts*)(sums + row * stride);
            for (int word = 0; word < 8; word++) {
                EightInts left = EightInts{} + (int)a[row][word];
                EightInts right = *(const EightInts*)b[word];
                sum += __builtin_ia32_pmaddwd256(even(left), even(right));
                sum += __builtin_ia32_pmaddwd256(odd(left), odd(right));
            }
        }
        return;
    }
    if (element == FP8) return multiply_floats<4>(a, b, sums, stride, widen_fp8);
    multiply_floats<2>(a, b, sums, stride, [&](const u32* words, int half) { return widen(element, words, half); });
}

static void collect_a(const Warp& warp, u32 (&a)[16][8]) {
    for (int each = 0; each < 32; each++) {
#pragma GCC unroll 4
        for (int index = 0; index < 4; index++) {
            layouts::Place place = layouts::of_a(each, index);
            a[place.row][place.column] = warp.lanes[each].words[index];
        }
    }
}

// Calls `visit` with each of a warp's registers of sums, and with its place among 16 rows of `columns`.
template <typename Visit> INLINE void for_sums(u32* const* registers, int columns, Visit visit) {
    for (int each = 0; each < 32; each++) {
#pragma GCC unroll 4
        for (int index = 0; index < columns / 2; index++) {
            layouts::Place place = layouts::of_sum(each, index);
            visit(registers[each][index], place.row * columns + place.column);
        }
    }
}

template <Element ELEMENT> void mma(Sum<ELEMENT>* sums, const Words4& a_words, u32 b0, u32 b1) {
    memcpy(lane->words, &a_words, sizeof a_words);
    lane->words[4] = b0;
    lane->words[5] = b1;
    lane->pointer = sums;
    if (!gather("mma")) return;
    u32 a[16][8], b[8][8], tile[16 * 8];
    u32* registers[32];
    collect_a(*lane->warp, a);
    for (int each = 0; each < 32; each++) {
        const Lane& other = lane->warp->lanes[each];
        registers[each] = (u32*)other.pointer;
        for (int index = 0; index < 2; index++) {
            layouts::Place place = layouts::of_b(each, index);
            b[place.row][place.column] = other.words[4 + index];
        }
    }
    for_sums(registers, 8, [&](u32& sum, int place) { tile[place] = sum; });
    multiply(ELEMENT, a, b, tile, 8);
    for_sums(registers, 8, [&](u32& sum, int place) { sum = tile[place]; });
}
template void mma<BF16>(float*, const Words4&, u32, u32);
template void mma<F16>(float*, const Words4&, u32, u32);
template void mma<FP8>(float*, const Words4&, u32, u32);
template void mma<INT8>(int*, const Words4&, u32, u32);

// ---- A wgmma checks its B when it starts, but reads it and writes its sums only when it is waited for.

// This is NaN as a float, and far from any true sum as an integer.
constexpr u32 POISONED_SUM = 0x7FC0DEAD;
// A sum of FP8 keeps 14 significant bits, which is what DeepSeek-V3's report found on Hopper.
constexpr u32 FP8_SUM_MASK = ~0x3FFu;

// Returns the offset in shared memory of one of the 16 pieces that make up eight columns of B.
static u32 piece_of_b(const PendingProduct& product, int first_column, int piece) {
    layouts::Descriptor b(product.b);
    u32 address = product.transposes_b ? b.piece_of_row(piece, first_column / 8)
                                       : b.piece_of_column(first_column + piece / 2, piece % 2);
    return shared_offset(cta->shared + address - FIRST_SHARED_ADDRESS, 16, 16);
}

// Returns the held sums that start at these registers of the first lane, or null.
static HeldSums* find_held(Warp& warp, const u32* sums, int columns) {
    for (HeldSums& held : warp.held) {
        if (sums + columns / 2 <= held.registers[0] || held.registers[0] + held.columns / 2 <= sums) continue;
        if (held.registers[0] != sums) fault("two warpgroup_mma of different shapes add to the same sums at once");
        return &held;
    }
    return nullptr;
}

static void hold_sums(Warp& warp, int columns) {
    HeldSums* held = find_held(warp, (u32*)warp.lanes[0].pointer, columns);
    if (!held) {
        held = &warp.held.emplace_back(HeldSums{{}, columns, 0, std::vector<u32>(16 * columns)});
        for (int each = 0; each < 32; each++) held->registers[each] = (u32*)warp.lanes[each].pointer;
        for_sums(held->registers, columns, [&](u32& sum, int place) {
            held->values[place] = sum;
            sum = POISONED_SUM;
        });
    }
    if (held->columns != columns) fault("two warpgroup_mma of different shapes add to the same sums at once");
    held->users++;
}

void start_warpgroup_mma(Element element, int columns, bool transposes_b, bool adds, void* sums, const Words4& a,
                         u64 b) {
    memcpy(lane->words, &a, sizeof a);
    memcpy(lane->words + 4, &b, sizeof b);
    lane->pointer = sums;
    if (!gather("warpgroup_mma")) return;
    Warp& warp = *lane->warp;
    if (!warp.has_fenced) fault("this warpgroup_mma comes before any warpgroup_fence");
    if (layouts::Descriptor(b).base_offset != 0) fault("a descriptor's base offset is not emulated");
    for (const Lane& other : warp.lanes) {
        if (memcmp(other.words + 4, &b, sizeof b) != 0) fault("the lanes of a warp have different descriptors");
    }
    PendingProduct product = {element, transposes_b, adds, {}, b, (u32*)warp.lanes[0].pointer, warp.committed_groups};
    collect_a(warp, product.a);
    for (int column = 0; column < columns; column += 8) {
        for (int piece = 0; piece < 16; piece++) {
            u32 offset = piece_of_b(product, column, piece);
            check_shared(offset, 16, Use::READ, SEVERAL_LANES);
            const Access& write = cta->histories[offset / 16].write;
            if (write.use == Use::STORE && write.time >= cta->fenced.at[write.warp]) {
                fault("warpgroup_mma reads what warp %d wrote at %u without fence_async_proxy", write.warp, offset);
            }
        }
    }
    hold_sums(warp, columns);
    warp.products.push_back(product);
    warp.started_products++;
}

static void finish_product(Warp& warp, const PendingProduct& product) {
    HeldSums& held = *find_held(warp, product.sums, 8);
    if (!product.adds) std::fill(held.values.begin(), held.values.end(), 0);
    for (int column = 0; column < held.columns; column += 8) {
        u32 b[8][8];
        for (int piece = 0; piece < 16; piece++) {
            const u8* bytes = read_piece(piece_of_b(product, column, piece));
            if (product.transposes_b) {
                for (int at = 0; at < 8; at++) ((u16*)&b[piece / 2][at])[piece % 2] = ((const u16*)bytes)[at];
            } else {
                for (int at = 0; at < 4; at++) b[piece % 2 * 4 + at][piece / 2] = ((const u32*)bytes)[at];
            }
        }
        multiply(product.element, product.a, b, &held.values[column], held.columns);
    }
    if (product.element == FP8) {
        for (u32& sum : held.values) sum &= FP8_SUM_MASK;
    }
    if (--held.users > 0) return;
    for_sums(held.registers, held.columns, [&](u32& sum, int place) {
        if (sum != POISONED_SUM) fault("a sum was written before its warpgroup_mma had been waited for");
        sum = held.values[place];
    });
    warp.held.erase(warp.held.begin() + (&held - warp.held.data()));
}

void warpgroup_fence() {
    if (gather("warpgroup_fence")) lane->warp->has_fenced = true;
}

void warpgroup_commit() {
    if (gather("warpgroup_commit")) lane->warp->committed_groups++;
}

void warpgroup_wait_but(int pending) {
    if (!gather("warpgroup_wait")) return;
    Warp& warp = *lane->warp;
    auto product = warp.products.begin();
    while (product != warp.products.end() && product->group < warp.committed_groups - pending) {
        finish_product(warp, *product++);
    }
    warp.products.erase(warp.products.begin(), product);
    warp.seen.at[warp.index] = ++warp.now;
}
