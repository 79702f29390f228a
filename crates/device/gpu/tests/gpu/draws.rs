use std::sync::Arc;

use flowrig_cpu::{HostMath, Isa};
use flowrig_gpu::Gpu;
use flowrig_model::{Device, sampling};
use flowrig_scheduler::{Draw, History, Mask, NotFinite, Query, Sampling, Token, Want};
use rand::prelude::*;

use crate::{adapters_by, assert_close, matrix, values};

const ROWS: usize = 96;

fn query(random: &mut StdRng, vocab_size: usize) -> Query {
    let mut ids = |share: f64, most: usize| {
        let count = if random.random_bool(share) { random.random_range(1..=most) } else { 0 };
        Vec::from_iter((0..count).map(|_| random.random_range(0..vocab_size as u32)))
    };
    let (biased, allowed, masked, banned, seen) =
        (ids(0.2, 9), ids(0.1, vocab_size), ids(0.2, vocab_size), ids(0.2, 5), ids(0.3, 400));
    let logprob_ids = ids(0.3, 300).into();
    let mask = |ids: Vec<u32>| (!ids.is_empty()).then(|| Mask::allowing(&ids));
    let sampling = Sampling {
        temperature: *[0.0, 1.0, 0.01, 0.7, 3.0].choose(random).unwrap(),
        top_k: *[0, 0, 0, 1, 2, 40, 300, 5000].choose(random).unwrap(),
        top_p: *[1.0, 1.0, 0.0001, 0.51, 0.93].choose(random).unwrap(),
        min_p: *[0.0, 0.0, 0.0, 0.05, 1.0].choose(random).unwrap(),
        repetition_penalty: *[1.0, 2.0, 0.5].choose(random).unwrap(),
        presence_penalty: 0.5,
        frequency_penalty: -0.25,
        logit_bias: biased.into_iter().map(|id| (id, random.random_range(-4..8) as f32)).collect(),
        allowed: mask(allowed),
        seed: random.random(),
        choice: 0,
    };
    let history = History { prompt_len: seen.len() / 2, tokens: seen };
    let draw = Want::Sample(Draw { sampling: Arc::new(sampling), history, banned, mask: mask(masked), logprob_ids });
    let want = if random.random_bool(0.1) { Want::Score(random.random_range(0..vocab_size as u32)) } else { draw };
    Query { position: 5, want, logprobs: *[None, None, Some(0), Some(1), Some(20), Some(700)].choose(random).unwrap() }
}

/// What must be equal, and what may differ by rounding.
fn split(answer: Result<Token, NotFinite>) -> (Option<Vec<u32>>, Vec<f32>) {
    let Ok(Token { id, logprobs }) = answer else { return (None, Vec::new()) };
    let all = logprobs.into_iter().flat_map(|own| [(own.rank, own.own)].into_iter().chain(own.top));
    let (ids, logprobs): (Vec<_>, _) = [(id, -1.0)].into_iter().chain(all).unzip();
    (Some(ids), logprobs)
}

#[test]
fn whole_vocabularies_of_logprobs_come_back_for_more_rows_than_one_buffer_of_scores_holds() {
    const VOCAB_SIZE: usize = 60_000;
    for adapter in adapters_by(|features| features.subgroups) {
        let (mut gpu, random) = (Gpu::new(&adapter).unwrap(), &mut StdRng::seed_from_u64(5));
        let mut logits = values(random, 10 * VOCAB_SIZE);
        let sampling = Arc::new(Sampling { temperature: 0.0, logit_bias: [(7, 0.1)].into(), ..Sampling::default() });
        let want = Want::Sample(Draw { sampling, ..Draw::default() });
        let query = Query { position: 5, want, logprobs: Some(VOCAB_SIZE) };
        let mut buffer = matrix(&mut gpu, VOCAB_SIZE, &logits);
        gpu.answer(&mut buffer, &[&query; 10], VOCAB_SIZE);
        let answers = gpu.end_step().and_then(|step| gpu.wait(step)).unwrap();
        assert_eq!(answers.len(), 10);
        for (row, answer) in logits.chunks_mut(VOCAB_SIZE).zip(answers) {
            let expected = sampling::answer(&HostMath(Isa::available()[0]), row, &query, VOCAB_SIZE);
            let ((ids, logprobs), (expected_ids, expected_logprobs)) = (split(answer), split(expected));
            assert!(ids == expected_ids && logprobs.len() == VOCAB_SIZE + 2);
            assert_close(&logprobs, &expected_logprobs, 1e-5, "all logprobs");
        }
    }
}

#[test]
fn answers_are_those_of_the_host() {
    for adapter in adapters_by(|features| features.subgroups) {
        let (mut gpu, random) = (Gpu::new(&adapter).unwrap(), &mut StdRng::seed_from_u64(4));
        // Whole numbers make ties at every edge.
        for (vocab_size, drawable, grain) in
            [(3, 1, 1.0), (64, 61, 1.0), (1030, 1025, 1.0), (1024, 1024, 1e3), (9000, 9000, 1e3)]
        {
            let rounded = |value: f32| (8.0 * value * grain).round() / grain + 0.0;
            let mut logits = Vec::from_iter(values(random, ROWS * vocab_size).into_iter().map(rounded));
            (0..4).for_each(|row| logits[row * vocab_size + vocab_size - 1] = [f32::NAN, f32::INFINITY][row % 2]);
            let queries = Vec::from_iter((0..ROWS).map(|_| query(random, vocab_size)));
            for (logits, queries) in logits.chunks(60 * vocab_size).zip(queries.chunks(60)) {
                let mut buffer = matrix(&mut gpu, vocab_size, logits);
                gpu.answer(&mut buffer, &Vec::from_iter(queries), drawable);
            }
            let answers = gpu.end_step().and_then(|step| gpu.wait(step)).unwrap();
            assert!(answers.len() == ROWS && answers[..4].iter().all(Result::is_err));
            for ((row, query), answer) in logits.chunks_mut(vocab_size).zip(&queries).zip(answers) {
                let expected = sampling::answer(&HostMath(Isa::available()[0]), row, query, drawable);
                let ((ids, logprobs), (expected_ids, expected_logprobs)) = (split(answer), split(expected));
                assert_eq!(ids, expected_ids, "{vocab_size}: {query:?}");
                assert_close(&logprobs, &expected_logprobs, 1e-5, query);
            }
        }
    }
}
