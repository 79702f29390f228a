//! Checks that a device answers queries as the host does.

use std::fmt::Debug;
use std::sync::Arc;

use flowrig_device::{Answer, Executable, Submission};
use flowrig_step::{Draw, History, Mask, Query, Sampling, Token, Want};
use rand::prelude::*;

use super::{Load, Model, assert_close, values};

const ROWS: usize = 96;
/// A step's queries are sampled in groups of this many, as those of a head with this many rows would be.
const HEAD_ROWS: usize = 60;

/// Returns a model that has only a buffer of logits for each of these vocabularies.
pub fn model(vocab_sizes: &[usize]) -> Model {
    let mut model = Model::new(ROWS);
    vocab_sizes.iter().for_each(|&vocab_size| _ = model.buffer(vocab_size));
    model
}

/// Submits a step that answers each query from its row of `logits`.
fn submit(
    executable: &mut dyn Executable,
    buffer: usize,
    logits: &[f32],
    queries: &[Query],
    tokenizer_len: usize,
) -> Submission {
    for (logits, queries) in logits.chunks(HEAD_ROWS * logits.len() / queries.len()).zip(queries.chunks(HEAD_ROWS)) {
        executable.write_rows(buffer, 0..queries.len(), logits);
        executable.sample(buffer, &Vec::from_iter(queries), tokenizer_len);
    }
    executable.submit().unwrap()
}

/// Answers each query from its row of `logits`, in a step of their own.
pub fn answer(
    executable: &mut dyn Executable,
    buffer: usize,
    logits: &[f32],
    queries: &[Query],
    tokenizer_len: usize,
) -> Vec<Answer> {
    let step = submit(executable, buffer, logits, queries, tokenizer_len);
    let answers = executable.wait(step).unwrap();
    assert_eq!(answers.len(), queries.len());
    answers
}

