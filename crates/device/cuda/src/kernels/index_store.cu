// Stores the indexer's keys in its cache, and leaves its queries in 16 bits for the kernel that scores.
//
// The heads of a launch are numbered from `first_head` on: the keys that do not end a group, all queries, and the keys
// that end one. Each kind starts in a CTA of its own. The last kind reads what the first has stored, so with groups of
// several positions it takes a second launch.
#include "heads.cuh"
#include "index.cuh"

using Key = Head<KEY_WIDTH>;
static_assert(CTA_HEADS * KEY_WIDTH * sizeof(float) <= SHARED_BYTES, "the host has reserved too little");

DEVICE void store_key(const Arguments& arguments, const Row& row, Key key, bool is_wanted) {
    if constexpr (IS_QUANTIZED) apply_hadamard(key);
    const EncodedHead<KEY_WIDTH> encoded = IS_QUANTIZED ? quantize_head(key) : round_head(key);
    if (is_wanted) write_to_part(slab_of(arguments, row, row.position), row.position % SLAB, encoded);
}

// Returns the sum of the keys that are cached for the rest of a row's group.
DEVICE Key sum_earlier_keys(const Arguments& arguments, const Row& row, bool is_wanted) {
    Key sum = {};
    for (u32 before = GROUP_LEN - 1; is_wanted && before > 0; before--) {
        const u32 position = row.position - before;
        const Key key = read_from_part<KEY_WIDTH>(slab_of(arguments, row, position), position % SLAB);
        sum.for_each_with(key, [](float& total, float term) { total += term; });
    }
    if constexpr (IS_QUANTIZED && GROUP_LEN > 1) apply_hadamard(sum);
    // The transform leaves its rounding errors in the padding.
    sum.for_each([](float& value, int channel) { value = channel < KEY_SIZE ? value : 0; });
    return sum;
}

DEVICE Key group_key(const Arguments& arguments, u32 index, const Row& row, const Key& own, bool is_wanted) {
    Key key = sum_earlier_keys(arguments, row, is_wanted);
    key.for_each_with(own, [](float& total, float term) { total = (total + term) / GROUP_LEN; });
    if (arguments.key_bias) {
        float sum = 0;
        key.for_each([&](float value, int) { sum += value; });
        const float mean = sum_lanes<HEAD_LANES>(sum) / KEY_SIZE;
        key.for_each([&](float& value, int channel) { value = channel < KEY_SIZE ? value - mean : 0; });
    }
    normalise_head<KEY_SIZE>(key, {arguments.gains[1], arguments.epsilons[1], true});
    const Key bias = load_head<KEY_SIZE>(arguments.key_bias, arguments.key_bias != nullptr);
    key.for_each_with(bias, [](float& value, float term) { value += term; });

    // The rotation pairs channels of different lanes.
    float* shared = (float*)shared_memory() + thread_index() / HEAD_LANES * KEY_WIDTH;
    key.for_each([&](float value, int channel) {
        if (channel < KEY_WIDTH) shared[channel] = value;
    });
    sync_warp();
    return load_rotated<false>(shared, {}, arguments.rotations[1] + (u64)index * arguments.rotation_stride);
}

DEVICE void prepare_query(const Arguments& arguments, u32 index) {
    const bool exists = index < arguments.rows * HEADS;
    const u64 row = exists ? index / HEADS : 0;
    const float* input = arguments.input_queries + row * arguments.query_stride + index % HEADS * KEY_SIZE;
    const HeadNorm norm = {arguments.gains[0], arguments.epsilons[0], HAS_QUERY_NORM};
    Key query = load_rotated<HAS_QUERY_NORM>(input, norm, arguments.rotations[0] + row * arguments.rotation_stride);
    if constexpr (IS_QUANTIZED) apply_hadamard(query);
    if (exists) write_in_order(arguments.queries + (u64)index * KEY_WIDTH, round_head(query));
}

KERNEL(index_store, 2) {
    release_next_kernel();
    await_earlier_kernels();
    const u32 first_query = divide_up(arguments.rows, CTA_HEADS) * CTA_HEADS;
    const u32 first_group_key = first_query + divide_up(arguments.rows * HEADS, CTA_HEADS) * CTA_HEADS;
    const u32 head = arguments.first_head + cta_index() * CTA_HEADS + thread_index() / HEAD_LANES;
    if (first_query <= head && head < first_group_key) return prepare_query(arguments, head - first_query);

    const bool ends_group = head >= first_group_key;
    const u32 own = ends_group ? head - first_group_key : head;
    const u32 index = lesser(own, arguments.rows - 1);
    const Row row = arguments.row_table[index];
    const bool is_wanted = own == index && ((row.position + 1) % GROUP_LEN == 0) == ends_group;
    const Key key = load_head<KEY_SIZE>(arguments.keys + (u64)index * arguments.key_stride, true);
    store_key(arguments, row, ends_group ? group_key(arguments, index, row, key, is_wanted) : key, is_wanted);
}
