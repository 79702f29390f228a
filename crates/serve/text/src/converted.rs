//! Makes a `tokenizer.json` of a tokenizer that is published without one, so that it loads like any other.
//!
//! `config` is always the model's `tokenizer_config.json`. An error says what is wrong, as the rest of a sentence.

use std::collections::{BTreeMap, HashSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::bpe::{self, ByteLevel, Words};

/// Kimi's tokenizer has this many special tokens after the ranked ones, whether or not its config names them.
const KIMI_SPECIAL_TOKENS: usize = 256;
/// A `tekken.json` up to version 7 may leave out its special tokens, which are then these.
const TEKKEN_SPECIAL_TOKENS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] \
    [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] \
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";
const MAX_SPECIAL_TOKENS: usize = 1 << 16;

/// The entries of `added_tokens` in a `tokenizer.json`, by their ids.
type Added = BTreeMap<usize, Value>;

/// Converts Kimi's `tiktoken.model`, in which each line is a token in Base64 and its rank.
pub fn from_tiktoken(file: &str, config: &Value) -> Result<String, String> {
    // The pattern of words is in the Python code of the tokenizer's class.
    if config["tokenizer_class"] != "TikTokenTokenizer" {
        return Err(unknown_class(config, "Kimi's TikTokenTokenizer"));
    }
    let entry = |line: &'_ str| {
        let (token, rank) = line.split_once(' ')?;
        Some((token.to_owned(), rank.trim().parse().ok()?))
    };
    let entries: Option<Vec<_>> = file.lines().filter(|line| !line.is_empty()).map(entry).collect();
    let learned = spell(entries.ok_or("each line must be a token in Base64 and its rank")?)?;
    let mut added = added_in(config)?;
    // Early versions of the class have two more special tokens.
    if let Some(id) = added.keys().find(|&&id| id >= learned.len() + KIMI_SPECIAL_TOKENS + 2) {
        return Err(format!(
            "it seems to be cut short, with {} tokens where the config has the id {id}",
            learned.len()
        ));
    }
    for id in learned.len()..learned.len() + KIMI_SPECIAL_TOKENS {
        added.entry(id).or_insert_with(|| bpe::added_token(id, &format!("<|reserved_token_{id}|>"), true));
    }
    Ok(from_ranks(Words::Kimi, &learned, 0, added)?.to_string())
}

#[derive(Deserialize)]
struct Tekken {
    config: TekkenConfig,
    vocab: Vec<TekkenToken>,
    special_tokens: Option<Vec<TekkenSpecialToken>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    default_vocab_size: usize,
    default_num_special_tokens: usize,
}

#[derive(Deserialize)]
struct TekkenToken {
    rank: usize,
    token_bytes: String,
}

#[derive(Deserialize)]
struct TekkenSpecialToken {
    rank: usize,
    token_str: String,
}

/// Converts Mistral's `tekken.json`. Its special tokens come first, and it ranks more tokens than the model has.
pub fn from_tekken(file: &str) -> Result<String, String> {
    let Tekken { config, vocab, special_tokens } = serde_json::from_str(file).map_err(|error| error.to_string())?;
    let first_id = config.default_num_special_tokens;
    let count = config.default_vocab_size.checked_sub(first_id);
    let count = count.filter(|&count| count <= vocab.len() && first_id <= MAX_SPECIAL_TOKENS);
    let count = count.ok_or("`default_vocab_size` and `default_num_special_tokens` do not fit its tokens")?;
    let learned = spell(vocab.into_iter().take(count).map(|token| (token.token_bytes, token.rank)).collect())?;
    let mut names: BTreeMap<_, _> = match special_tokens {
        Some(tokens) => tokens.into_iter().map(|token| (token.rank, token.token_str)).collect(),
        None => TEKKEN_SPECIAL_TOKENS.split(' ').map(String::from).enumerate().collect(),
    };
    let start = names.iter().find(|(_, name)| *name == "<s>").map(|(&id, _)| (id, "<s>"));
    let special = |id| (id, bpe::added_token(id, &names.remove(&id).unwrap_or(format!("<SPECIAL_{id}>")), true));
    let added = (0..first_id).map(special).collect();
    let mut tokenizer = from_ranks(Words::Stated(&config.pattern), &learned, first_id, added)?;
    tokenizer["post_processor"] = bpe::post_processor(start, None);
    Ok(tokenizer.to_string())
}

