// The arguments of the product kernel, and how it divides its work. product.cu has the overview.
#pragma once
#include "operand.cuh"
#include "weights.cuh"

// Some consecutive rows of the operand, which all go to one expert.
struct alignas(16) TokenTile {
    int expert;
    int first_row;
    int rows;
    int unused;
};

struct Arguments {
    Layer layer;
    // This is null for a dense layer. For experts, the first entry has the number of those that follow.
    const TokenTile* token_tiles;
    Operand input;
    Operand encoded_output;
    float* output;
    int output_stride;
    // For experts, this is the mean number of rows of each.
    int rows;
    // The slope and the limit of a clamped gate, or the cap.
    float activation[2];
};

constexpr int TILE_STRIPS = STRIP_WARPS * WARP_STRIPS;
constexpr int CONSUMER_WARPS = STRIP_WARPS * SPLIT_WARPS;
// One warp after those copies. In the largest tiles three idle ones complete its warpgroup, which gives up its
// registers.
constexpr bool MOVES_REGISTERS = WARPS > CONSUMER_WARPS + 1;
static_assert(!MOVES_REGISTERS || (CONSUMER_WARPS == 8 && WARPS == 12), "registers move among three warpgroups");

// Widening takes so many instructions that a few rows need more warps than the layer has strips. Sums over groups are
// therefore split: runs of two slices go to SPLITS partial sums in turn, which are then added in order. A tile either
// has a warp for each of these, or makes a *pass* over the slices for each.
constexpr int RUN_SLICES = lesser(2, STAGE_SLICES);
constexpr int PASSES = SPLITS / SPLIT_WARPS;
static_assert(SPLITS == 1 || (PASSES == 1 ? STAGE_SLICES % (2 * SPLITS) == 0 : STAGE_SLICES == 2 && SPLIT_WARPS == 1),
              "the runs of a stage must go to the partial sums in turn");

// A lane has four sums for each eight tokens of each of its strips.
constexpr int TOKEN_GROUPS = divide_up(TOKENS, 8);
constexpr int STRIP_SUMS = 4 * TOKEN_GROUPS;
using Sums = Sum<ELEMENT>[WARP_STRIPS][STRIP_SUMS];

// The operands come first, since a warpgroup's swizzle counts from an address that 1,024 divides.
struct Shared {
    u8 operands[STAGES][STAGE_SLICES][TOKENS * SLICE_BYTES];
    u8 weights[STAGES][TILE_STRIPS][STAGE_SLICES * MAX_PIECE_BYTES];
#if HAS_BLOCK_SCALES
    float block_scales[STAGES][STAGE_SLICES][TOKENS];
#endif
    u64 is_full[STAGES];
    u64 is_empty[STAGES];
#if SPLIT_WARPS > 1
    float partial_sums[SPLIT_WARPS - 1][TILE_STRIPS][STRIP_SUMS][32];
#endif
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host and the kernel disagree about the shared memory");

// The place in the ring of stages, and the parity of the number of times that it has gone round.
struct Cursor {
    int stage = 0;
    u32 parity = 0;

    METHOD void advance() {
        if (++stage < STAGES) return;
        stage = 0;
        parity ^= 1;
    }
};

struct Tile {
    TokenTile tokens;
    int first_strip;
};

// Numbers the tiles so that those which run at the same time share their weights and their operands in the L2 cache: a
// *band* of token tiles goes through all the weights before the next band starts.
struct Tiles {
    static constexpr int BAND = 8;
    const Arguments& arguments;
    int token_tiles;
    int weight_tiles;

    METHOD Tiles(const Arguments& arguments)
        : arguments(arguments),
          token_tiles(arguments.token_tiles ? arguments.token_tiles[0].expert : divide_up(arguments.rows, TOKENS)),
          weight_tiles(divide_up(arguments.layer.strips, TILE_STRIPS)) {}

    METHOD int count() const { return token_tiles * weight_tiles; }

    METHOD Tile at(u32 index) const {
        int band_start = index / (BAND * weight_tiles) * BAND;
        u32 within = index - band_start * weight_tiles;
        u32 width = lesser(+BAND, token_tiles - band_start);
        int token_tile = band_start + within % width;
        int first_row = token_tile * TOKENS;
        TokenTile dense = {0, first_row, lesser(TOKENS, arguments.rows - first_row), 0};
        int first_strip = within / width * TILE_STRIPS;
        return {arguments.token_tiles ? arguments.token_tiles[1 + token_tile] : dense, first_strip};
    }
};
