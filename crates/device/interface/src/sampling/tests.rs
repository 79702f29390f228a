//! Checks the host's sampling against the textbook method. The GPU's tests then compare the GPU with the host.

use std::sync::Arc;

use flowrig_step::{Draw, History, Logprobs, Mask, NotFinite, Query, Sampling, Token, Want};

use super::*;

struct Scalar;

impl VectorMath for Scalar {
    fn max(&self, logits: &[f32]) -> f32 {
        logits.iter().copied().max_by(f32::total_cmp).unwrap()
    }

    fn exponentiate(&self, logits: &[f32], max: f32, scale: f32, weights: &mut [f32]) -> f32 {
        weights.iter_mut().zip(logits).for_each(|(weight, logit)| *weight = ((logit - max) * scale).exp());
        weights.iter().sum()
    }
}

fn sample(logits: &[f32], sampling: &Sampling, history: History, position: usize) -> Result<Token, NotFinite> {
    ask(logits, Draw { sampling: Arc::new(sampling.clone()), history, ..Draw::default() }, position)
}

fn ask(logits: &[f32], draw: Draw, position: usize) -> Result<Token, NotFinite> {
    let query = Query { position, want: Want::Sample(draw), logprobs: Some(2) };
    answer(&Scalar, logits, &query, logits.len())
}

/// Returns each token's probability by the textbook method, which sorts.
fn expected_distribution(logits: &[f32], sampling: &Sampling) -> Vec<f64> {
    let weight = |id: usize| f64::from(logits[id] / sampling.temperature).exp();
    let mut ids: Vec<usize> = (0..logits.len()).collect();
    ids.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let best = weight(ids[0]);
    ids.retain(|&id| weight(id) >= f64::from(sampling.min_p) * best);
    ids.truncate(if sampling.top_k == 0 { usize::MAX } else { sampling.top_k });
    let mut left = f64::from(sampling.top_p) * ids.iter().map(|&id| weight(id)).sum::<f64>();
    ids.retain(|&id| {
        let is_inside = left > 0.0;
        left -= weight(id);
        is_inside
    });
    let total: f64 = ids.iter().map(|&id| weight(id)).sum();
    (0..logits.len()).map(|id| if ids.contains(&id) { weight(id) / total } else { 0.0 }).collect()
}

#[test]
fn samples_follow_the_filtered_distribution() {
    const SAMPLES: usize = 6000;
    let logits: Vec<f32> = (0..150).map(|id| 4.0 * (id as f32 * 1.7).sin().powi(9)).collect();
    let cases = [(1.0, 0, 1.0, 0.0), (0.5, 9, 1.0, 0.0), (1.5, 0, 0.6, 0.0), (1.0, 0, 1.0, 0.3), (0.8, 12, 0.7, 0.1)];
    for (temperature, top_k, top_p, min_p) in cases.into_iter().chain([(1.0, 999, 1e-9, 0.0), (1.0, 0, 0.9, 1.0)]) {
        let sampling = Sampling { temperature, top_k, top_p, min_p, seed: 5, ..Sampling::default() };
        let mut counts = vec![0.0; logits.len()];
        for position in 0..SAMPLES {
            counts[sample(&logits, &sampling, History::default(), position).unwrap().id as usize] += 1.0;
        }
        for (id, share) in expected_distribution(&logits, &sampling).into_iter().enumerate() {
            let expected = share * SAMPLES as f64;
            let limit = if share == 0.0 { 0.0 } else { 4.5 * expected.sqrt() + 2.0 };
            assert!((counts[id] - expected).abs() <= limit, "{sampling:?}: {id} came {} times", counts[id]);
        }
    }
}

/// Runs tasks backwards, as if there were so many threads.
struct Backwards(usize);

impl Threads for Backwards {
    fn count(&self) -> usize {
        self.0
    }

    fn for_each<T: Send>(&mut self, items: &mut [T], work: impl Fn(&mut T) + Sync) {
        items.iter_mut().rev().for_each(work);
    }
}

#[test]
fn a_row_of_many_segments_gives_the_textbook_token_on_any_threads() {
    const TOKENIZER_LEN: usize = 2500;
    let logits: Vec<f32> = (0..3200).map(|id| 9.0 * (id as f32 * 1.7).sin().powi(31) + (id as f32).cos()).collect();
    // The mask leaves nothing of the second segment.
    let allowed = Vec::from_iter((0..TOKENIZER_LEN as u32).filter(|id| id % 3 > 0 && !(500..1100).contains(id)));
    let mut edited = vec![f32::NEG_INFINITY; TOKENIZER_LEN];
    allowed.iter().for_each(|&id| edited[id as usize] = logits[id as usize]);
    edited[2000] += 9.0;
    let cases = [(1.0, 0, 1.0, 0.0), (2.0, 3, 1.0, 0.0), (1.0, 70, 0.8, 0.0), (1.0, 0, 0.99, 0.0), (1.0, 0, 1.0, 0.1)];
    for (temperature, top_k, top_p, min_p) in cases {
        let logit_bias = [(2000, 9.0)].into();
        let sampling = Arc::new(Sampling { temperature, top_k, top_p, min_p, logit_bias, ..Sampling::default() });
        let draw = Draw { sampling: Arc::clone(&sampling), mask: Some(Mask::allowing(&allowed)), ..Draw::default() };
        let query = |position| Query { position, want: Want::Sample(draw.clone()), logprobs: Some(3) };
        let queries = Vec::from_iter((0..20).map(query));
        let rows = queries.iter().map(|query| (&logits[..], query));
        let answers = answer_all(&Scalar, &mut Backwards(3), rows, TOKENIZER_LEN);
        let shares = expected_distribution(&edited, &sampling);
        for (query, together) in queries.iter().zip(answers) {
            assert_eq!(together, answer(&Scalar, &logits, query, TOKENIZER_LEN));
            let Token { id, logprobs } = together.unwrap();
            let left = random::uniform(&sampling, query.position) - shares[..id as usize].iter().sum::<f64>();
            assert!((-1e-6..shares[id as usize] + 1e-6).contains(&left), "{sampling:?}: {id}");
            let Logprobs { own, rank, .. } = logprobs.unwrap();
            let sum: f64 = logits.iter().map(|&other| f64::from(other - logits[id as usize]).exp()).sum();
            assert!((f64::from(own) + sum.ln()).abs() < 1e-4);
            assert_eq!(rank as usize, 1 + logits.iter().filter(|&&other| other > logits[id as usize]).count());
        }
    }
}

