//! Checks what an operator sees of a fleet: the list of workers, the metrics, the dashboard and the logs.

use std::collections::BTreeSet;

use super::failover::Stream;
use super::*;

const DASHBOARD: &str = include_str!("../../../../../deploy/grafana/flowrig.json");

/// Returns each sample of `/metrics` without its value.
fn series(server: &Server) -> BTreeSet<String> {
    let text = server.get("/metrics").text().unwrap();
    text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap().0.into()).collect()
}

fn of_worker(router: &Server, name: &str, worker: &Server) -> f64 {
    router.labelled_metric(&format!("flowrig_router_{name}"), &format!(r#"worker="{}",model_name="tiny""#, worker.url))
}

#[test]
fn the_workers_are_listed_behind_the_key_and_clients_create_no_series() {
    let worker = worker(fixture("chat-bf16"), &["--api-key", "inner-secret"]);
    let router = router(&[&format!("small={}", worker.url)], &["--api-key", "k", "--worker-api-key", "inner-secret"]);
    assert_refused(router.get("/workers"), 401, "API key");
    let listing = || router.request("GET", "/workers").bearer_auth("k").send().unwrap().json::<Value>().unwrap();
    wait_until(|| listing()["data"][0]["state"] == "up");
    let entry = json!({
        "url": worker.url, "state": "up", "models": ["tiny"], "pools": ["small"], "role": null,
        "continues_replies": true, "num_requests_waiting": 0, "num_requests_running": 0,
    });
    assert_eq!(listing(), json!({"object": "list", "data": [entry]}));

    let before = series(&router);
    for (model, status) in [("tiny", 200), ("invented", 404)] {
        let body = json!({"model": model, "prompt": "Hi", "max_tokens": 3, "ignore_eos": true});
        assert_eq!(router.request("POST", COMPLETIONS).bearer_auth("k").json(&body).send().unwrap().status(), status);
    }
    assert_eq!(series(&router), before);
    let counts = ["worker_up", "requests_total", "generation_tokens_total", "time_to_first_token_seconds_count"];
    assert_eq!(counts.map(|name| of_worker(&router, name, &worker)), [1.0, 1.0, 3.0, 1.0]);
    let unrouted = r#"worker="",model_name="",outcome="failed""#;
    assert_eq!(router.labelled_metric("flowrig_router_requests_total", unrouted), 1.0);
    drop(worker);
    wait_until(|| listing()["data"][0]["state"] == "down");
    assert_eq!(router.metric("flowrig_router_worker_up"), 0.0);
}

#[test]
fn a_handover_is_logged_as_one_and_only_a_client_that_leaves_abandons() {
    let model = long_model();
    let mut workers = [(); 2].map(|()| worker(&model, &["--api-key", "inner"]));
    let mut router = router(&[&workers[0].url, &workers[1].url], &["--worker-api-key", "inner"]);
    let mut stream = Stream::open(&router);
    stream.texts(1);
    workers.sort_by_key(|worker| of_worker(&router, "num_requests_running", worker) == 0.0);
    let [mut old, mut new] = workers;
    // A reply moves only while its client reads it.
    let (stop, stopped) = std::sync::mpsc::channel();
    let reader = std::thread::spawn(move || stream.events().any(|_| stopped.try_recv().is_ok()));
    old.terminate();
    let log = old.join();
    assert!(log.contains(r#"outcome="handed_over""#) && !log.contains("abandoned"), "{log}");
    assert_eq!([&old, &new].map(|worker| of_worker(&router, "handovers_total", worker)), [1.0, 0.0]);
    assert_eq!([&old, &new].map(|worker| of_worker(&router, "num_requests_running", worker)), [0.0, 1.0]);

    // This worker drains too, but nobody takes over, and it is the client that leaves.
    new.terminate();
    wait_until(|| workers_up(&router) == 0);
    stop.send(()).unwrap();
    assert!(reader.join().unwrap());
    let log = new.join();
    assert_eq!(log.matches("abandoned").count(), 1, "{log}");
    router.terminate();
    let log = router.join();
    let line = format!(r#"from="{}" to="{}""#, old.url, new.url);
    assert!(log.contains(&line) && log.contains("lost_workers=0 handovers=1"), "{log}");
}

#[test]
fn a_404_logs_the_start_of_its_path_escaped_and_without_the_query() {
    let worker = worker(fixture("chat-bf16"), &[]);
    for mut server in [router(&[&worker.url], &[]), worker] {
        for path in ["/v1/v1/models?key=hidden", &format!("/{}", "x".repeat(5000)), "/it's%0A"] {
            assert_eq!(server.get(path).status(), 404);
        }
        server.terminate();
        let log = server.join();
        for path in ["/v1/v1/models", &format!("/{}...", "x".repeat(199)), r"/it\'s%0A"] {
            assert!(log.contains(&format!(" path={path} ")), "{path} is not in {log}");
        }
        assert!(!log.contains("hidden"), "{log}");
    }
}

/// Returns the metrics and the labels that a PromQL query or a legend names. Any word that is not known to be
/// something else counts as a label, so a misspelt one cannot slip through.
fn names_in(query: &str) -> (Vec<&str>, Vec<&str>) {
    const OTHER_WORDS: [&str; 6] = ["sum", "max", "by", "rate", "histogram_quantile", "label_values"];
    let unquoted = query.split('"').step_by(2);
    let words = unquoted.flat_map(|part| part.split(|one: char| !one.is_alphanumeric() && !"_:$".contains(one)));
    let words = words.filter(|word| word.starts_with(char::is_alphabetic) && !OTHER_WORDS.contains(word));
    words.partition(|word| word.starts_with("vllm:") || word.starts_with("flowrig_"))
}

#[test]
fn each_metric_and_label_of_the_dashboard_is_exported() {
    let worker = worker(fixture("chat-bf16"), &[]);
    let exported = &series(&router(&[&worker.url], &[])) | &series(&worker);
    let dashboard: Value = DASHBOARD.parse().unwrap();
    let panels = items(&dashboard["panels"]).iter().filter(|panel| panel["type"] != "row");
    let targets = panels.flat_map(|panel| items(&panel["targets"])).map(|one| (&one["expr"], &one["legendFormat"]));
    let variables = items(&dashboard["templating"]["list"]).iter().filter(|variable| variable["type"] == "query");
    let queries = Vec::from_iter(targets.chain(variables.map(|variable| (&variable["query"], &Value::Null))));
    assert!(queries.len() > 20);
    for (query, legend) in queries {
        let (metrics, labels) = names_in(query.as_str().unwrap());
        assert!(!metrics.is_empty(), "{query}");
        for part in legend.as_str().unwrap_or_default().split("{{").skip(1) {
            assert!(labels.contains(&part.split_once("}}").unwrap().0), "{query} does not give {legend}");
        }
        for metric in metrics {
            let sample = exported.iter().find(|sample| sample.split('{').next() == Some(metric));
            let sample = sample.unwrap_or_else(|| panic!("{metric} is not exported")).replace('{', ",");
            // Prometheus itself adds `instance`.
            for label in labels.iter().filter(|&&label| label != "instance") {
                assert!(sample.contains(&format!(",{label}=")), "{metric} has no label {label}");
            }
        }
    }
}
