// Compares the emulation's layouts with those of CuTe, and prints how many places it has compared.
#include <cstdio>
#include <cstdlib>

// A descriptor's address is set below, since CuTe can convert a pointer only on a GPU.
#include <cute/arch/util.hpp>
#define cast_smem_ptr_to_uint(pointer) 0u
#include <cute/tensor_impl.hpp>

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm89.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "layouts.h"

using namespace cute;
using GMMA::Major;

static int compared = 0;

static void expect(const char* what, long own, long of_cute) {
    compared++;
    if (own == of_cute) return;
    printf("%s: the emulation has %ld where CuTe has %ld\n", what, own, of_cute);
    exit(1);
}

// CuTe maps a thread and one of its values to a place in a column-major matrix. Each warp has 16 rows of it.
template <typename Traits, int PER_WORD> void compare_a_and_sums() {
    int rows = get<0>(typename Traits::Shape_MNK{});
    int columns = get<1>(typename Traits::Shape_MNK{});
    for (int thread = 0; thread < 2 * rows; thread++) {
        int first_row = thread / 32 * 16;
        for (int value = 0; value < 4 * PER_WORD; value++) {
            layouts::Place place = layouts::of_a(thread % 32, value / PER_WORD);
            int k = place.column * PER_WORD + value % PER_WORD;
            expect("A", first_row + place.row + k * rows, typename Traits::ALayout{}(thread, value));
        }
        for (int value = 0; value < columns / 2; value++) {
            layouts::Place place = layouts::of_sum(thread % 32, value);
            expect("sums", first_row + place.row + place.column * rows, typename Traits::CLayout{}(thread, value));
        }
    }
}

template <typename Traits, int PER_WORD> void compare_mma() {
    compare_a_and_sums<Traits, PER_WORD>();
    for (int lane = 0; lane < 32; lane++) {
        for (int value = 0; value < 2 * PER_WORD; value++) {
            layouts::Place place = layouts::of_b(lane, value / PER_WORD);
            int k = place.row * PER_WORD + value % PER_WORD;
            expect("B", place.column + k * 8, typename Traits::BLayout{}(lane, value));
        }
    }
}

// CuTe maps a lane and one of its bits to a number, for the rows that are read and for the registers alike.
template <typename Traits> void compare_ldmatrix(bool transposes) {
    for (int lane = 0; lane < 32; lane++) {
        for (int value = 0; value < 8; value++) {
            layouts::Place place = layouts::of_loaded(lane, value / 2, value % 2, transposes);
            int read = typename Traits::SrcLayout{}(place.row, place.column * 16);
            expect("ldmatrix", read, typename Traits::DstLayout{}(lane, value * 16));
        }
    }
}

// Lets CuTe lay out a tile and describe each instruction's part of it, and follows that descriptor to each element.
template <Major MAJOR, typename Element, typename Atom> void compare_descriptors(Atom atom) {
    constexpr int COLUMNS = 128;
    constexpr int DEPTH = 32 / sizeof(Element);
    constexpr int STEPS = 8;
    alignas(1024) static Element memory[COLUMNS * DEPTH * STEPS];
    auto tile = make_tensor(make_smem_ptr(memory), tile_to_shape(atom, Shape<Int<COLUMNS>, Int<DEPTH * STEPS>>{}));
    auto address_of = [](const Element* element) { return (const char*)element - (const char*)memory; };
    for (int step = 0; step < STEPS; step++) {
        auto part = local_tile(tile, Shape<Int<COLUMNS>, Int<DEPTH>>{}, make_coord(0, step));
        GmmaDescriptor bits = GMMA::make_gmma_desc<MAJOR>(part);
        bits.bitfield.start_address_ = address_of(&part(0, 0)) >> 4;
        layouts::Descriptor descriptor(bits.desc_);
        for (int column = 0; column < COLUMNS; column++) {
            for (int k = 0; k < DEPTH; k++) {
                int byte = k * sizeof(Element);
                long own = MAJOR == Major::K ? descriptor.piece_of_column(column, byte / 16) + byte % 16
                                             : descriptor.piece_of_row(k, column / 8) + column % 8 * 2;
                expect(MAJOR == Major::K ? "a K-major B" : "a transposed B", own, address_of(&part(column, k)));
            }
        }
    }
}

int main() {
    compare_mma<MMA_Traits<SM80_16x8x16_F32BF16BF16F32_TN>, 2>();
    compare_mma<MMA_Traits<SM80_16x8x16_F32F16F16F32_TN>, 2>();
    compare_mma<MMA_Traits<SM80_16x8x32_S32S8S8S32_TN>, 4>();
    compare_mma<MMA_Traits<SM89_16x8x32_F32E4M3E4M3F32_TN>, 4>();
    compare_a_and_sums<MMA_Traits<SM90_64x256x16_F32BF16BF16_RS<Major::K, Major::K>>, 2>();
    compare_a_and_sums<MMA_Traits<SM90_64x32x16_F32F16F16_RS<Major::K, Major::MN>>, 2>();
    compare_a_and_sums<MMA_Traits<SM90_64x96x32_S32S8S8_RS_TN>, 4>();
    compare_a_and_sums<MMA_Traits<SM90_64x8x32_F32E4M3E4M3_RS_TN<>>, 4>();
    compare_a_and_sums<MMA_Traits<SM90_64x128x32_F32E4M3E4M3_RS_TN<>>, 4>();
    compare_ldmatrix<Copy_Traits<SM75_U32x4_LDSM_N>>(false);
    compare_ldmatrix<Copy_Traits<SM75_U16x8_LDSM_T>>(true);
    compare_descriptors<Major::K, int8_t>(GMMA::Layout_K_SW128_Atom<int8_t>{});
    compare_descriptors<Major::K, float_e4m3_t>(GMMA::Layout_K_SW128_Atom<float_e4m3_t>{});
    compare_descriptors<Major::K, half_t>(GMMA::Layout_K_SW128_Atom<half_t>{});
    compare_descriptors<Major::K, half_t>(GMMA::Layout_K_SW64_Atom<half_t>{});
    compare_descriptors<Major::K, half_t>(GMMA::Layout_K_INTER_Atom<half_t>{});
    compare_descriptors<Major::MN, half_t>(GMMA::Layout_MN_SW128_Atom<half_t>{});
    compare_descriptors<Major::MN, half_t>(GMMA::Layout_MN_SW64_Atom<half_t>{});
    compare_descriptors<Major::MN, half_t>(GMMA::Layout_MN_INTER_Atom<half_t>{});
    printf("%d places agree\n", compared);
}
