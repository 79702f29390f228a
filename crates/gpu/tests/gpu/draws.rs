use std::sync::Arc;

use flowrig_cpu::{HostMath, Isa};
use flowrig_gpu::{Adapter, Gpu};
use flowrig_model::{Device, sampling};
use flowrig_scheduler::{Draw, NotFinite, Query, Sampling, Want};
use rand::prelude::*;

use crate::{NO_CACHE, matrix, values};

#[test]
fn draws_are_those_of_the_host() {
    for adapter in Adapter::for_tests() {
        let (mut gpu, random) = (Gpu::new(&adapter).unwrap(), &mut StdRng::seed_from_u64(4));
        for (vocab_size, drawable) in [(3, 1), (64, 61), (1030, 1025), (9000, 9000)] {
            // Whole numbers make ties for the likeliest.
            let mut logits: Vec<f32> =
                values(random, 40 * vocab_size).into_iter().map(|value| (8.0 * value).round()).collect();
            (logits[vocab_size - 1], logits[vocab_size]) = (f32::NAN, f32::INFINITY);
            let query = |row: usize| {
                let (temperature, top_p) = ([0.0, 1.0, 0.01, 3.0][row % 4], if row % 7 == 6 { 0.5 } else { 1.0 });
                let sampling = Sampling { temperature, top_p, seed: row as u64, ..Sampling::default() };
                Query {
                    position: 5,
                    want: Want::Sample(Draw { sampling: Arc::new(sampling), ..Draw::default() }),
                    logprobs: (row == 9).then_some(2),
                }
            };
            let queries: Vec<Query> = (0..40).map(query).collect();
            let mut buffer = matrix(&mut gpu, vocab_size, &logits);
            gpu.cache(&[&flowrig_model::Attention::plain(crate::attention::spec(), 0, 0)], NO_CACHE).unwrap();
            let answers = gpu.answer(&mut buffer, &queries.iter().collect::<Vec<_>>(), drawable).unwrap();

            let on_host = |(row, query)| sampling::answer(&HostMath(Isa::available()[0]), row, query, drawable);
            assert_eq!(answers, logits.chunks_mut(vocab_size).zip(&queries).map(on_host).collect::<Vec<_>>());
            assert_eq!(answers[..2], [Err(NotFinite), Err(NotFinite)]);
        }
    }
}
