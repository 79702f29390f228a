//! A step that the CUDA device splits into two nano-batches has the bits of the whole one.

use flowrig_cuda::{DiskCache, Gpu, NanoBatches};
use flowrig_emulation::{counts, gpus, is_emulated, is_exhaustive, lose_wait};
use flowrig_scheduler::{Request, StepTimes};
use flowrig_step::{Executor, Masks};

use crate::cuda::{DELTA, HYBRID, MIXTURE, SPARSE};
use crate::fixtures::{LLAMAS, Model, families};
use crate::hardware::Hardware;
use crate::run::{ALONE, Arithmetic, Run, Schedule};

fn start(model: &Model, gpu: &Gpu, nano_batches: NanoBatches, schedule: Schedule) -> Run {
    let hardware = &Hardware::Cuda(Gpu { nano_batches, ..gpu.clone() });
    let mut run = Run::new(Arithmetic { model, hardware, weights: None, cache: None }, schedule);
    // The first step is cut within the first prompt. With states, a snapshot lies just at the cut.
    for len in [30, 19, 2] {
        run.add(Request { prompt: (1..=len).collect(), max_tokens: 7, logprobs: Some(2), ..Request::default() });
    }
    run
}

/// `Debug` prints each float exactly.
fn bits(mut run: Run) -> String {
    if run.executor.capacity().runs_ahead {
        run.run_ahead(|_| ());
    }
    while run.step() {}
    assert!(run.tokens.iter().all(|tokens| tokens.len() == 7));
    format!("{:?}", run.tokens)
}

const TOGETHER: Schedule = Schedule { step_tokens: 41, max_running: 3, ..ALONE };

#[test]
fn split_steps_have_the_same_bits_and_replay_as_graphs() {
    let sample = [HYBRID, MIXTURE, DELTA, SPARSE, LLAMAS[0]].map(String::from);
    let names = if is_emulated() && !is_exhaustive() { sample.into() } else { families(5) };
    for (name, gpu) in names.iter().zip(gpus().iter().cycle()) {
        let model = &Model::open(name);
        let [(whole, whole_counts), (split, split_counts)] = [NanoBatches::Never, NanoBatches::Always].map(|way| {
            let before = is_emulated().then(counts);
            let bits = bits(start(model, gpu, way, TOGETHER));
            let since = |own: flowrig_emulation::Counts| {
                [counts().kernel_launches - own.kernel_launches, counts().graph_launches - own.graph_launches]
            };
            (bits, before.map(since))
        });
        assert_eq!(whole, split, "{name} on {gpu}");
        if let Some(([whole_kernels, _], [kernels, graphs])) = whole_counts.zip(split_counts) {
            // The layers of a split step have twice the kernels. Its head does not, nor does a step of one row.
            assert!(4 * kernels > 5 * whole_kernels && graphs > 1, "{name}: {whole_counts:?}, {split_counts:?}");
        }
    }
}

#[test]
fn a_step_fails_if_a_nano_batch_does_not_wait_for_the_other() {
    let Some(gpu) = gpus().into_iter().next().filter(|_| is_emulated()) else { return };
    let mut run = start(&Model::open(HYBRID), &gpu, NanoBatches::Always, TOGETHER);
    let step = run.scheduler.schedule(&StepTimes::default()).unwrap();
    // Two waits start the second branch. The third is for the first nano-batch's first use of a cache.
    lose_wait(3);
    assert!(run.executor.submit(step).and_then(|()| run.executor.wait(Masks::new())).is_err());
    assert!(flowrig_emulation::last_fault().contains("race between streams"));
}

#[test]
fn the_tuner_finds_the_same_bits_runs_once_and_leaves_no_trace() {
    let Some(gpu) = gpus().into_iter().next() else { return };
    let folder = tempfile::tempdir().unwrap();
    let gpu = &Gpu { cache: DiskCache { folder: Some(folder.path().into()) }, ..gpu };
    let model = &Model::open(HYBRID);
    let schedule = Schedule { step_tokens: 128, tunes: true, ..TOGETHER };
    let stored_timings = || {
        let paths = std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
        let has_timing = |path: &_| String::from_utf8_lossy(&std::fs::read(path).unwrap()).contains("\"rows\":128");
        Vec::from_iter(paths.filter(has_timing).map(|path| std::fs::read(path).unwrap()))
    };
    let tuned = bits(start(model, gpu, NanoBatches::WhereFaster, schedule));
    let timings = stored_timings();
    assert_eq!(timings.len(), 1);
    start(model, gpu, NanoBatches::WhereFaster, schedule);
    assert!(stored_timings() == timings && tuned == bits(start(model, gpu, NanoBatches::Never, schedule)));
}