#[test]
fn the_seed_and_the_choice_each_change_the_samples() {
    let samples = |seed, choice| -> Vec<u32> {
        let sampling = Sampling { seed, choice, ..Sampling::default() };
        (0..20).map(|position| sample(&[0.0; 100], &sampling, History::default(), position).unwrap().id).collect()
    };
    assert_eq!(samples(1, 0), samples(1, 0));
    assert!(samples(1, 0) != samples(2, 0) && samples(1, 0) != samples(1, 1) && samples(1, 0) != samples(0, 1));
}

#[test]
fn each_penalty_counts_the_right_tokens() {
    let history = History { tokens: vec![0, 1, 2, 1, 2, 2], prompt_len: 2 };
    let penalised = |repetition_penalty, presence_penalty, frequency_penalty| {
        let sampling = Sampling { repetition_penalty, presence_penalty, frequency_penalty, ..Sampling::default() };
        let draw = Draw { sampling: Arc::new(sampling), history: history.clone(), ..Draw::default() };
        let Recipe { edits, penalties, .. } = &Recipe::new(&draw, 6, 4);
        let logits = segments::Logits { values: &[4.0, -4.0, 4.0, 4.0], edits, penalties, mask: None };
        logits.segment(0, &mut [0.0; _]).to_vec()
    };
    assert_eq!(penalised(2.0, 0.0, 0.0), [2.0, -8.0, 2.0, 4.0]);
    assert_eq!(penalised(1.0, 0.5, 0.0), [4.0, -4.5, 3.5, 4.0]);
    assert_eq!(penalised(2.0, 0.5, 1.0), [2.0, -9.5, -1.5, 4.0]);
}

#[test]
fn logprobs_are_those_from_before_penalties_and_temperature() {
    let logits = [0.2f32.ln(), 0.5f32.ln(), 0.3f32.ln()];
    let sampling = Sampling { temperature: 0.0, presence_penalty: -2.0, ..Sampling::default() };
    let Token { id, logprobs } = sample(&logits, &sampling, History { tokens: vec![0], prompt_len: 0 }, 1).unwrap();
    let Logprobs { own, rank, top } = logprobs.unwrap();
    assert_eq!((id, top[0].0, top[1].0, top.len(), rank), (0, 1, 2, 2, 3));
    assert!((own - logits[0]).abs() < 1e-6 && (top[0].1 - logits[1]).abs() < 1e-6);
}

#[test]
fn ids_beyond_the_tokenizer_are_scored_but_never_sampled() {
    for temperature in [0.0, 1.0] {
        let want = Want::Sample(Draw {
            sampling: Arc::new(Sampling { temperature, ..Sampling::default() }),
            ..Draw::default()
        });
        let token = answer(&Scalar, &[0.0, 1.0, 50.0], &Query { position: 1, want, logprobs: Some(1) }, 2).unwrap();
        assert!(token.id < 2 && token.logprobs.unwrap().top[0].0 == 2);
    }
}

#[test]
fn broken_logits_give_no_token_and_extreme_settings_do() {
    for broken in [f32::NAN, f32::INFINITY] {
        assert_eq!(sample(&[0.0, broken], &Sampling::default(), History::default(), 1), Err(NotFinite));
    }
    for (temperature, repetition_penalty) in [(1e-30, 1.0), (1e30, 1.0), (1.0, 1e-44), (1e30, f32::MAX)] {
        let sampling = Sampling { temperature, repetition_penalty, top_p: 0.5, ..Sampling::default() };
        assert!(sample(&[5.0, -5.0], &sampling, History { tokens: vec![0, 1], prompt_len: 2 }, 2).is_ok());
    }
}

#[test]
fn masks_and_bans_decide_what_is_sampled_but_not_its_logprob() {
    let sampled = |mask: &[u32], banned: &[u32]| {
        let draw = Draw { mask: Some(Mask::allowing(mask)), banned: banned.into(), ..Draw::default() };
        let tokens = (0..200).map(|position| ask(&[0.0; 100], draw.clone(), position).unwrap());
        let checked = tokens.inspect(|token| assert_eq!(token.logprobs.as_ref().unwrap().own, -(100f32.ln())));
        Vec::from_iter(checked.map(|token| token.id).collect::<std::collections::BTreeSet<_>>())
    };
    assert_eq!(sampled(&[3, 31, 64], &[]), [3, 31, 64]);
    assert_eq!(sampled(&[3, 31, 64], &[31, 500]), [3, 64]);
    assert_eq!(sampled(&[3], &[3, 3]), [3]);
}
