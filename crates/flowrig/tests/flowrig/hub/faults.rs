//! Checks a first download from a hub that cuts, stalls, corrupts and refuses its answers.

use std::process::Stdio;
use std::time::Duration;

use super::mock::{Fault, LISTING};
use super::*;

#[test]
fn a_file_is_resumed_however_often_it_is_cut() {
    let setup = Setup::new();
    setup.hub.fail(LAST_SHARD, vec![Fault::Cut(100); 20]);
    setup.hub.fail("config.json", [Fault::Cut(10)]);
    setup.hub.fail(LISTING, [Fault::Cut(10)]);
    setup.download(&mut setup.command(ID));
    assert_eq!(setup.starts(LAST_SHARD), Vec::from_iter((0..=20).map(|cuts| 100 * cuts)));
    assert_eq!(setup.starts("config.json"), [0, 10]);
}

#[test]
fn a_server_that_ignores_ranges_does_not_repeat_the_start_of_a_file() {
    let setup = Setup::new();
    setup.hub.state().ignores_ranges = true;
    setup.hub.fail(LAST_SHARD, [Fault::Cut(1000), Fault::Cut(500)]);
    setup.download(&mut setup.command(ID));
    assert_eq!(setup.starts(LAST_SHARD), [0, 1000, 1000]);
}

#[test]
fn a_killed_download_is_resumed_by_the_next_start() {
    let setup = Setup::new();
    setup.hub.fail(LAST_SHARD, [Fault::Stall(1000)]);
    let mut process = setup.command(ID).args(["--port", "0"]).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| setup.blob(LAST_SHARD, ".incomplete").metadata().is_ok_and(|file| file.len() == 1000));
    process.kill().unwrap();
    process.wait().unwrap();
    assert_fails(&mut setup.offline(), &["no whole copy"]);

    setup.download(&mut setup.command(ID));
    assert_eq!(setup.starts(LAST_SHARD), [0, 1000]);
}

#[test]
fn a_silent_connection_is_given_up_and_tried_again() {
    let setup = Setup::new();
    setup.hub.fail(LISTING, [Fault::Silence]);
    setup.hub.fail(LAST_SHARD, [Fault::Silence, Fault::Stall(1000)]);
    let server = setup.download(setup.command(ID).env("HF_HUB_DOWNLOAD_TIMEOUT", "2"));
    assert!(server.log.matches("timed out").count() >= 3, "{}", server.log);
    assert!(setup.starts(LAST_SHARD).contains(&1000));
}

#[test]
fn a_damaged_copy_is_replaced() {
    let setup = Setup::new();
    setup.hub.fail("config.json", [Fault::Corrupt]);
    setup.hub.fail(LAST_SHARD, [Fault::Cut(1000), Fault::LoginPage, Fault::Corrupt]);
    // An earlier process left bytes that are not the file's.
    fs::create_dir_all(setup.cached("blobs")).unwrap();
    fs::write(setup.blob(FIRST_SHARD, ".incomplete"), "wrong").unwrap();
    setup.download(&mut setup.command(ID));
    assert_eq!(setup.starts("config.json"), [0, 0]);
    assert_eq!(setup.starts(LAST_SHARD), [0, 1000, 1000, 0]);
    assert_eq!(setup.starts(FIRST_SHARD), [5, 0]);
}

#[test]
fn a_file_that_always_arrives_damaged_never_enters_the_cache() {
    for name in ["tokenizer.json", LAST_SHARD] {
        let setup = Setup::new();
        setup.hub.keep_failing(name, Fault::Corrupt);
        assert_fails(&mut setup.command(ID), &[name, "hash"]);
        assert!(!setup.blob(name, "").exists() && !setup.in_snapshot(name).is_symlink());
        assert_fails(&mut setup.offline(), &["no whole copy"]);

        setup.hub.fail(name, []);
        setup.download(&mut setup.command(ID));
    }
}

#[test]
fn a_busy_hub_is_asked_again_no_sooner_than_it_allows() {
    let setup = Setup::new();
    setup.hub.fail(LISTING, [Fault::Refuse(502, "")]);
    setup.hub.fail(FIRST_SHARD, [Fault::Refuse(429, "ratelimit: \"resolvers\";r=0;t=2\r\n")]);
    setup.hub.fail(LAST_SHARD, [Fault::Refuse(503, "retry-after: 2\r\n")]);
    setup.download(&mut setup.command(ID));
    for name in [FIRST_SHARD, LAST_SHARD] {
        let [first, second] = &setup.hub.requests("GET", name)[..] else { panic!("{name} needs two requests") };
        assert!(second.arrival - first.arrival >= Duration::from_secs(2));
    }
}

#[test]
fn a_hub_that_stays_busy_is_asked_ever_more_slowly_and_then_named_with_its_status() {
    let setup = Setup::new();
    setup.hub.keep_failing(LAST_SHARD, Fault::Refuse(503, ""));
    assert_fails(&mut setup.command(ID), &[LAST_SHARD, "HTTP 503", "6 tries"]);
    let requests = setup.hub.requests("GET", LAST_SHARD);
    assert_eq!(requests.len(), 6);
    for (tries, pair) in requests.windows(2).enumerate() {
        assert!(pair[1].arrival - pair[0].arrival >= Duration::from_millis(500 << tries));
    }
}

#[test]
fn a_refusal_that_waiting_cannot_mend_ends_the_start_at_once() {
    for (fault, status) in [
        (Fault::Refuse(403, ""), "HTTP 403"),
        (Fault::Refuse(429, "retry-after: 86400\r\n"), "HTTP 429"),
        (Fault::Refuse(503, "retry-after: Fri, 31 Dec 9999 00:00:00 GMT\r\n"), "HTTP 503"),
    ] {
        let setup = Setup::new();
        setup.hub.fail(LAST_SHARD, [Fault::Cut(1000), fault]);
        assert_fails(&mut setup.command(ID), &[LAST_SHARD, status]);
        setup.download(&mut setup.command(ID));
        assert_eq!(setup.starts(LAST_SHARD), [0, 1000, 1000]);
    }
}