/// Converts Qwen's `vocab.json` and `merges.txt`.
pub fn from_merges(
    vocabulary: Map<String, Value>,
    merges: &str,
    config: &Value,
    model_type: &str,
) -> Result<String, String> {
    let class = config["tokenizer_class"].as_str().unwrap_or_default().trim_end_matches("Fast");
    let tokenizer = match class {
        _ if has_words_of_qwen3_5(model_type) => ByteLevel::QWEN3_5,
        "Qwen3_5Tokenizer" => ByteLevel::QWEN3_5,
        "Qwen2Tokenizer" => ByteLevel::QWEN2,
        _ => return Err(unknown_class(config, "Qwen2Tokenizer and Qwen3_5Tokenizer")),
    };
    let lines = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
    let merges: Option<Vec<_>> = lines.map(|line| line.split_once(' ')).collect();
    let merges = merges.filter(|merges| bpe::are_merges(merges, |token| vocabulary.contains_key(token)));
    let merges = merges.ok_or("each line of merges.txt must be two of its tokens that make a third")?;
    let added = added_in(config)?;
    // Nearly every token but a byte or an added one is made by a merge.
    let needed = vocabulary.len().saturating_sub(256 + added.len());
    if merges.len() < needed - needed / 100 {
        return Err(format!("merges.txt seems to be cut short, with {} merges for {needed} tokens", merges.len()));
    }
    Ok(with_tokens(tokenizer.to_json(&merges), vocabulary, added)?.to_string())
}

/// Corrects a `tokenizer.json` as Transformers does by the model's type. Many of Qwen3.5's were saved again by Qwen2's
/// class, whose pattern cuts words at combining marks.
pub fn corrected(tokenizer: String, model_type: &str) -> String {
    let [saved, trained] = [ByteLevel::QWEN2, ByteLevel::QWEN3_5].map(|own| Value::from(own.words.patterns().concat()));
    if has_words_of_qwen3_5(model_type) {
        tokenizer.replace(&saved.to_string(), &trained.to_string())
    } else {
        tokenizer
    }
}

fn has_words_of_qwen3_5(model_type: &str) -> bool {
    model_type.starts_with("qwen3_5") || model_type.starts_with("qwen4")
}

fn unknown_class(config: &Value, known: &str) -> String {
    format!(
        "it is read only for {known}, and `tokenizer_class` in tokenizer_config.json is {}",
        config["tokenizer_class"]
    )
}

/// Returns tokens, which are given in Base64 with their ranks, as a byte-level vocabulary spells them.
fn spell(entries: Vec<(String, usize)>) -> Result<Vec<String>, String> {
    let characters = bpe::characters_of_bytes();
    let spell = |(index, (token, rank)): (usize, (String, usize))| {
        let bytes = BASE64_STANDARD.decode(token).ok().filter(|bytes| !bytes.is_empty() && rank == index);
        let bytes = bytes.ok_or_else(|| format!("token {index} must be in Base64, and have the rank {index}"))?;
        Ok(bytes.into_iter().map(|byte| characters[usize::from(byte)]).collect())
    };
    entries.into_iter().enumerate().map(spell).collect()
}

/// Returns the tokenizer whose `learned` tokens have the ids from `first_id` on, and are merged in that order.
fn from_ranks(words: Words, learned: &[String], first_id: usize, added: Added) -> Result<Value, String> {
    let learned = Vec::from_iter(learned.iter().map(String::as_str));
    let vocabulary = Map::from_iter(learned.iter().zip(first_id..).map(|(&token, id)| (token.into(), id.into())));
    // The library would silently drop a byte that has no token.
    if !bpe::characters_of_bytes().iter().all(|byte| vocabulary.contains_key(&byte.to_string())) {
        return Err("it lacks the tokens of some bytes".into());
    }
    let merges = bpe::merges_of(&learned, |token| vocabulary.contains_key(token)).ok_or("its tokens are too long")?;
    with_tokens(ByteLevel::like_tiktoken(words).to_json(&merges), vocabulary, added)
}

fn added_in(config: &Value) -> Result<Added, String> {
    let named = crate::special_tokens(config);
    let lists = ["additional_special_tokens", "extra_special_tokens"].map(|list| config[list].as_array());
    let special = HashSet::<_>::from_iter(named.values().chain(lists.into_iter().flatten().flatten()));
    let entry = |(id, given): (&String, &Value)| {
        let id = id.parse::<u32>().ok()? as usize;
        let is_special = given["special"] == true || special.contains(&given["content"]);
        let mut token = bpe::added_token(id, given["content"].as_str()?, is_special);
        for flag in ["normalized", "single_word", "lstrip", "rstrip"] {
            token[flag] = (given[flag] == true).into();
        }
        Some((id, token))
    };
    let added = config["added_tokens_decoder"].as_object().and_then(|added| added.iter().map(entry).collect());
    added.ok_or_else(|| "`added_tokens_decoder` in tokenizer_config.json must list its added tokens by id".into())
}

/// Adds the tokens to a tokenizer. The library numbers an added token anew unless it is in the vocabulary too.
fn with_tokens(mut tokenizer: Value, mut vocabulary: Map<String, Value>, added: Added) -> Result<Value, String> {
    let taken = HashSet::<_>::from_iter(vocabulary.values().filter_map(Value::as_u64));
    for (&id, token) in &added {
        let text = token["content"].as_str().unwrap_or_default();
        if vocabulary.insert(text.into(), id.into()).map_or(taken.contains(&(id as u64)), |old| old != id) {
            return Err(format!("the added token {text:?} has the id or the text of another token"));
        }
    }
    tokenizer["added_tokens"] = added.into_values().collect();
    tokenizer["model"]["vocab"] = vocabulary.into();
    Ok(tokenizer)
}
