//! Dispatch plus combine, against permute, `MPI_Alltoallv`, permute: `cargo bench -p flowrig-ranks --bench shuffle`.
//!
//! It starts two ranks with the `mpiexec` on the path, unless a launcher has started it. Every expert is the identity,
//! so only the moving, weighting and summing of rows is timed.

use std::io::Result;
use std::ops::Range;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{cast_slice, cast_slice_mut};
use flowrig_kernels::{Choice, Isa, Kernels, Matrix, Pick};
use flowrig_ranks::{Shuffle, Stage, World, launched_ranks};
use rand::prelude::*;

/// With its hidden size, experts, and experts for each token.
const MODELS: [(&str, usize, usize, usize); 3] =
    [("Granite 1B", 1024, 32, 8), ("Qwen3 30B", 2048, 128, 8), ("Mixtral", 4096, 8, 2)];
const ROUNDS: usize = 41;

struct Case {
    world: Arc<World>,
    own: Range<usize>,
    picks: Vec<Pick>,
    chosen: usize,
    /// Each rank holds a run of this many experts.
    held: usize,
}

fn add_scaled(sums: &mut [f32], values: &[f32], weight: f32) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
}

impl Case {
    /// Its three buffers stay allocated, as the shuffle's do.
    fn baseline(&self, hidden: &mut Matrix, [sent, received, grouped]: &mut [Vec<f32>; 3]) -> Result<()> {
        let (Self { world, picks, held, .. }, width) = (self, hidden.columns());
        let row_of = |pick: usize| self.own.start + pick / self.chosen;
        let (mut order, mut counts) = (Vec::from_iter(0..picks.len()), vec![0_usize; held * world.size]);
        order.sort_by_key(|&pick| picks[pick].expert);
        picks.iter().for_each(|pick| counts[pick.expert as usize] += 1);
        sent.clear();
        order.iter().for_each(|&pick| sent.extend_from_slice(hidden.row(row_of(pick))));

        let (mut coming, lens) = (counts.clone(), vec![held * size_of::<usize>(); world.size]);
        world.all_to_all((cast_slice(&counts), &lens), (cast_slice_mut(&mut coming), &lens))?;
        let bytes =
            |counts: &[usize]| Vec::from_iter(counts.chunks(*held).map(|run| 4 * width * run.iter().sum::<usize>()));
        let (out, back) = (bytes(&counts), bytes(&coming));
        received.resize(back.iter().sum::<usize>() / 4, 0.0);
        world.all_to_all((cast_slice(sent), &out), (cast_slice_mut(received), &back))?;

        // Rows arrive by rank, and experts want them by expert.
        let mut end = 0;
        let runs = Vec::from_iter(coming.iter().map(|rows| (end..end + rows * width, end += rows * width).0));
        let by_expert = || (0..*held).flat_map(|expert| runs.iter().skip(expert).step_by(*held)).cloned();
        grouped.clear();
        by_expert().for_each(|run| grouped.extend_from_slice(&received[run]));
        let mut rest = &grouped[..];
        by_expert()
            .for_each(|run| received[run.clone()].copy_from_slice(rest.split_off(..run.len()).expect("it has all")));

        world.all_to_all((cast_slice(received), &back), (cast_slice_mut(sent), &out))?;
        for (&pick, output) in order.iter().zip(sent.chunks_exact(width)) {
            add_scaled(hidden.row_mut(row_of(pick)), output, picks[pick].weight);
        }
        Ok(())
    }

    /// In a model, the experts' second layer does this summing as it stores. Here it counts against the shuffle.
    fn mix(&self, rows: Range<usize>, picks: &[Pick], input: &Matrix, output: &mut Matrix) {
        for (row, picks) in rows.zip(picks.chunks_exact(self.chosen)) {
            output.row_mut(row).fill(0.0);
            let held = picks.iter().filter(|pick| pick.expert as usize / self.held == self.world.rank);
            held.for_each(|pick| add_scaled(output.row_mut(row), input.row(row), pick.weight));
        }
    }

