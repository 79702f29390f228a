//! Writes random replies under constraints, without a model. `scripts/check_constraints.py` drives it.
//!
//! The arguments are a `tokenizer.json` and its end token. Each line of input is `{"json" | "regex" | "grammar": ...,
//! "replies": N}`, and each line of output has the refusal or the replies, and what they cost.

use std::error::Error;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Instant;

use flowrig_text::{Constraint, Grammars, Matcher, Shape, Thought, Tokenizer, ToolFormat};
use serde_json::{Value, json};

const MAX_TOKENS: usize = 3000;
/// After this many tokens, a reply is steered towards its end.
const PATIENCE: usize = 150;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, path, end] = &Vec::from_iter(std::env::args())[..] else {
        return Err("give a tokenizer and its end token".into());
    };
    let tokenizer = Tokenizer::from_json(&std::fs::read_to_string(path)?)?;
    let end = tokenizer.id(end).ok_or("the tokenizer has no such token")?;
    let grammars = Grammars::new(&tokenizer, tokenizer.id_count(), &[end])?;
    let work = || -> Result<(), Box<dyn Error + Send + Sync>> {
        for line in std::io::stdin().lines() {
            let case: Value = line?.parse()?;
            let constraint = match (case["regex"].as_str(), case["grammar"].as_str()) {
                (Some(regex), _) => Constraint::Regex(regex.into()),
                (_, Some(grammar)) => Constraint::Grammar(grammar.into()),
                _ => Constraint::Json(case["json"].clone()),
            };
            let shape =
                Shape { thought: Thought::None, format: ToolFormat::Hermes, answer: Some(&constraint), calls: None };
            let reply = |matcher: &Matcher, seed| walk(matcher.fork(), &tokenizer, end, seed);
            match grammars.compile(&tokenizer, shape, &false.into()) {
                Ok(matcher) => {
                    let replies =
                        Value::from_iter((0..case["replies"].as_u64().unwrap_or(0)).map(|seed| reply(&matcher, seed)));
                    println!("{}", json!({"replies": replies, "bytes": matcher.memory_bytes()}));
                }
                Err(refusal) => println!("{}", json!({"refusal": refusal})),
            }
        }
        Ok(())
    };
    // The server gives its mask threads such a stack too.
    let result = std::thread::scope(|scope| {
        std::thread::Builder::new().stack_size(256 << 20).spawn_scoped(scope, work).map(|thread| thread.join())
    });
    result?.map_err(|_| "the walk panicked")?.map_err(|error| error as _)
}

fn walk(mut matcher: Matcher, tokenizer: &Tokenizer, end: u32, seed: u64) -> Value {
    let (mut tokens, mut milliseconds) = (Vec::new(), Vec::new());
    let closers = Vec::from_iter(["}", "]", "\"", ","].into_iter().filter_map(|text| tokenizer.id(text)));
    let report = |tokens: &[u32], ending: &str, milliseconds| json!({"text": tokenizer.decode(tokens), "ending": ending, "mask_ms": milliseconds});
    while tokens.len() < MAX_TOKENS {
        let start = Instant::now();
        let mask = match matcher.advance(tokens.last().copied().as_slice()) {
            Ok(mask) => mask,
            Err(error) => return report(&tokens, &error, milliseconds),
        };
        milliseconds.push(start.elapsed().as_secs_f32() * 1000.0);
        let random =
            |use_: u8| BuildHasherDefault::<DefaultHasher>::new().hash_one((seed, tokens.len(), use_)) as usize;
        let is_allowed = |id: &u32| mask[*id as usize / 32] >> (id % 32) & 1 == 1;
        let closers = Vec::from_iter([end].into_iter().chain(closers.iter().copied()).filter(is_allowed));
        // Low ids are single bytes and short tokens, which reach further into a grammar than words do.
        let pool = [300, 2000, tokenizer.id_count() as u32][random(0) % 3].min(tokenizer.id_count() as u32);
        let mut allowed = Vec::from_iter((0..pool).filter(is_allowed));
        if allowed.is_empty() {
            allowed.extend((0..tokenizer.id_count() as u32).filter(is_allowed));
        }
        let token = match closers.len() {
            1.. if tokens.len() > PATIENCE && random(1) % 8 > 0 => closers[0],
            count @ 1.. if random(1) % 4 == 0 => closers[random(2) % count],
            _ => allowed[random(2) % allowed.len()],
        };
        if token == end {
            return report(&tokens, "finished", milliseconds);
        }
        tokens.push(token);
    }
    report(&tokens, "cut", milliseconds)
}
