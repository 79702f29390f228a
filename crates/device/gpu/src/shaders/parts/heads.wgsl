// The arguments and the addressing that all kernels with a paged cache share. Each sets `own_arguments` before it
// includes this. A *quad* is four channels, and a *slab* is a KV head's keys and values for `SLAB` positions.
// geometry.rs explains the other constants.
const HEADS = {{ shape.heads }}u;
const KV_HEADS = {{ shape.kv_heads }}u;
const GROUP = HEADS / KV_HEADS;
const KEY_SIZE = {{ shape.key_size }}u;
const KEY_QUADS = {{ key_quads }}u;
const VALUE_SIZE = {{ shape.value_size }}u;
const VALUE_QUADS = {{ value_quads }}u;
const QUERY_QUADS = {{ query_quads }}u;
const SLAB = {{ slab }}u;
const LOG2_E = 1.442695041;

struct Arguments {
    // From this index on, `tables` holds each row's position and block table.
    places: u32,
    first_row: u32,
    block_size: u32,
    // The bound buffer of the cache has these KV heads. Each block takes `block_quads` of the buffer, and within a
    // block these heads start at `first_head_quad`.
    first_kv_head: u32,
    kv_head_count: u32,
    block_quads: u32,
    first_head_quad: u32,
    {{ own_arguments }}
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> tables: array<u32>;

fn position_of(row: u32) -> u32 {
    return tables[arguments.places + 2u * row];
}

fn block_table_of(row: u32) -> u32 {
    return tables[arguments.places + 2u * row + 1u];
}

// Returns the first quad of the slab that holds `position`, for one of the heads that are bound.
fn slab_start(block_table: u32, position: u32, bound_head: u32) -> u32 {
    let block = tables[block_table + position / arguments.block_size];
    let slab = (bound_head * arguments.block_size + position % arguments.block_size) / SLAB;
    return block * arguments.block_quads + arguments.first_head_quad + slab * SLAB * (KEY_QUADS + VALUE_QUADS);
}

// A slab's values follow its keys. Both are cut into chunks of sixteen channels, and a chunk's positions lie together,
// so that loading a matrix touches few cache lines.
const SLAB_VALUES = SLAB * KEY_QUADS;
const CHUNK_QUADS = 4u;

fn in_slab(position: u32, quad: u32) -> u32 {
    return (quad / CHUNK_QUADS * SLAB + position % SLAB) * CHUNK_QUADS + quad % CHUNK_QUADS;
}
