//! Checks disaggregated serving, in which one worker does the prefill and another the decode.

use std::net::TcpListener;

use serde_json::{Value, json};

use super::wire::{Fault, Network};
use super::*;
use crate::families::family;
use crate::ranks;

const SECRET: [&str; 2] = ["--cluster-secret", "sixteen letters!"];
const IMPORTED: &str = "flowrig_kv_imported_tokens_total";
const FAILED: &str = "flowrig_kv_failed_transfers_total";

struct Pair {
    alone: Server,
    prefill: Server,
    decode: Server,
    router: Server,
    /// The network that leads to the prefill worker.
    network: Network,
}

impl Pair {
    fn start(model: impl AsRef<Path>, flags: &[&str], prefill_flags: &[&str], decode_flags: &[&str]) -> Self {
        let start = |own: &[&str]| {
            let mut command = worker_command(&model, &[&SECRET, &["--kv-transfer-timeout", "60"], flags, own].concat());
            let variables = flags.contains(&"gpu").then(gpu_variables).flatten();
            Server::start(command.envs(variables.unwrap_or_default())).unwrap()
        };
        let prefill = start(&[&["--role", "prefill"], prefill_flags].concat());
        let decode = start(&[&["--role", "decode", "--split-min-tokens", "32"], decode_flags].concat());
        let network = Network::default();
        let router = router(&[&network.wire(&prefill), &decode.url], &SECRET);
        Self { alone: start(&[]), prefill, decode, router, network }
    }

    /// Checks that a split request gets the same bits as an unsplit one, and returns how many tokens were imported.
    fn ask(&self, prompt: &[usize], changes: Value) -> usize {
        let body = with(&json!({"prompt": prompt, "max_tokens": 6, "seed": 1, "logprobs": 2}), changes);
        let before = self.decode.metric(IMPORTED);
        assert_eq!(reply(&self.router, COMPLETIONS, &body, true), reply(&self.alone, COMPLETIONS, &body, true));
        (self.decode.metric(IMPORTED) - before) as usize
    }

    fn await_empty_pools(&self) {
        wait_until(|| [&self.prefill, &self.decode].iter().all(|worker| worker.metric("kv_cache_usage_perc") == 0.0));
    }
}

#[test]
fn only_what_is_long_and_uncached_moves_and_the_bits_are_the_same() {
    let pair = Pair::start(
        fixture("chat-bf16"),
        &[],
        &["--max-num-batched-tokens", "50"],
        &["--max-num-batched-tokens", "20"],
    );
    assert_eq!(pair.ask(&tokens(1, 31), json!({})), 0);
    assert_eq!(pair.ask(&tokens(2, 161), json!({})), 160);
    assert_eq!(pair.ask(&tokens(2, 180), json!({})), 0);
    assert_eq!(pair.ask(&tokens(2, 256), json!({})), 240 - 176);
    assert_eq!(pair.ask(&tokens(2, 100), json!({"cache_salt": "other"})), 96);
    assert_eq!(pair.ask(&tokens(3, 100), json!({"n": 5})), 96, "choices share one transfer");
    assert_eq!(pair.ask(&tokens(4, 100), json!({"structured_outputs": {"regex": "[a-c]{5}"}})), 96);
    assert_eq!(pair.ask(&tokens(5, 100), json!({"echo": true})), 0, "scores are not in the KV");
    pair.prefill.complete(&json!({"prompt": tokens(6, 300), "max_tokens": 1}));
    assert_eq!(pair.ask(&tokens(6, 300), json!({})), 288);
    assert!(
        pair.prefill.metric("prefix_cache_hits_total") >= 288.0
            && pair.prefill.metric("generation_tokens_total") == 1.0
    );
    assert_eq!([pair.decode.metric(FAILED), pair.prefill.metric(FAILED)], [0.0; 2]);
    pair.await_empty_pools();
}

