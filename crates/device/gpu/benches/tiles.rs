//! Times attention, and the matrix product with each tile, on the best adapter.
//!
//! `cargo bench --bench tiles -- [ROWS,COLUMNS,DEPTH,THREADS,UNIT_ROWS,UNIT_COLUMNS]...` tries further tiles. Three
//! numbers make one that streams.

use std::error::Error;
use std::time::Instant;

use flowrig_device::parameters::{HostParameters, LinearReader};
use flowrig_device::{Batch, Executable, single_span};
use flowrig_gpu::{Adapter, GpuExecutable, Tile};
use flowrig_interpreter::Formats;
use flowrig_program::{Buffer, Operation, Program, Project, Section, Store};
use flowrig_quant::groups::{BLOCK, Part, Row, Scheme};
use flowrig_quant::{Activation, FloatFormat, WeightFormat, int4};
use flowrig_spec::ModelSpec;
use flowrig_weights::Rows;
use rand::prelude::*;
use serde_json::json;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// These are the inputs and the outputs of some layers of SmolLM2-360M and of Llama 3 8B.
const LAYERS: [(usize, usize); 5] = [(2560, 960), (960, 5120), (4096, 4096), (14336, 4096), (4096, 28672)];
const ROWS: [usize; 6] = [1, 32, 64, 128, 512, MAX_ROWS];
const MAX_ROWS: usize = 2048;
/// The products go round this many bytes of weights, so that those do not come from the GPU's own cache.
const WORKING_SET_BYTES: usize = 200 << 20;
const BLOCK_SIZE: usize = 16;
/// Attention has the heads of Llama 3 8B.
const HEADS: usize = 32;
const KV_HEADS: usize = 8;
const HEAD_SIZE: usize = 128;

fn main() -> Result<()> {
    let adapter = Adapter::all(None)?.remove(0);
    let mut tiles = Tile::all(adapter.features);
    for argument in std::env::args().skip(1).filter(|argument| argument.contains(',')) {
        let numbers: Vec<usize> = argument.split(',').map(str::parse).collect::<std::result::Result<_, _>>()?;
        tiles.push(match numbers[..] {
            [rows, columns, depth] => Tile::streaming([rows, columns, depth]),
            [rows, columns, depth, threads, unit_rows, unit_columns] => {
                Tile::new([rows, columns, depth], threads, [unit_rows, unit_columns])
            }
            _ => Err("a tile has three numbers, or six")?,
        });
    }
    println!("{adapter}");
    tiles.iter().enumerate().for_each(|(index, tile)| println!("{index}: {tile:?}"));
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 16, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 64,
        "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_SIZE,
    });
    let spec = ModelSpec::from_config(&config)?;
    let program = Program::lower(&spec, &spec.whole());
    attention(&adapter, program.clone())?;
    for format in [WeightFormat::Float(FloatFormat::F16), WeightFormat::Int8, WeightFormat::Int4] {
        LAYERS.into_iter().try_for_each(|layer| products(&adapter, program.clone(), &tiles, format, layer))?;
    }
    Ok(())
}

/// Loads a program that has no norms, and fills its buffers with random values.
fn load<'a>(
    adapter: &Adapter,
    program: &Program,
    linears: impl Iterator<Item = LinearReader<'a>> + 'a,
) -> Result<GpuExecutable> {
    let parameters = HostParameters { linears: Box::new(linears), gains: Vec::new(), vectors: Vec::new() };
    let settings = Formats::F32.settings(program, MAX_ROWS, 4096);
    let mut gpu = GpuExecutable::load(adapter, program.clone().into(), parameters, &settings)?;
    let mut random = rand::rng();
    for (id, buffer) in program.buffers.iter().enumerate().filter(|(_, buffer)| buffer.section == Section::Forward) {
        let values = Vec::from_iter((0..MAX_ROWS * buffer.columns).map(|_| random.random_range(-1.0..1.0)));
        gpu.write_rows(id, 0..MAX_ROWS, &values);
    }
    Ok(gpu)
}

/// Goes round the `operations` for so many `calls`, and returns the microseconds of a call in the better of two tries.
fn time(gpu: &mut GpuExecutable, operations: &[Operation], calls: usize, batch: &Batch) -> Result<f64> {
    let operations = Vec::from_iter(operations.iter().cloned().cycle().take(calls));
    let mut best = f64::INFINITY;
    for _ in 0..2 {
        let start = Instant::now();
        let batch = gpu.prepare(batch);
        gpu.run(&operations, batch)?;
        gpu.submit().and_then(|step| gpu.wait(step))?;
        best = best.min(start.elapsed().as_secs_f64() * 1e6 / calls as f64);
    }
    Ok(best)
}

