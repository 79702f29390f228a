// The recurrence, on some columns of a head's state in a warp's registers.
//
// Eight lanes share a column. Each sums its own rows in order, and then they add up their sums in a fixed tree. A
// column's bits therefore depend neither on the kernel nor on the number of columns that a lane has.
#pragma once
#include "scan.cuh"

constexpr int COLUMN_LANES = 8;
// Keys are padded with zeros to this width.
constexpr int KEY_WIDTH = divide_up(KEY_SIZE, 4 * COLUMN_LANES) * 4 * COLUMN_LANES;
constexpr int LANE_ROWS = KEY_WIDTH / COLUMN_LANES;

// Returns the lane's number among those that share its columns. Four neighbouring lanes have the same rows, which
// halves the time that a warp takes to load a key.
DEVICE int share_index() { return lane_index() / 4; }
// A lane's rows come in fours. This counts from its first, which is four times its share's index.
DEVICE constexpr int row_offset(int index) { return index / 4 * 4 * COLUMN_LANES + index % 4; }

struct alignas(8) Rates {
    float decay;
    // This weights what a token adds to the state. It is `dt` in Mamba-2.
    float beta;
};

// Turns a value head's `b` and `a` into its rates. Mamba-2 has only `a`.
struct RateSource {
    const float* first;
    float scale;
    float bias;
    float b;
    float a;

    METHOD RateSource(const Arguments& arguments, int head)
        : first(arguments.input + arguments.first_rate + head), scale(-expf(arguments.a_log[head])),
          bias(arguments.dt_bias[head]), b(), a() {}

    METHOD void load(const Arguments& arguments, int row) {
        b = first[(u64)row * arguments.input_stride];
        a = IS_MAMBA ? b : first[(u64)row * arguments.input_stride + arguments.key_heads * GROUP];
    }

    METHOD Rates rates() const {
        const float dt = fmaxf(a + bias, 0.0f) + log1pf(expf(-fabsf(a + bias)));
        const float exponent = scale * dt;
        // The error of a decay near one adds up over many tokens, so it is rounded only once.
        return {exponent > -0.5f ? 1.0f + expm1f(exponent) : expf(exponent), IS_MAMBA ? dt : exact_sigmoid(b)};
    }
};

// What the recurrence needs of some tokens, for `CTA_COLUMNS` columns of one head. It lies in shared memory.
template <int TOKENS, int CTA_COLUMNS> struct alignas(16) Stage {
    float queries[TOKENS][KEY_WIDTH];
    float keys[TOKENS][KEY_WIDTH];
    float values[TOKENS][CTA_COLUMNS];
    Rates rates[TOKENS];
};