#[test]
fn it_works_with_windows_and_with_every_kind_of_cache() {
    let (chat, windowed) = (fixture("chat-bf16"), copy_of("chat-bf16"));
    edit_json(
        &windowed.path().join("config.json"),
        json!({"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 24}),
    );
    let draft = json!({"model": chat}).to_string();
    let head = json!({"model": fixture("drafters/eagle3-specforge")}).to_string();
    let mut setups = vec![
        (windowed.path(), vec!["--max-num-batched-tokens", "40"]),
        (&chat, vec!["-q", "int8", "--kv-cache-dtype", "int4", "--block-size", "32"]),
        (&chat, vec!["--no-enable-prefix-caching", "--speculative-config", &draft]),
        (&chat, vec!["--speculative-config", &head]),
    ];
    setups.extend(gpu_variables().map(|_| (&*chat, vec!["--device", "gpu"])));
    for (model, flags) in setups {
        let pair = Pair::start(model, &flags, &[], &[]);
        assert_eq!(pair.ask(&tokens(1, 130), json!({})), 128, "{flags:?}");
        assert!(pair.ask(&tokens(1, 200), json!({})) >= 64, "{flags:?}");
    }
}

#[test]
fn a_recurrent_state_moves_with_its_blocks() {
    let (model, _) = family("lfm2");
    let pair = Pair::start(&model, &[], &["--max-num-batched-tokens", "50"], &[]);
    let prompt = Vec::from_iter((0..240).map(|index| 3 + index * 7 % 90));
    assert_eq!(pair.ask(&prompt[..130], json!({"n": 2})), 128);
    assert!(pair.ask(&prompt, json!({})) >= 96);
    assert_eq!(pair.decode.metric(FAILED), 0.0);
    pair.await_empty_pools();
}

#[test]
fn groups_of_ranks_move_kv_if_they_have_the_same_layout() {
    let Some(mpiexec) = ranks::mpiexec() else { return };
    // LFM2 has states beside its blocks.
    for (model, prefill_layout, layout, imported) in [
        (copy_of("chat-bf16"), "-tp 2", "-tp 2", 128),
        (copy_of("chat-bf16"), "-pp 2", "-pp 2", 128),
        (family("lfm2").0, "-tp 2", "-tp 2", 128),
        (family("lfm2").0, "-pp 2", "-pp 2", 128),
        (copy_of("chat-bf16"), "-pp 2", "-tp 2", 0),
    ] {
        let start = |layout: &str, role: &str| {
            let shared = format!("--cluster-secret '{}' --kv-transfer-timeout 60 --threads 1", SECRET[1]);
            let flags = format!("{layout} {role} {shared} --distributed-timeout-seconds 60");
            ranks::serve(&mpiexec, "-n 2", &model, &flags)
        };
        let prefill = start(prefill_layout, "--role prefill --max-num-batched-tokens 50");
        let decode = start(layout, "--role decode --split-min-tokens 32");
        let router = router(&[&prefill.url, &decode.url], &SECRET);
        let pair = Pair { alone: start(layout, ""), prefill, decode, router, network: Network::default() };
        let prompt = Vec::from_iter((0..130).map(|index| 5 + index * 7 % 90));
        assert_eq!(pair.ask(&prompt, json!({})), imported, "{prefill_layout} to {layout}");
        let [.., decode_log] = [pair.alone, pair.prefill, pair.decode].map(|mut group| {
            group.terminate();
            group.join()
        });
        assert_eq!(decode_log.contains("on ranks with -tp 1 -pp 2 for prefill"), imported == 0, "{decode_log}");
    }
}

/// The last stage's GPU cannot copy its cache while it waits to send a step's rows back.
#[test]
fn a_pipeline_on_nccl_exports_its_cache_between_steps() {
    let (model, _) = family("qwen2");
    let start = |role: &str| {
        let flags = format!("-pp 2 {role} --cluster-secret '{}' --kv-transfer-timeout 60", SECRET[1]);
        crate::nccl::serve(&model, "-n 2", &flags, &[])
    };
    let groups = ["--role prefill", "--role decode --split-min-tokens 32", ""].map(start);
    let [Some(prefill), Some(decode), Some(alone)] = groups else { return };
    assert!(prefill.log.contains(crate::nccl::THROUGH_NCCL), "{}", prefill.log);
    let router = router(&[&prefill.url, &decode.url], &SECRET);
    let pair = Pair { alone, prefill, decode, router, network: Network::default() };
    assert_eq!(pair.ask(&Vec::from_iter((0..130).map(|index| 5 + index * 7 % 90)), json!({})), 128);
    for mut group in [pair.alone, pair.prefill, pair.decode] {
        group.terminate();
        group.join();
    }
}

#[test]
fn a_transfer_that_fails_is_made_up_for() {
    let pair =
        Pair::start(fixture("chat-bf16"), &[], &["--max-num-batched-tokens", "32"], &["--kv-transfer-timeout", "3"]);
    let faults = [Fault::Cut(0), Fault::Cut(30_000), Fault::Flip(500), Fault::Flip(30_000), Fault::Stall(30_000)];
    for (index, fault) in faults.into_iter().enumerate() {
        pair.network.log().faults = [fault].into();
        assert!(pair.ask(&tokens(index, 200), json!({"n": 2})) <= 64, "{fault:?}");
        assert_eq!(pair.decode.metric(FAILED), index as f64 + 1.0);
        pair.await_empty_pools();
    }
    pair.prefill.signal("KILL");
    assert_eq!(pair.ask(&tokens(9, 200), json!({})), 0);
}

#[test]
fn a_prefill_worker_serves_alone_if_it_must() {
    let pair = Pair::start(fixture("chat-bf16"), &[], &[], &[]);
    pair.decode.signal("KILL");
    let body = json!({"prompt": tokens(1, 100), "seed": 1});
    assert_eq!(reply(&pair.router, COMPLETIONS, &body, true), reply(&pair.alone, COMPLETIONS, &body, true));
}

#[test]
fn both_pools_get_their_blocks_back_when_a_client_leaves_or_a_receiver_stalls() {
    let model = long_model();
    let pair = Pair::start(&model, &["--kv-cache-dtype", "float32"], &["--kv-transfer-timeout", "1"], &[]);
    let body = json!({"prompt": tokens(1, 60_000), "max_tokens": 1});
    let stream = pair.router.open(COMPLETIONS, &body);
    wait_until(|| pair.decode.metric(IMPORTED) > 0.0);
    drop(stream);
    pair.await_empty_pools();
    wait_until(|| pair.prefill.metric(FAILED) == 1.0);

    // The transfer is larger than the sockets' buffers, and stalls without either side closing it.
    pair.network.log().faults = [Fault::Stall(1000)].into();
    let _stream = pair.router.open(COMPLETIONS, &body);
    wait_until(|| pair.prefill.metric(FAILED) == 2.0 && pair.prefill.metric("kv_cache_usage_perc") == 0.0);
    assert_eq!(pair.decode.metric(FAILED), 0.0);
}

#[test]
fn workers_that_differ_exchange_nothing_and_say_why() {
    let other_secret = ["--cluster-secret", "another of the same"];
    for (flags, words) in [
        (&["-q", "int8"], "the weights' format: int8 for prefill"),
        (&["--kv-cache-dtype", "float16"], "--kv-cache-dtype"),
        (&other_secret, "cluster secret"),
    ] {
        let mut pair = Pair::start(fixture("chat-bf16"), &[], flags, &[]);
        assert_eq!(pair.ask(&tokens(1, 100), json!({})), 0);
        pair.decode.terminate();
        let log = pair.decode.join();
        assert!(log.contains(words), "{log}");
    }
}

#[test]
fn the_kv_of_a_fine_tune_is_not_imported() {
    let tuned = fine_tuned(copy_of("chat-bf16"));
    let prefill = worker(&tuned, &[&SECRET[..], &["--role", "prefill"]].concat());
    let decode = worker(fixture("chat-bf16"), &[&SECRET[..], &["--role", "decode"]].concat());
    router(&[&prefill.url, &decode.url], &SECRET).complete(&json!({"prompt": tokens(1, 200), "max_tokens": 1}));
    assert_eq!([decode.metric(IMPORTED), decode.metric(FAILED)], [0.0, 1.0]);
}

#[test]
fn keys_share_no_cache_on_either_worker() {
    let pair = Pair::start(fixture("chat-bf16"), &[], &[], &[]);
    let router = router(&[&pair.prefill.url, &pair.decode.url], &[&SECRET[..], &["--api-key", "a", "b"]].concat());
    for key in ["a", "b"] {
        cached_tokens(&router, key, json!({}));
    }
    assert_eq!([pair.decode.metric(IMPORTED), pair.prefill.metric("prefix_cache_hits_total")], [2.0 * 96.0, 0.0]);
    assert_eq!((cached_tokens(&router, "a", json!({})), pair.decode.metric(IMPORTED)), (96, 2.0 * 96.0));
}

#[test]
fn only_the_secret_lets_a_worker_connect_or_export() {
    let pair = Pair::start(fixture("chat-bf16"), &[], &[], &[]);
    let bait = TcpListener::bind("127.0.0.1:0").unwrap();
    let referral = json!({"url": format!("http://{}", bait.local_addr().unwrap()), "proof": vec![0; 32]});
    let handover = json!({"id": 1, "created": 1, "seed": 1, "marks": [], "prefill": referral}).to_string();
    let body = handover.clone() + &json!({"prompt": tokens(1, 100), "max_tokens": 1}).to_string();
    let response =
        pair.decode.request("POST", COMPLETIONS).header("flowrig-relay", handover.len()).body(body).send().unwrap();
    assert!(String::from_utf8_lossy(&response.bytes().unwrap()).contains("text_completion"));
    bait.set_nonblocking(true).unwrap();
    assert!(bait.accept().is_err() && pair.decode.metric(FAILED) == 0.0);

    for worker in [&pair.prefill, &pair.alone] {
        assert_refused(worker.send("/cluster/prefill", "x"), 403, "cluster secret");
        let guessing = worker
            .request("POST", "/cluster/prefill")
            .header("flowrig-proof", "0".repeat(64))
            .header("flowrig-order", "0".repeat(64));
        assert_refused(guessing.send().unwrap(), 403, "cluster secret");
    }
    let error = |flags: &[&str]| Server::start(&mut worker_command(fixture("chat-bf16"), flags)).err().unwrap();
    assert!(error(&["--role", "decode"]).contains("--cluster-secret"));
}