fn rates(bytes: usize, operations: usize, micros: f64) -> String {
    format!("{:.0} GB/s, {:.0} TFLOP/s", bytes as f64 / micros / 1e3, operations as f64 / micros / 1e6)
}

fn products(
    adapter: &Adapter,
    mut program: Program,
    tiles: &[Tile],
    format: WeightFormat,
    (inputs, outputs): (usize, usize),
) -> Result<()> {
    let read_rows = |_: std::ops::Range<usize>, values: &mut [f32]| {
        let mut random = rand::rng();
        values.fill_with(|| random.random_range(-1.0..1.0));
        Ok(())
    };
    let read_groups = move |_, rows: &mut [Row]| {
        let mut values = vec![0.0; inputs];
        read_rows(0..1, &mut values)?;
        rows.iter_mut().for_each(|row| int4::encode(&values, &vec![int4::LAYOUT; inputs / BLOCK], row));
        Ok(())
    };
    let parts = vec![Part::uniform(outputs, inputs, int4::LAYOUT)];
    let scheme = (format == WeightFormat::Int4).then_some(Scheme { is_rotated: true, order: None, parts });
    let rows = || match scheme.clone() {
        Some(scheme) => Rows::Groups(scheme, Box::new(read_groups)),
        None => Rows::Floats(Box::new(read_rows)),
    };
    let reader = |_| LinearReader {
        inputs,
        outputs,
        activation: Activation::None,
        format,
        experts: 1,
        schemes: Vec::from_iter(scheme.clone()),
        open: Box::new(|_| Ok((rows(), None))),
        fp8: None,
    };
    let bytes = format.bytes(inputs * outputs).expect("the format needs no scheme");
    let copies = 0..WORKING_SET_BYTES.div_ceil(bytes);
    let project =
        |linear| Operation::Project(Project { input: 0, norm: None, linear, output: 1, store: Store::Overwrite });
    program.forward = copies.clone().map(project).collect();
    program.head.clear();
    program.paged_caches.clear();
    program.linears = vec![program.linears[0].clone(); copies.len()];
    program.buffers =
        [inputs, outputs].map(|columns| Buffer { section: Section::Forward, columns, rows_per_token: 1 }).into();
    let mut gpu = load(adapter, &program, copies.map(reader))?;

    println!("{format}, {inputs} to {outputs}: microseconds for each tile, then the best rates");
    for rows in ROWS {
        let mut best = f64::INFINITY;
        print!("{rows:>5}:");
        for &tile in tiles {
            if tile.rows > 32.max(2 * rows) || 16 * tile.rows < rows {
                print!("     -");
                continue;
            }
            gpu.use_tile(tile);
            let calls = if rows < 512 { 400 } else { 50 };
            let micros = time(&mut gpu, &program.forward, calls, &Batch { rows: 0..rows, ..Batch::default() })?;
            best = best.min(micros);
            print!(" {micros:>5.0}");
        }
        println!(" | {}", rates(bytes, 2 * rows * inputs * outputs, best));
    }
    Ok(())
}

fn attention(adapter: &Adapter, mut program: Program) -> Result<()> {
    program.forward.retain(|operation| matches!(operation, Operation::Attend(_)));
    program.head.clear();
    let mut gpu = load(adapter, &program, std::iter::empty())?;
    for (sequences, start, len) in
        [(1, 100, 1), (1, 4095, 1), (32, 319, 1), (32, 2047, 1), (8, 0, 256), (1, 2048, 2048)]
    {
        let span = |index: usize| {
            let mut span = single_span(&program, BLOCK_SIZE, start, &vec![0; len]);
            let blocks = &mut span.tables[0].blocks;
            let first = (index * blocks.len()) as u32;
            blocks.iter_mut().for_each(|block| *block += first);
            span
        };
        let spans = Vec::from_iter((0..sequences).map(span));
        let micros = time(&mut gpu, &program.forward, 160, &Batch::of_spans(0, &spans))?;
        let bytes = sequences * (start + len) * KV_HEADS * HEAD_SIZE * 4;
        let operations = sequences * len * (2 * start + len) * HEADS * HEAD_SIZE * 2;
        let rates = rates(bytes, operations, micros);
        println!("attention, {sequences} sequences of {len} after {start}: {micros:.0} microseconds, {rates}");
    }
    Ok(())
}
