//! Checks a download cache that several processes share, and that outlives a model's commits.

use std::fs::File;
use std::sync::{Arc, Barrier};

use super::mock::{Fault, LISTING};
use super::*;

const NEWER_COMMIT: &str = "fedcba9876543210fedcba9876543210fedcba98";
const NEWER_CONTEXT: u64 = 77;

/// Changes the config and the last shard, so that a mix of two commits would show.
fn publish_newer_commit(hub: &MockHub) {
    let mut state = hub.state();
    state.commit = NEWER_COMMIT.into();
    let config = serde_json::from_slice(&state.files["config.json"]).unwrap();
    let config = with(&config, json!({"max_position_embeddings": NEWER_CONTEXT}));
    state.files.insert("config.json".into(), config.to_string().into());
    *state.files.get_mut(LAST_SHARD).unwrap().last_mut().unwrap() ^= 0x80;
}

fn context(server: &Server) -> Value {
    server.get("/v1/models").json::<Value>().unwrap()["data"][0]["max_model_len"].take()
}

#[test]
fn processes_that_start_together_download_each_file_once_and_none_sees_half_a_model() {
    const PROCESSES: usize = 3;
    let (setup, release) = (Setup::new(), Arc::new(Barrier::new(2)));
    setup.hub.fail(LAST_SHARD, [Fault::Hold(Arc::clone(&release))]);
    std::thread::scope(|scope| {
        for _ in 0..PROCESSES {
            scope.spawn(|| drop(setup.download(&mut setup.command(ID))));
        }
        wait_until(|| setup.hub.requests("HEAD", LAST_SHARD).len() == PROCESSES);
        assert_fails(&mut setup.offline(), &["no whole copy"]);
        assert_fails(setup.offline().args(["--revision", COMMIT]), &["no whole copy"]);
        release.wait();
    });
    let downloads = setup.hub.take_downloads();
    assert!(downloads.windows(2).all(|pair| pair[0] != pair[1]), "{downloads:?}");
}

#[test]
fn a_blob_that_python_is_writing_is_waited_for() {
    let setup = Setup::new();
    let locks = setup.home.path().join("hub/.locks/models--owner--tiny");
    fs::create_dir_all(&locks).unwrap();
    let lock_path = locks.join(format!("{}.lock", setup.hub.state().etag(LAST_SHARD)));
    let lock = File::create(&lock_path).unwrap();
    lock.lock().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| drop(setup.download(&mut setup.command(ID))));
        wait_until(|| setup.in_snapshot(FIRST_SHARD).exists() && !setup.hub.requests("HEAD", LAST_SHARD).is_empty());
        fs::copy(fixture("base-f16").join(LAST_SHARD), setup.blob(LAST_SHARD, "")).unwrap();
        fs::remove_file(&lock_path).unwrap();
        lock.unlock().unwrap();
    });
    assert!(setup.starts(LAST_SHARD).is_empty());
}

#[test]
fn the_whole_copy_serves_until_all_of_a_newer_commit_has_arrived() {
    let setup = Setup::new();
    let behaviour = |server: &Server| (context(server), sample(server));
    let expected = behaviour(&setup.download(&mut setup.command(ID)));
    publish_newer_commit(&setup.hub);
    for (name, fault, reason) in [
        (LISTING, Fault::Refuse(500, ""), "HTTP 500"),
        ("config.json", Fault::Refuse(403, ""), "HTTP 403"),
        (LAST_SHARD, Fault::Refuse(429, "retry-after: 60\r\n"), "HTTP 429"),
        (LAST_SHARD, Fault::Cut(0), "cut"),
        (LAST_SHARD, Fault::Corrupt, "hash"),
    ] {
        setup.hub.keep_failing(name, fault);
        let server = Server::start(&mut setup.command(ID)).unwrap();
        assert_eq!(behaviour(&server), expected, "{reason}");
        assert!(server.log.lines().any(|line| line.contains(reason) && line.contains(COMMIT)), "{}", server.log);
        assert_eq!(fs::read_to_string(setup.cached("refs/main")).unwrap(), COMMIT);
        setup.hub.fail(name, []);
    }
    setup.hub.take_downloads();
    assert_eq!(context(&Server::start(&mut setup.command(ID)).unwrap()), NEWER_CONTEXT);
    assert_eq!(setup.hub.take_downloads(), [LAST_SHARD]);
    assert_eq!(context(&Server::start(&mut setup.offline()).unwrap()), NEWER_CONTEXT);
}

#[test]
fn a_silent_hub_does_not_hold_up_a_cached_model() {
    let setup = Setup::new();
    setup.download(&mut setup.command(ID));
    setup.hub.keep_failing(LISTING, Fault::Silence);
    let server = setup.download(setup.command(ID).env_remove("HF_HUB_ETAG_TIMEOUT"));
    assert!(server.log.contains("did not answer in 1s"), "{}", server.log);
}

#[test]
fn the_whole_copy_is_found_after_python_has_moved_the_branch_to_half_a_snapshot() {
    let setup = Setup::new();
    let expected = sample(&setup.download(&mut setup.command(ID)));
    let newer = setup.cached(&format!("snapshots/{NEWER_COMMIT}"));
    fs::create_dir(&newer).unwrap();
    fs::copy(setup.in_snapshot("config.json"), newer.join("config.json")).unwrap();
    fs::write(setup.cached("refs/main"), NEWER_COMMIT).unwrap();
    assert_eq!(sample(&Server::start(&mut setup.offline()).unwrap()), expected);

    // No other commit stands in for one that was asked for, and no branch for another.
    assert_fails(setup.offline().args(["--revision", NEWER_COMMIT]), &["no whole copy"]);
    fs::write(setup.cached("refs/other"), COMMIT).unwrap();
    assert_fails(&mut setup.offline(), &["no whole copy"]);
}

#[test]
fn a_copy_that_is_known_to_lack_a_file_is_not_served() {
    let setup = Setup::new();
    setup.download(&mut setup.command(ID));
    setup.hub.state().files.insert("chat_template.jinja".into(), b"{{ messages }}".into());
    setup.hub.keep_failing("chat_template.jinja", Fault::Refuse(403, ""));
    assert_fails(&mut setup.command(ID), &["chat_template.jinja", "HTTP 403"]);
}
