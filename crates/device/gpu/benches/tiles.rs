//! Times the product with each tile, and attention, on the best adapter.
//!
//! `cargo bench --bench tiles -- [ROWS,COLUMNS,DEPTH,THREADS,UNIT_ROWS,UNIT_COLUMNS]...` tries further tiles. Three
//! numbers make one that streams.

use std::error::Error;
use std::time::Instant;

use flowrig_gpu::{Adapter, Gpu, Matrix, Source, Tile};
use flowrig_model::{Attention, CacheSettings, Device, Projection, Rows};
use flowrig_quant::{Activation, CacheFormat, FloatFormat, WeightFormat};
use flowrig_scheduler::{BlockTable, RequestId, Span};
use flowrig_spec::{AttentionSpec, ModelSpec};
use rand::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Inputs and outputs: layers of SmolLM2-360M and of Llama 3 8B.
const LAYERS: [(usize, usize); 5] = [(2560, 960), (960, 5120), (4096, 4096), (14336, 4096), (4096, 28672)];
const ROWS: [usize; 6] = [1, 32, 64, 128, 512, 2048];
/// Passes go round this much data, so that it does not come from the GPU's own cache.
const WORKING_SET_BYTES: usize = 200 << 20;
const CACHE: CacheSettings = CacheSettings {
    format: CacheFormat::Float(FloatFormat::F16),
    block_size: 16,
    max_bytes: usize::MAX,
    max_blocks: 4096,
};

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
    let mut gpu = Gpu::new(&adapter)?;
    let config = include_str!("../../../../fixtures/chat-bf16/config.json").parse()?;
    let spec = AttentionSpec {
        heads: 32,
        kv_heads: 8,
        head_size: 128,
        ..ModelSpec::from_config(&config)?.layers.remove(0).attention
    };
    attention(&mut gpu, &spec)?;
    for format in [WeightFormat::Float(FloatFormat::F16), WeightFormat::Int8, WeightFormat::Int4] {
        LAYERS.into_iter().try_for_each(|layer| products(&mut gpu, &tiles, format, layer))?;
    }
    Ok(())
}

fn random_matrix(gpu: &mut Gpu, rows: usize, columns: usize) -> Result<Matrix> {
    let (mut matrix, mut random) = (gpu.buffer(rows, columns)?, rand::rng());
    gpu.write(&(0..rows * columns).map(|_| random.random_range(-1.0..1.0)).collect::<Vec<_>>(), &mut matrix, 0..rows);
    Ok(matrix)
}

/// The microseconds of one call, in the better of two rounds.
fn time(
    gpu: &mut Gpu,
    calls: usize,
    output: &mut Matrix,
    mut call: impl FnMut(&mut Gpu, &mut Matrix, usize),
) -> Result<f64> {
    let mut best = f64::INFINITY;
    for _ in 0..2 {
        let start = Instant::now();
        (0..calls).for_each(|index| call(gpu, output, index));
        gpu.read(output, 0..1)?;
        best = best.min(start.elapsed().as_secs_f64() * 1e6 / calls as f64);
        gpu.end_step()?;
    }
    Ok(best)
}

fn products(gpu: &mut Gpu, tiles: &[Tile], format: WeightFormat, (inputs, outputs): (usize, usize)) -> Result<()> {
    let read_rows = |_, values: &mut [f32]| {
        let mut random = rand::rng();
        values.fill_with(|| random.random_range(-1.0..1.0));
        Ok(())
    };
    let open = Box::new(|_| Ok((Rows::Floats(Box::new(read_rows)), None)));
    let (source, bytes) = (
        Source { inputs, outputs, activation: Activation::None, format, experts: 1, schemes: Vec::new(), open },
        format.bytes(inputs * outputs).expect("the format needs no scheme"),
    );
    let copies =
        (0..WORKING_SET_BYTES.div_ceil(bytes)).map(|_| Ok(Projection { norm: None, linear: gpu.pack(&source)? }));
    let copies = copies.collect::<Result<Vec<_>>>()?;
    let (input, mut output) = (random_matrix(gpu, 2048, inputs)?, gpu.buffer(2048, outputs)?);
    println!("{format}, {inputs} to {outputs}: microseconds for each tile, then the best rates");
    for rows in ROWS {
        let mut best = f64::INFINITY;
        print!("{rows:>5}:");
        for &tile in tiles {
            gpu.tiles = vec![tile];
            if tile.rows > 32.max(2 * rows) || 16 * tile.rows < rows {
                print!("     -");
                continue;
            }
            let calls = if rows < 512 { 400 } else { 50 };
            let micros = time(gpu, calls, &mut output, |gpu, output, call| {
                gpu.project(&copies[call % copies.len()], &input, output, 0..rows)
            })?;
            best = best.min(micros);
            print!(" {micros:>5.0}");
        }
        println!(
            " | {:.0} GB/s, {:.0} TFLOP/s",
            bytes as f64 / best / 1e3,
            (2 * rows * inputs * outputs) as f64 / best / 1e6
        );
    }
    Ok(())
}

fn attention(gpu: &mut Gpu, spec: &AttentionSpec) -> Result<()> {
    let qkv = random_matrix(gpu, 2048, spec.query_size() + 2 * spec.kv_size())?;
    let (rotations, mut output) = (random_matrix(gpu, 2048, spec.head_size)?, gpu.buffer(2048, spec.query_size())?);
    let layers: [_; 16] = std::array::from_fn(|layer| Attention::plain(spec.clone(), layer, 0));
    let mut cache = gpu.cache(&layers.each_ref(), CACHE)?.0;
    for (sequences, start, len) in
        [(1, 100, 1), (1, 4095, 1), (32, 319, 1), (32, 2047, 1), (8, 0, 256), (1, 2048, 2048)]
    {
        let blocks = usize::div_ceil(start + len, CACHE.block_size) as u32;
        let span = |index| Span {
            request: RequestId(0),
            start,
            tokens: vec![0; len],
            tables: vec![BlockTable { first: 0, blocks: (index * blocks..(index + 1) * blocks).collect() }],
            queries: Vec::new(),
        };
        let (spans, mut batch): (Vec<_>, _) = ((0..sequences).map(span).collect(), None);
        let micros = time(gpu, 160, &mut output, |gpu, output, call| {
            if call == 0 {
                batch = Some(gpu.batch(CACHE.block_size, 0, &spans, 0));
            }
            gpu.attend(
                batch.as_ref().expect("the first call made it"),
                &mut cache,
                &layers[call % 16],
                &qkv,
                &rotations,
                output,
            );
        })?;
        let bytes = sequences as usize * (start + len) * spec.kv_size() * 4;
        let operations = sequences as usize * len * (2 * start + len) * spec.query_size() * 2;
        let rates = format!("{:.0} GB/s, {:.0} TFLOP/s", bytes as f64 / micros / 1e3, operations as f64 / micros / 1e6);
        println!("attention, {sequences} sequences of {len} after {start}: {micros:.0} microseconds, {rates}");
    }
    Ok(())
}
