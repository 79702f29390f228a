// Copies one row in each workgroup. The rows of the input are listed in `tables`, from the index `selected` on. A row
// has `quads` vectors of four channels.
struct Arguments { selected: u32, first_row: u32, quads: u32 }
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> tables: array<u32>;
@group(0) @binding(1) var<storage> input: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let source = tables[arguments.selected + group.x];
    for (var quad = thread; quad < arguments.quads; quad += 256u) {
        output[(arguments.first_row + group.x) * arguments.quads + quad] = input[source * arguments.quads + quad];
    }
}
