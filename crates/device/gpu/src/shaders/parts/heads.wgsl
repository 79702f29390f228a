// What the kernels of attention share. The constants are explained in attention.rs and cache.rs.
const HEADS = {{ shape.heads }}u;
const KV_HEADS = {{ shape.kv_heads }}u;
const GROUP = HEADS / KV_HEADS;
const HEAD_SIZE = {{ shape.head_size }}u;
const HEAD_QUADS = {{ head_quads }}u;
const SLAB = {{ slab }}u;
const STRIPE = {{ stripe }}u;
const SPLITS = {{ splits }}u;
const QKV_STRIDE = {{ qkv_stride }}u;
const OUTPUT_STRIDE = {{ output_stride }}u;
const LOG2_E = 1.442695041;

struct Arguments {
    // Where in `tables` each row's position and block table are, and where the tasks are.
    places: u32,
    tasks: u32,
    task_count: u32,
    first_row: u32,
    block_size: u32,
    window: u32,
    rotary_size: u32,
    rotation_stride: u32,
    score_scale: f32,
    // Zero if there is none.
    score_cap: f32,
    has_norms: u32,
    epsilon: f32,
    has_sinks: u32,
    // Of the part of the cache that is bound.
    first_kv_head: u32,
    kv_head_count: u32,
    block_quads: u32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> tables: array<u32>;

fn position_of(row: u32) -> u32 {
    return tables[arguments.places + 2u * row];
}

fn block_table_of(row: u32) -> u32 {
    return tables[arguments.places + 2u * row + 1u];
}

fn first_seen_from(position: u32) -> u32 {
    return position + 1u - min(position + 1u, arguments.window);
}

// The first quad of the keys of the slab that holds `position`. Its values follow them.
fn slab_start(block_table: u32, position: u32, bound_head: u32) -> u32 {
    let block = tables[block_table + position / arguments.block_size];
    let slab = (bound_head * arguments.block_size + position % arguments.block_size) / SLAB;
    return block * arguments.block_quads + slab * 2u * SLAB * HEAD_QUADS;
}

// Sixteen channels of a slab's positions lie together, so that loading a matrix touches few cache lines.
const LINE = 4u;

fn in_slab(position: u32, quad: u32) -> u32 {
    return (quad / LINE * SLAB + position % SLAB) * LINE + quad % LINE;
}

// A split's weighted values, then its largest score and its sum of weights.
fn partial_start(row: u32, head: u32, split: u32) -> u32 {
    return ((row * HEADS + head) * SPLITS + split) * (HEAD_QUADS + 1u);
}
