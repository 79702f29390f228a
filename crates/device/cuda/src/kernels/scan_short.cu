// Computes all of a scan for short spans, with a CTA for each value head of each. A span has at most
// `SHORT_TOKENS` tokens. Its time goes into the state, which is read once, straight into registers.
#include "scan_heads.cuh"
#include "scan_state.cuh"

using OwnState = State<4>;
constexpr int VALUE_WIDTH = divide_up(VALUE_SIZE, OwnState::WARP_COLUMNS) * OwnState::WARP_COLUMNS;

struct Shared {
    Stage<SHORT_TOKENS, VALUE_WIDTH> stage;
    float results[SHORT_TOKENS][VALUE_WIDTH];
    float gains[SHORT_TOKENS][VALUE_WIDTH];
    // This has the slot for the state after each token, or `NO_SLOT`.
    u32 slots[SHORT_TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");
static_assert(WARPS > 3 && WARPS >= SHORT_TOKENS, "each part, the rates and each token's norm need a warp");

KERNEL(scan_short, RESIDENT_CTAS) {
    release_next_kernel();
    Shared& shared = *(Shared*)shared_memory();
    const int heads = arguments.key_heads * GROUP;
    const int head = cta_index() % heads;
    const Task task = arguments.tasks[cta_index() / heads];
    const int warp = warp_index();
    const int column = OwnState::own_column();
    const bool has_columns = WARPS * OwnState::WARP_COLUMNS == VALUE_WIDTH || column < VALUE_WIDTH;
    // The last three warps filter a part each, and the one before them computes the rates.
    const int part = warp - (WARPS - 3);
    const int part_head = part == VALUES ? head : head / GROUP;

    const float skip = IS_MAMBA ? arguments.skips[head] : 0.0f;
    if (!arguments.may_prefetch) await_earlier_kernels();
    OwnState state(arguments, task.read_slot, head, column);

    // A group's CTAs all read the history of their key head, so the one that does so last writes the new ones.
    u32 earlier_readers = GROUP - 1;
    if (part >= 0) {
        History history(arguments, task, part, part_head);
        Filters filters;
        filters.load(history);
        history.load();
        await_earlier_kernels();
        float* staged = part == QUERIES ? shared.stage.queries[0] : shared.stage.keys[0];
        if (part == VALUES) staged = shared.stage.values[0];
        const int width = part == VALUES ? VALUE_WIDTH : KEY_WIDTH;
        filters.apply(history, part, 0, task.tokens, [&](int token, const Head& filtered) {
            filtered.store(staged + token * width, width);
        });
        // All lanes' reads have ended, since their values have gone into the head's length or into the stage.
        if constexpr (IS_MAMBA) sync_warp();
        if (GROUP > 1 && part != VALUES && lane_index() == 0) {
            earlier_readers = atomic_count(arguments.counters + 2 * (cta_index() / GROUP) + part, GROUP - 1);
        }
    } else if (part == -1) {
        RateSource source(arguments, head);
        const int token = lesser(lane_index(), task.tokens - 1);
        Writes writes(task);
        while (writes.end() <= token) writes.advance();
        await_earlier_kernels();
        source.load(arguments, task.first_row + token);
        if (lane_index() == token) {
            shared.slots[token] = writes.end() == token + 1 ? writes.slot() : NO_SLOT;
            shared.stage.rates[token] = source.rates();
        }
    }
    // Each token's norm has a warp.
    if (warp < task.tokens) {
        const Head gains = load_gains(arguments);
        await_earlier_kernels();
        gated_gains(arguments, task.first_row + warp, head, gains).store(shared.gains[warp], VALUE_WIDTH);
    }
    await_earlier_kernels();
    sync_cta();

    NO_UNROLL for (int token = 0; has_columns && token < task.tokens; token++) {
        OwnState::Columns results = OwnState::add(state.advance(shared.stage, token));
        if constexpr (IS_MAMBA) results = OwnState::with_skip(results, skip, shared.stage, token);
        if (share_index() == 0) *(OwnState::Columns*)&shared.results[token][column] = results;
        if (shared.slots[token] != NO_SLOT) state.save(arguments, shared.slots[token], head, column);
    }
    if (part >= 0 && shuffle(earlier_readers, 0) == GROUP - 1) History(arguments, task, part, part_head).save_all();
    sync_cta();
    if (warp >= task.tokens) return;
    const Head results = Head::load(shared.results[warp], VALUE_SIZE);
    write_gated(arguments, task.first_row + warp, head, results, Head::load(shared.gains[warp], VALUE_SIZE));
}
