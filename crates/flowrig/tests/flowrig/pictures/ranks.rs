//! Checks pictures in a model that is split over ranks, of which only the first has the tower.

use flowrig_interpreter::agreement::Bound;
use serde_json::from_value;

use super::*;
use crate::nccl;
use crate::ranks::{mpiexec, serve};

/// Checks the prompt's logprobs against Transformers. With a neighbour, the steps and microbatches are cut elsewhere,
/// and the bits of the prompt and of the reply must stay.
fn assert_agrees(mut server: Server, expected: &Value, bound: Bound) {
    let body = json!({
        "messages": expected["messages"], "max_tokens": 3, "ignore_eos": true, "temperature": 0, "logprobs": true,
        "prompt_logprobs": 0,
    });
    let choice = |salt: &str| server.post(CHAT, &with(&body, json!({"cache_salt": salt})))["choices"][0].take();
    let alone = choice("alone");
    let scored = items(&alone["prompt_logprobs"]).iter().zip(items(&expected["tokens"])).skip(1);
    let served = scored.map(|(entry, id)| entry[id.to_string()]["logprob"].clone());
    let [served, wanted] = [served.collect(), expected["logprobs"].clone()].map(from_value::<Vec<f32>>);
    bound.judge(&served.unwrap(), &wanted.unwrap()).unwrap_or_else(|failure| panic!("{failure}:\n{}", server.log));
    std::thread::scope(|scope| {
        let neighbour = scope.spawn(|| choice("first"));
        assert_eq!(choice("second"), alone);
        assert_eq!(neighbour.join().unwrap(), alone);
    });
    server.terminate();
    server.join();
}

#[test]
fn each_layout_agrees_with_transformers_and_keeps_its_bits() {
    let Some(mpiexec) = mpiexec() else { return };
    for (name, launcher_flags, flags) in [
        // The second stage adds DeepStack's rows too.
        ("qwen3_vl", "-n 3", "-pp 3"),
        ("qwen3_vl", "-n 2", "-tp 2"),
        ("qwen3_vl_moe", "-n 2", "--enable-expert-parallel"),
        // Steps end just after a crop, whose positions the indexer on the second stage still needs.
        ("qwen4_moe", "-n 2", "-pp 2 --max-num-batched-tokens 7 --max-num-seqs 2"),
        ("gemma3", "-n 4", "-tp 2 -pp 2"),
        // Its head attends, and its per-layer embeddings are made from the crops' rows.
        ("gemma4-clipped", "-n 2", "-tp 2"),
    ] {
        let model = copy_of(&format!("pictures/{name}"));
        let server = serve(&mpiexec, launcher_flags, &model, &format!("{flags} --dtype float32"));
        assert_agrees(server, &expected(model.path()), Bound::F32);
    }
}

#[test]
fn deepstack_is_added_between_sums_that_go_through_nccl() {
    let model = copy_of("pictures/qwen3_vl");
    let Some(server) = nccl::serve(&model, "-n 2", "-tp 2", &[]) else { return };
    assert!(server.log.contains(nccl::THROUGH_NCCL), "{}", server.log);
    assert_agrees(server, &expected(model.path()), Bound::BF16);
}
