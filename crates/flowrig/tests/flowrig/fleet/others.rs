//! Checks a router in front of workers that are not flowrig, and that misbehave.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::json;

use super::*;

const WHOLE: &str = "200 OK\r\n\r\n{\"choices\": []}";
const STREAM: &str = "200 OK\r\nContent-Type: text/event-stream\r\n\r\n";

#[derive(Clone, Copy)]
enum Habit {
    /// The worker answers with what follows `HTTP/1.0`, and ends the answer by closing the connection.
    Answers(&'static str, &'static str),
    AnswersProbesSlowly,
    /// The worker is gone from its first request on.
    Dies,
    Hangs,
}

struct Mock {
    url: String,
    posts: Arc<AtomicUsize>,
}

impl Mock {
    fn start(habit: Habit) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { url: format!("http://{}", listener.local_addr().unwrap()), posts: Arc::default() };
        let posts = Arc::clone(&mock.posts);
        std::thread::spawn(move || {
            for (connection, posts) in listener.incoming().flatten().zip(std::iter::repeat(posts)) {
                std::thread::spawn(move || answer(&connection, habit, &posts));
            }
        });
        mock
    }

    fn posts(&self) -> usize {
        self.posts.load(Ordering::Relaxed)
    }
}

fn answer(mut connection: &TcpStream, habit: Habit, posts: &AtomicUsize) -> Option<()> {
    let mut reader = BufReader::new(connection);
    let head = Vec::from_iter(reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
    let len = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
    reader.read_exact(&mut vec![0; len]).ok()?;
    let path = head.first()?.split(' ').nth(1)?;
    let has_had_a_request =
        posts.fetch_add(usize::from(path == COMPLETIONS), Ordering::Relaxed) > 0 || path == COMPLETIONS;
    let (start, rest) = match (habit, path) {
        (Habit::Dies, _) if has_had_a_request => return None,
        (Habit::Hangs, COMPLETIONS) => return reader.read_to_end(&mut Vec::new()).ok().map(drop),
        (Habit::Hangs, _) if has_had_a_request => ("503 Busy\r\n\r\n", ""),
        (_, "/v1/models") => ("200 OK\r\n\r\n", r#"{"data": [{"id": "tiny"}]}"#),
        (Habit::AnswersProbesSlowly, "/health") => {
            std::thread::sleep(Duration::from_millis(1200));
            (WHOLE, "")
        }
        (_, "/health") => ("404 Not Found\r\n\r\n", ""),
        (Habit::Answers(start, rest), _) => (start, rest),
        _ => (WHOLE, ""),
    };
    write!(connection, "HTTP/1.0 {start}{rest}").ok()
}

fn fleet(habits: &[Habit], flags: &[&str]) -> (Vec<Mock>, Server) {
    let mocks = Vec::from_iter(habits.iter().copied().map(Mock::start));
    let router = router(&Vec::from_iter(mocks.iter().map(|mock| mock.url.as_str())), flags);
    (mocks, router)
}

#[test]
fn a_request_that_kills_its_workers_leaves_one_alive() {
    for count in 3..6 {
        let (mocks, router) = fleet(&vec![Habit::Dies; count], &["--failover-timeout", "0.5"]);
        assert_refused(router.send(COMPLETIONS, "{}"), 502, "The request has lost");
        assert_eq!(mocks.iter().map(Mock::posts).sum::<usize>(), count - 1);
    }
}

#[test]
fn clients_do_not_see_a_worker_that_fails_and_it_soon_gets_nothing() {
    let failing = [Habit::Answers("500 Error\r\n\r\n", ""), Habit::Answers("200 OK\r\n\r\n", "{\"choi"), Habit::Hangs];
    for habit in failing {
        let (mocks, router) = fleet(&[habit, Habit::Answers(WHOLE, "")], &["--failover-timeout", "0.5"]);
        (0..30).for_each(|_| assert_eq!(router.post(COMPLETIONS, &json!({})), json!({"choices": []})));
        assert!((1..8).contains(&mocks[0].posts()), "{}", mocks[0].posts());
    }
    let (mocks, router) = fleet(&[failing[0]; 4], &[]);
    assert_eq!(router.send(COMPLETIONS, "{}").status(), 500);
    assert_eq!(mocks.iter().map(Mock::posts).sum::<usize>(), 2);
}

#[test]
fn a_worker_that_answers_probes_slowly_still_takes_over() {
    let (mocks, router) = fleet(&[Habit::Answers("", ""), Habit::AnswersProbesSlowly], &[]);
    (0..2).for_each(|_| assert_eq!(router.send(COMPLETIONS, "{}").status(), 200));
    assert!((1..=2).contains(&mocks[0].posts()));
}

#[test]
fn a_stream_that_just_stops_is_not_taken_for_whole() {
    for (sent, events, error) in [
        ("data: {}\n\ndata: [DONE]\n\n", 1, ""),
        ("data: {}\n\ndata: {\"choi", 2, "can be continued"),
        ("data: {}\n\n", 2, "can be continued"),
        ("", 1, "--max-retries"),
    ] {
        let router = fleet(&[Habit::Answers(STREAM, sent)], &["--max-retries", "1"]).1;
        let received = router.stream(COMPLETIONS, &json!({}));
        assert!(received.len() == events && joined(received.last(), "/error/message").contains(error), "{received:?}");
    }
}
