// Applies the recurrence to long spans, with a CTA for some columns of each value head of each. The state stays in
// registers, and a stage of `STAGE_TOKENS` tokens is copied while the one before is used.
#include "scan_state.cuh"

using OwnState = State<2>;
constexpr int CTA_COLUMNS = WARPS * OwnState::WARP_COLUMNS;
constexpr int HEAD_CTAS = divide_up(VALUE_SIZE, CTA_COLUMNS);
// So many threads copy a row.
constexpr int ROW_THREADS = 8;

using OwnStage = Stage<STAGE_TOKENS, CTA_COLUMNS>;
// Mamba-2 applies its output gates here, since no norm comes before them. Those of each stage follow both stages.
using Gates = float[STAGE_TOKENS][CTA_COLUMNS];
static_assert(2 * (sizeof(OwnStage) + IS_MAMBA * sizeof(Gates)) <= SHARED_BYTES, "the host gives too little shared memory");

// Starts to copy this thread's part of `size` channels of a row, and pads them with zeros.
template <int WIDTH> DEVICE void fetch(float (&to)[WIDTH], const float* from, int size) {
    UNROLL for (int first = 0; first < WIDTH; first += 4 * ROW_THREADS) {
        const int channel = first + ((u32)thread_index() % ROW_THREADS) * 4;
        if constexpr (IS_ALIGNED) copy_async(to + channel, from + (channel < size ? channel : 0), channel < size);
        else *(Floats<4>*)(to + channel) = load_within<4>(from, channel, size);
    }
}

KERNEL(scan_long, 2) {
    release_next_kernel();
    OwnStage* stages = (OwnStage*)shared_memory();
    Gates* gates = (Gates*)(stages + 2);
    const int heads = arguments.key_heads * GROUP;
    const int head = cta_index() / HEAD_CTAS % heads;
    const Task task = arguments.tasks[cta_index() / HEAD_CTAS / heads];
    const int first_column = cta_index() % HEAD_CTAS * CTA_COLUMNS;
    const int column = first_column + OwnState::own_column();
    const bool has_columns = VALUE_SIZE % CTA_COLUMNS == 0 || shuffle((u32)column, 0) < VALUE_SIZE;
    Writes writes(task);
    RateSource source(arguments, head);
    const float skip = IS_MAMBA ? arguments.skips[head] : 0.0f;
    await_earlier_kernels();
    OwnState state(arguments, task.read_slot, head, column);

    // The first turn only fetches.
    for (int first = -STAGE_TOKENS, turn = 0; first < task.tokens; first += STAGE_TOKENS, turn ^= 1) {
        OwnStage& next = stages[turn];
        const int row = task.first_row + first + STAGE_TOKENS;
        const int rows = lesser(task.tokens - first - STAGE_TOKENS, STAGE_TOKENS);
        NO_UNROLL for (int token = thread_index() / ROW_THREADS; token < rows; token += THREADS / ROW_THREADS) {
            const float* from = arguments.filtered + (u64)(row + token) * arguments.filtered_stride;
            fetch(next.queries[token], from + first_channel(arguments, QUERIES, head / GROUP), KEY_SIZE);
            fetch(next.keys[token], from + first_channel(arguments, KEYS, head / GROUP), KEY_SIZE);
            const float* values = from + first_channel(arguments, VALUES, head);
            fetch(next.values[token], values + first_column, VALUE_SIZE - first_column);
            if constexpr (IS_MAMBA) {
                const float* own = gates_of(arguments, row + token, head) + first_column;
                fetch(gates[turn][token], own, VALUE_SIZE - first_column);
            }
        }
        commit_copies();
        if (thread_index() < rows) source.load(arguments, row + thread_index());

        const auto write = [&](int token, OwnState::Columns results) {
            if constexpr (IS_MAMBA) {
                results = OwnState::with_skip(results, skip, stages[turn ^ 1], token);
                const float* own = &gates[turn ^ 1][token][OwnState::own_column()];
                UNROLL for (int i = 0; i < 2; i++) results.at[i] *= output_gate(own[i]);
            }
            store_within(output_of(arguments, task.first_row + first + token, head), column, VALUE_SIZE, results);
        };
        const int tokens = first >= 0 && has_columns ? lesser(task.tokens - first, STAGE_TOKENS) : 0;
        for (int token = 0; token < tokens;) {
            const int end = lesser(tokens, writes.end() - first);
            NO_UNROLL for (; token + COLUMN_LANES <= end; token += COLUMN_LANES) {
                OwnState::Columns shares[COLUMN_LANES];
                UNROLL for (int i = 0; i < COLUMN_LANES; i++) shares[i] = state.advance(stages[turn ^ 1], token + i);
                write(token + share_index(), OwnState::add_eight(shares));
            }
            NO_UNROLL for (; token < end; token++) {
                const OwnState::Columns results = OwnState::add(state.advance(stages[turn ^ 1], token));
                if (share_index() == 0) write(token, results);
            }
            if (first + token == writes.end()) {
                state.save(arguments, writes.slot(), head, column);
                writes.advance();
            }
        }

        if (thread_index() < rows) next.rates[thread_index()] = source.rates();
        await_copies<0>();
        sync_cta();
    }
}
