// Makes some columns of one row from a segment in each workgroup. The rows of the segment are dealt to a column's lanes
// in turn, and the lanes are joined in order, so the bits do not depend on where the segment lies.
{% include "parts/faults" %}
const COLUMNS = {{ columns }}u;
const LANES = 8u;
// These are the values of `reduction`.
const MEAN = 0u;
const JOIN = 2u;

struct Arguments {
    // From this index on, `tables` holds each segment's first row and its number of rows.
    segments: u32,
    first_row: u32,
    input_columns: u32,
    input_stride: u32,
    output_stride: u32,
    reduction: u32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> tables: array<u32>;
@group(0) @binding(1) var<storage> input: array<f32>;
@group(0) @binding(2) var<storage, read_write> output: array<f32>;

var<workgroup> by_lane: array<f32, LANES * COLUMNS>;

fn reduced(earlier: f32, value: f32) -> f32 {
    if arguments.reduction == MEAN {
        return earlier + value;
    }
    return select(earlier, value, !is_nan(earlier) && (is_nan(value) || value > earlier));
}

@compute @workgroup_size(LANES * COLUMNS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first = tables[arguments.segments + 2u * group.x];
    let len = tables[arguments.segments + 2u * group.x + 1u];
    let output_start = (arguments.first_row + group.x) * arguments.output_stride;
    let column = group.y * COLUMNS + thread % COLUMNS;
    let lane = thread / COLUMNS;
    if arguments.reduction == JOIN {
        for (var row = lane; row < len && column < arguments.input_columns; row += LANES) {
            output[output_start + row * arguments.input_columns + column] =
                input[(first + row) * arguments.input_stride + column];
        }
        return;
    }
    // Rows are padded to whole workgroups, so every thread may read.
    var result = input[(first + min(lane, len - 1u)) * arguments.input_stride + column];
    for (var row = lane + LANES; row < len; row += LANES) {
        result = reduced(result, input[(first + row) * arguments.input_stride + column]);
    }
    by_lane[thread] = result;
    workgroupBarrier();
    if lane == 0u && column < arguments.input_columns {
        for (var other = 1u; other < min(LANES, len); other++) {
            result = reduced(result, by_lane[other * COLUMNS + thread]);
        }
        output[output_start + column] = select(result, result / f32(len), arguments.reduction == MEAN);
    }
}