// A lane's part of a state, which is `COUNT` neighbouring columns.
template <int COUNT> struct State {
    using Columns = Floats<COUNT>;
    static constexpr int WARP_COLUMNS = 32 / COLUMN_LANES * COUNT;

    Columns rows[LANE_ROWS];

    // Returns the lane's first column among those of its CTA.
    METHOD static int own_column() { return thread_index() / 32 * WARP_COLUMNS + lane_index() % 4 * COUNT; }

    // Calls `visit` with the index, the address and the size of each of the lane's rows in a slot, from `column` on.
    template <typename Visit>
    METHOD static void for_places(const Arguments& arguments, u32 slot, int head, int column, Visit visit) {
        const int first_row = 4 * share_index();
        const int first = (head * KEY_SIZE + first_row) * VALUE_SIZE + column;
        float* place = arguments.states + slot * arguments.slot_stride + first;
        // A constant size saves all checks.
        const int size = VALUE_SIZE % (WARPS * WARP_COLUMNS) == 0 ? COUNT : VALUE_SIZE - column;
        UNROLL for (int index = 0; index < LANE_ROWS; index++) {
            const bool exists = KEY_SIZE == KEY_WIDTH || first_row + row_offset(index) < KEY_SIZE;
            visit(index, place + row_offset(index) * VALUE_SIZE, exists ? size : 0);
        }
    }

    METHOD State(const Arguments& arguments, u32 slot, int head, int column) : rows{} {
        if (slot == NO_SLOT) return;
        for_places(arguments, slot, head, column, [&](int index, const float* place, int size) {
            rows[index] = load_within<COUNT>(place, 0, size);
        });
    }

    METHOD void save(const Arguments& arguments, u32 slot, int head, int column) const {
        for_places(arguments, slot, head, column, [&](int index, float* place, int size) {
            store_within(place, 0, size, rows[index]);
        });
    }

    // Calls `visit` with the index of each of the lane's rows, and that row's channel of a key or a query.
    template <typename Visit> METHOD static void for_channels(const float* head, Visit visit) {
        UNROLL for (int first = 0; first < LANE_ROWS; first += 4) {
            const Floats4 four = *(const Floats4*)(head + 4 * share_index() + row_offset(first));
            UNROLL for (int i = 0; i < 4; i++) visit(first + i, four.at[i]);
        }
    }

    // Returns the lane's *shares* of the columns' dot products with a key or a query.
    METHOD Columns multiply(const float* head) const {
        Columns shares = {};
        for_channels(head, [&](int index, float channel) {
            UNROLL for (int i = 0; i < COUNT; i++) shares.at[i] = fmaf(rows[index].at[i], channel, shares.at[i]);
        });
        return shares;
    }

    METHOD static Columns add(Columns shares) {
        UNROLL for (int bit = 1; bit < COLUMN_LANES; bit *= 2) {
            UNROLL for (int i = 0; i < COUNT; i++) shares.at[i] += shuffle_xor(shares.at[i], 4 * bit);
        }
        return shares;
    }

    // Does the additions of `add` for eight tokens, in a third of the shuffles. A lane gets the sums of only one token,
    // that of its share's index.
    METHOD static Columns add_eight(Columns (&shares)[COLUMN_LANES]) {
        UNROLL for (int level = 0; level < 3; level++) {
            const int bit = 1 << level;
            const bool keeps_later = share_index() & bit;
            UNROLL for (int token = 0; token < COLUMN_LANES; token += 2 * bit) {
                UNROLL for (int i = 0; i < COUNT; i++) {
                    const float earlier = shares[token].at[i];
                    const float later = shares[token + bit].at[i];
                    const float received = shuffle_xor(keeps_later ? earlier : later, 4 * bit);
                    shares[token].at[i] = (keeps_later ? later : earlier) + received;
                }
            }
        }
        return shares[0];
    }

    // Takes in a token of a stage, and returns the lane's shares of its results.
    template <typename Inputs> METHOD Columns advance(const Inputs& stage, int token) {
        const Rates rates = stage.rates[token];
        const Columns values = *(const Columns*)&stage.values[token][own_column()];
        // The decay is applied to the sums, so that the state's own can overlap with the shuffles.
        const Columns recalled = IS_MAMBA ? Columns{} : add(multiply(stage.keys[token]));
        for_channels(stage.keys[token], [&](int index, float key) {
            UNROLL for (int i = 0; i < COUNT; i++) {
                const float error = IS_MAMBA ? values.at[i] : fmaf(-rates.decay, recalled.at[i], values.at[i]);
                rows[index].at[i] = fmaf(key, rates.beta * error, rows[index].at[i] * rates.decay);
            }
        });
        return multiply(stage.queries[token]);
    }

    // Returns Mamba-2's results for a token of a stage before their gate, given the sums of the shares.
    template <typename Inputs>
    METHOD static Columns with_skip(Columns sums, float skip, const Inputs& stage, int token) {
        const Columns values = *(const Columns*)&stage.values[token][own_column()];
        UNROLL for (int i = 0; i < COUNT; i++) sums.at[i] = fmaf(skip, values.at[i], sums.at[i]);
        return sums;
    }
};
