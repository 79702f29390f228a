// Multiplies each head of some rows by its own weight rows.
//
// A warp holds one whole strip of weights in registers, which it loads while earlier kernels run, and passes over the
// CTA's rows in tiles. A sum takes its terms in one order from first to last. The host defines INPUTS.
#include "operand.cuh"
#include "weights.cuh"

struct Arguments {
    Layer layer;
    const float* input;
    // If this is null, the result goes to `operand`.
    float* output;
    Operand operand;
    int input_stride;
    int output_stride;
    int rows;
    int cta_rows;
    int heads;
    // A head's strips are shared by so many CTAs.
    int head_ctas;
    int passed;
    // This counts those of one head.
    int outputs;
};

constexpr int INPUT_STEPS = divide_up(INPUTS, 16);
constexpr int TILE_ROWS = 16;
constexpr int WARP_ROWS = TILE_ROWS / WARPS;
constexpr int LANE_INPUTS = divide_up(INPUTS, 32);

// The padding avoids bank conflicts.
struct Tile {
    alignas(16) u16 inputs[TILE_ROWS][32 * LANE_INPUTS + 8];
    float scales[TILE_ROWS];
};
static_assert(sizeof(Tile) <= SHARED_BYTES, "the host has reserved too little");

DEVICE Tile& tile() { return *(Tile*)shared_memory(); }

DEVICE const float* input_of(const Arguments& arguments, int row, int head) {
    return arguments.input + (u64)row * arguments.input_stride + head * (arguments.passed + INPUTS);
}

DEVICE void write(const Arguments& arguments, int row, int head, int channel, float value) {
    const int column = head * (arguments.passed + arguments.outputs) + channel;
    if (arguments.output) arguments.output[(u64)row * arguments.output_stride + column] = value;
    else *(u16*)arguments.operand.at(row, 2 * column) = (u16)pack_pair<BF16>(value, 0.0f);
}

// A warp's rows of a tile, on their way from global to shared memory.
struct Inputs {
    float values[WARP_ROWS][LANE_INPUTS];

    METHOD void load(const Arguments& arguments, int first_row, int end, int head) {
        UNROLL for (int own = 0; own < WARP_ROWS; own++) {
            const float* input = input_of(arguments, first_row + own, head) + arguments.passed + lane_index();
            UNROLL for (int i = 0; i < LANE_INPUTS; i++) {
                values[own][i] = first_row + own < end && 32 * i + lane_index() < INPUTS ? input[32 * i] : 0.0f;
            }
        }
    }

    METHOD void round(int first_in_tile) const {
        UNROLL for (int own = 0; own < WARP_ROWS; own++) {
            u32 peak = 0;
            UNROLL for (int i = 0; i < LANE_INPUTS; i++) peak = greater(peak, bits_of(fabsf(values[own][i])));
            const RowScale scale = ELEMENT == F16 ? scale_for_f16(max_of_warp(peak)) : RowScale{1.0f, 1.0f};
            u16* to = tile().inputs[first_in_tile + own] + lane_index();
            UNROLL for (int i = 0; i < LANE_INPUTS; i++) {
                to[32 * i] = (u16)pack_pair<ELEMENT>(values[own][i] * scale.factor, 0.0f);
            }
            if (lane_index() == 0) tile().scales[first_in_tile + own] = scale.scale;
        }
    }
};

KERNEL(project_heads, 1) {
    release_next_kernel();
    const int warp = warp_index();
    const int part = cta_index() % arguments.head_ctas;
    const int head = cta_index() / arguments.head_ctas % arguments.heads;
    const int start = cta_index() / arguments.head_ctas / arguments.heads * arguments.cta_rows;
    const int end = lesser(start + arguments.cta_rows, arguments.rows);
    // A strip may have weight rows of several heads, and is then multiplied for each.
    const int first_output = head * arguments.outputs;
    const int own_strip = first_output / 16 + part * WARPS + warp;
    const bool has_strip = 16 * own_strip < first_output + arguments.outputs;
    const u64 strip = has_strip ? own_strip : 0;
    const Words4* fragments = (const Words4*)(arguments.layer.weights + strip * arguments.layer.strip_bytes);
    Words4 weights[INPUT_STEPS];
    UNROLL for (int step = 0; step < INPUT_STEPS; step++) weights[step] = fragments[32 * step + lane_index()];
    const RowFactors factors = arguments.layer.factors[8 * strip + lane_index() / 4];
    await_earlier_kernels();

    Inputs inputs;
    inputs.load(arguments, start + warp * WARP_ROWS, end, head);
    for (int first = start; first < end; first += TILE_ROWS) {
        inputs.round(warp * WARP_ROWS);
        sync_cta();
        inputs.load(arguments, first + TILE_ROWS + warp * WARP_ROWS, end, head);
        if (has_strip) {
            float sums[8] = {};
            const u16* own = tile().inputs[lane_index() / 16 * 8 + lane_index() % 8] + (lane_index() & 8);
            UNROLL for (int step = 0; step < INPUT_STEPS; step++) {
                const Words4 b = load_matrices(own + 16 * step);
                mma<ELEMENT>(sums, weights[step], b.at[0], b.at[1]);
                mma<ELEMENT>(sums + 4, weights[step], b.at[2], b.at[3]);
            }
            UNROLL for (int i = 0; i < 8; i++) {
                const int row = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
                const u32 output = 16 * own_strip + lane_index() / 4 * 2 + i / 2 % 2 - first_output;
                if (first + row >= end || output >= (u32)arguments.outputs) continue;
                const float sum = sums[i] * factors.scales[i / 2 % 2] * tile().scales[row];
                write(arguments, first + row, head, arguments.passed + output, sum);
            }
        }
        sync_cta();
    }

    // The CTAs of a head take turns at the rows of its passed channels.
    for (int row = start + part * WARPS + warp; row < end; row += arguments.head_ctas * WARPS) {
        for (int channel = lane_index(); channel < arguments.passed; channel += 32) {
            write(arguments, row, head, channel, input_of(arguments, row, head)[channel]);
        }
    }
}