fn query(random: &mut StdRng, vocab_size: usize) -> Query {
    let mut ids = |share: f64, most: usize| {
        let count = if random.random_bool(share) { random.random_range(1..=most) } else { 0 };
        Vec::from_iter((0..count).map(|_| random.random_range(0..vocab_size as u32)))
    };
    let biased = ids(0.2, 9);
    let allowed = ids(0.1, vocab_size);
    let masked = ids(0.2, vocab_size);
    let banned = ids(0.2, 5);
    let seen = ids(0.3, 400);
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

/// Splits an answer into its ids and ranks, which must be equal, and its logprobs, which may differ by rounding.
fn split(answer: Answer) -> (Option<Vec<u32>>, Vec<f32>) {
    let Ok(Token { id, logprobs }) = answer else { return (None, Vec::new()) };
    let all = logprobs.into_iter().flat_map(|own| [(own.rank, own.own)].into_iter().chain(own.top));
    let (ids, logprobs): (Vec<_>, _) = [(id, -1.0)].into_iter().chain(all).unzip();
    (Some(ids), logprobs)
}

#[track_caller]
pub fn assert_same_answer(actual: Answer, expected: Answer, case: impl Debug) {
    let (ids, logprobs) = split(actual);
    let (expected_ids, expected_logprobs) = split(expected);
    assert_eq!(ids, expected_ids, "{case:?}");
    assert_close(&logprobs, &expected_logprobs, 1e-5, case);
}

/// Asks for whole vocabularies of logprobs, for more rows than one buffer of scores holds.
pub fn check_whole_vocabularies(load: Load) {
    const VOCAB_SIZE: usize = 60_000;
    let model = model(&[VOCAB_SIZE]);
    let logits = values(&mut StdRng::seed_from_u64(5), 10 * VOCAB_SIZE);
    let sampling = Arc::new(Sampling { temperature: 0.0, logit_bias: [(7, 0.1)].into(), ..Sampling::default() });
    let want = Want::Sample(Draw { sampling, ..Draw::default() });
    let queries = vec![Query { position: 5, want, logprobs: Some(VOCAB_SIZE) }; 10];
    let expected = answer(model.interpreted().as_mut(), 0, &logits, &queries, VOCAB_SIZE);
    for (actual, expected) in answer(load(&model).as_mut(), 0, &logits, &queries, VOCAB_SIZE).into_iter().zip(&expected)
    {
        let (ids, logprobs) = split(actual);
        let (expected_ids, expected_logprobs) = split(expected.clone());
        assert!(ids == expected_ids && logprobs.len() == VOCAB_SIZE + 2);
        assert_close(&logprobs, &expected_logprobs, 1e-5, "all logprobs");
    }
}

/// Compares the answers to random queries with the host's. Each case has the size of a vocabulary, that of a tokenizer,
/// and the steps in one unit of a logit. Whole numbers make ties at every edge.
pub fn check_answers(load: Load, cases: &[(usize, usize, f32)]) {
    let model = model(&Vec::from_iter(cases.iter().map(|&(vocab_size, ..)| vocab_size)));
    let mut sides = [load(&model), model.interpreted()];
    let random = &mut StdRng::seed_from_u64(4);
    for (buffer, &(vocab_size, tokenizer_len, grain)) in cases.iter().enumerate() {
        let rounded = |value: f32| (8.0 * value * grain).round() / grain + 0.0;
        let mut logits = Vec::from_iter(values(random, ROWS * vocab_size).into_iter().map(rounded));
        (0..4).for_each(|row| logits[row * vocab_size + vocab_size - 1] = [f32::NAN, f32::INFINITY][row % 2]);
        let queries = Vec::from_iter((0..ROWS).map(|_| query(random, vocab_size)));
        let [actual, expected] =
            sides.each_mut().map(|side| answer(side.as_mut(), buffer, &logits, &queries, tokenizer_len));
        assert!(actual[..4].iter().all(Result::is_err));
        for ((query, actual), expected) in queries.iter().zip(actual).zip(expected) {
            assert_same_answer(actual, expected, (vocab_size, query));
        }
    }
}

/// Checks over so many `steps` that awaited tokens are penalised as the tokens that they stand for. In so small a
/// vocabulary, each is often in the prompt, in the output, among the biases or among the others, and often in none.
pub fn check_awaited_tokens(load: Load, steps: usize) {
    const VOCAB_SIZE: usize = 12;
    let mut gpu = load(&model(&[VOCAB_SIZE]));
    let random = &mut StdRng::seed_from_u64(7);
    let mut ids =
        |most| Vec::from_iter((0..random.random_range(0..=most)).map(|_| random.random_range(0..VOCAB_SIZE as u32)));
    let draws = Vec::from_iter((0..ROWS).map(|row| {
        let sampling = Sampling {
            repetition_penalty: [1.0, 3.0, 0.4][row % 3],
            presence_penalty: [0.0, -1.1][row % 2],
            frequency_penalty: -0.7,
            logit_bias: ids(4).into_iter().map(|id| (id, 1.3)).collect(),
            ..Sampling::default()
        };
        let prompt = ids(5);
        let history = History { prompt_len: prompt.len(), tokens: [prompt, ids(5)].concat() };
        Draw { sampling: Arc::new(sampling), history, ..Draw::default() }
    }));
    // Each row awaits the answers of the row at the other end, which lies in another group.
    let queries = |position, last_tokens: &dyn Fn(usize) -> Vec<u32>| {
        Vec::from_iter(draws.iter().cloned().enumerate().map(|(row, mut draw)| {
            draw.history.tokens.extend(last_tokens(ROWS - 1 - row));
            Query { position, want: Want::Sample(draw), logprobs: Some(1) }
        }))
    };
    let mut changed = 0;
    for position in 0..steps {
        let earlier = [100, 200, 300].map(|offset| {
            let mut logits = values(random, ROWS * VOCAB_SIZE);
            logits[0] = f32::NAN;
            let first_id = gpu.next_answer_id();
            (first_id, submit(gpu.as_mut(), 0, &logits, &queries(position + offset, &|_| Vec::new()), VOCAB_SIZE))
        });
        let logits = values(random, ROWS * VOCAB_SIZE);
        let awaited = |row: usize| earlier[..=row % 3].iter().map(|(first_id, _)| first_id + row as u32).collect();
        let ahead = submit(gpu.as_mut(), 0, &logits, &queries(position, &awaited), VOCAB_SIZE);
        let ahead = gpu.wait(ahead).unwrap();
        let earlier = earlier.map(|(_, step)| gpu.wait(step).unwrap());

        // A row that has failed gives no token, and so adds nothing to a history.
        let known = |row: usize| earlier[..=row % 3].iter().flat_map(|step| &step[row]).map(|own| own.id).collect();
        assert_eq!(ahead, answer(gpu.as_mut(), 0, &logits, &queries(position, &known), VOCAB_SIZE));
        let uncounted = answer(gpu.as_mut(), 0, &logits, &queries(position, &|_| Vec::new()), VOCAB_SIZE);
        changed += ahead.iter().zip(uncounted).filter(|(ahead, uncounted)| *ahead != uncounted).count();
    }
    assert!(changed > 5 * steps, "the awaited tokens decide only {changed} answers");
}
