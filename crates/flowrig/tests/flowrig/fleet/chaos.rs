//! Keeps a steady load on a router while its workers are killed, frozen, drained and restarted.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use super::*;

const REQUESTS: usize = 1000;
const DISTINCT: usize = 100;
const CLIENTS: usize = 16;
const REQUESTS_PER_FAULT: usize = 80;

fn request(index: usize) -> (&'static str, Value, bool) {
    let index = index % DISTINCT;
    let body = json!({"seed": index, "max_tokens": 8 + index % 30, "temperature": index % 3, "ignore_eos": true});
    let (route, changes) = match index % 5 {
        0 | 1 => (COMPLETIONS, json!({"prompt": tokens(index, 20 + index / 2), "return_token_ids": true})),
        2 => (CHAT, json!({"messages": hello(), "presence_penalty": 1, "logprobs": true})),
        3 => (CHAT, json!({"messages": hello(), "structured_outputs": {"regex": "([a-f]{2} ){9}"}})),
        _ => (MESSAGES, json!({"messages": hello()})),
    };
    (route, with(&body, changes), !index.is_multiple_of(4))
}

#[test]
fn a_thousand_requests_get_the_tokens_of_a_single_server() {
    let start = |port: &str| Server::start_on(port, &mut worker_command(fixture("chat-bf16"), &[]));
    let mut workers = Vec::from_iter((0..3).map(|_| start("0").unwrap()));
    let ask = |server: &Server, index| {
        let (route, body, is_streamed) = request(index);
        reply(server, route, &body, is_streamed)
    };
    let expected = Vec::from_iter((0..DISTINCT).map(|index| ask(&workers[0], index)));
    let router = router(
        &Vec::from_iter(workers.iter().map(|worker| worker.url.as_str())),
        &["--worker-timeout", "3", "--failover-timeout", "60"],
    );
    let (next, faults) = (AtomicUsize::new(0), ["KILL", "STOP", "KILL", "TERM"].into_iter().cycle());
    std::thread::scope(|scope| {
        for _ in 0..CLIENTS {
            scope.spawn(|| {
                while let index @ ..REQUESTS = next.fetch_add(1, Ordering::Relaxed) {
                    assert_eq!(ask(&router, index), expected[index % DISTINCT], "request {index}");
                }
            });
        }
        for (due, signal) in (REQUESTS_PER_FAULT..REQUESTS).step_by(REQUESTS_PER_FAULT).zip(faults) {
            wait_until(|| next.load(Ordering::Relaxed) >= due && workers_up(&router) == 3);
            let mut victim = workers.remove(0);
            victim.signal(signal);
            if signal == "STOP" {
                wait_until(|| workers_up(&router) < 3);
                victim.signal("CONT");
            } else {
                victim.wait();
                let port = victim.url.rsplit(':').next().unwrap().to_owned();
                // Another test may have the port for a moment.
                wait_until(|| start(&port).map(|restarted| victim = restarted).is_ok());
            }
            workers.push(victim);
        }
    });
    let losses = router.metric("flowrig_router_lost_workers_total");
    println!("{losses} requests have lost a worker");
    assert!(losses >= 10.0, "the faults must hit requests");
}