    /// The seconds of the slowest rank, and the bytes that all have sent.
    fn time(&self, hidden: &mut Matrix, work: impl FnOnce(&mut Matrix) -> Result<()>) -> Result<[f64; 2]> {
        let value = |row: usize, column: usize| (row * 31 + column) as f32 % 97.0;
        for row in self.own.clone() {
            hidden.row_mut(row).iter_mut().enumerate().for_each(|(column, own)| *own = value(row, column));
        }
        let share = |own: [f64; 2]| {
            let (mut all, lens) = (vec![own; self.world.size], vec![size_of_val(&own); self.world.size]);
            self.world.all_to_all((cast_slice(&all.clone()), &lens), (cast_slice_mut(&mut all), &lens)).map(|()| all)
        };
        share([0.0; 2])?;
        let (start, bytes) = (Instant::now(), self.world.sent_bytes());
        work(hidden)?;
        let all = share([start.elapsed().as_secs_f64(), (self.world.sent_bytes() - bytes) as f64])?;
        for row in self.own.clone() {
            let is_doubled = |(column, own): (usize, &f32)| (own - 2.0 * value(row, column)).abs() < 1e-3;
            assert!(hidden.row(row).iter().enumerate().all(is_doubled), "row {row} is wrong");
        }
        Ok(all.into_iter().fold([0.0; 2], |[seconds, bytes], own| [own[0].max(seconds), bytes + own[1]]))
    }
}

fn main() -> Result<()> {
    if launched_ranks().is_none() {
        let status = Command::new("mpiexec").args(["-n", "2"]).arg(std::env::current_exe()?).status()?;
        std::process::exit(status.code().unwrap_or(1));
    }
    let (world, mut kernels) = (World::start(Duration::from_secs(60))?, Kernels::new(Isa::available()[0], 1)?);
    let mut random = StdRng::seed_from_u64(world.rank as u64);
    for ((name, width, experts, chosen), rows) in MODELS.into_iter().flat_map(|model| [(model, 32), (model, 512)]) {
        let (mut stage, held) = (Stage::new(&world, world.size, rows, width), experts.div_ceil(world.size));
        let (mut hidden, mut scores) = (kernels.matrix(rows, width)?, kernels.matrix(rows, experts)?);
        let (own, owners) =
            (stage.share(world.rank, &(0..rows)), Vec::from_iter((0..experts).map(|expert| expert / held)));
        // With Gumbel noise on these scores, the skewed routing follows Zipf's law, and rank 0 has the busy experts.
        for (routing, skew) in [("even", 0.0), ("skewed", 1.0)] {
            let (mut buffers, mut times) = (Default::default(), [Vec::new(), Vec::new()]);
            for _ in 0..ROUNDS {
                for (expert, score) in scores.rows_mut().flat_map(|row| row.iter_mut().enumerate()) {
                    *score = -skew * (1.0 + expert as f32).ln() - (-random.random_range(1e-9..1.0_f32).ln()).ln();
                }
                let picks = kernels.pick(&scores, own.clone(), Choice::softmax(scores.columns(), chosen));
                let case = Case { world: Arc::clone(&world), own: own.clone(), picks, chosen, held };
                let shuffle = Shuffle { rows, picks: &case.picks, chosen, owners: &owners, overlaps: false };
                times[0].push(case.time(&mut hidden, |hidden| case.baseline(hidden, &mut buffers))?);
                times[1].push(case.time(&mut hidden, |hidden| {
                    shuffle.run(&mut stage, &mut kernels, hidden, &mut |_, rows, picks, input, output| {
                        case.mix(rows, picks, input, output)
                    })
                })?);
            }
            let [[plain, plain_bytes], [fused, fused_bytes]] = times.map(|mut times| {
                times.sort_by(|a, b| a[0].total_cmp(&b[0]));
                [times[ROUNDS / 2][0] * 1e6, times.iter().map(|time| time[1]).sum::<f64>() / ROUNDS as f64 / 1e6]
            });
            if world.rank == 0 {
                println!(
                    "{name}, {rows} rows, {routing}: {fused:.0} µs and {fused_bytes:.2} MB, against {plain:.0} µs and \
                     {plain_bytes:.2} MB; {:.2} times as fast",
                    plain / fused
                );
            }
        }
    }
    world.finalize();
    Ok(())
}
