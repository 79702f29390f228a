//! Finds the lexemes of a GBNF grammar with which llguidance's greedy lexer could lose a valid parse.
//!
//! The lexer reads on for as long as any expected lexeme can, and never goes back. So a parse is lost if one lexeme
//! could end before some byte, while a lexeme that is expected in the same place reads that byte too.

use std::collections::HashMap;

use llguidance::derivre::{ExprRef, RegexAst};
use llguidance::toktrie::SimpleVob;

use super::Grammar;
use super::reader::Node;
use crate::grammar::budget::Budget;
use crate::grammar::regexes::Regexes;

/// A set of lexemes, by their index, or a set of bytes.
type Set = SimpleVob;

/// Adds `other` to `set`, and returns whether that changed it.
fn merge(set: &mut Set, other: &Set, budget: &Budget) -> Result<bool, String> {
    budget.spend(5 + set.len() / 128)?;
    let is_new = set.as_slice().iter().zip(other.as_slice()).any(|(ours, theirs)| theirs & !ours != 0);
    set.or(other);
    Ok(is_new)
}

struct Lexeme {
    regex: ExprRef,
    /// Equal expressions are one lexeme to llguidance, so they are split together.
    nodes: Vec<usize>,
    first_bytes: Set,
    /// These are the lexemes that may come next.
    next: Set,
}

/// Returns the nodes that have to be split. A single character is never one of them, so splitting comes to an end.
pub(super) fn too_greedy(grammar: &Grammar, regexes: &mut Regexes) -> Result<Vec<usize>, String> {
    let budget = regexes.budget;
    let (lexemes, at_start) = lexemes(grammar, regexes)?;
    let nodes = |lexeme: &Lexeme| Vec::from_iter(lexeme.nodes.iter().map(|&node| &grammar.nodes[node]));
    let texts = Vec::from_iter(lexemes.iter().map(|lexeme| {
        nodes(lexeme).into_iter().find_map(|node| if let Node::Text(text) = node { Some(text) } else { None })
    }));
    let is_character = Vec::from_iter(lexemes.iter().zip(&texts).map(|(lexeme, text)| {
        text.is_some_and(|text| text.chars().count() == 1)
            || nodes(lexeme).iter().any(|node| matches!(node, Node::Class(_)))
    }));
    // This says whether a text of `longer` could begin with one of `shorter`.
    let may_begin_with = |longer: usize, shorter: usize| match (texts[longer], texts[shorter]) {
        (Some(longer), Some(shorter)) => longer.starts_with(shorter),
        (_, Some(_)) if is_character[longer] && !is_character[shorter] => false,
        _ => !lexemes[longer].first_bytes.and_is_zero(&lexemes[shorter].first_bytes),
    };

    // The rivals of a lexeme are those that can be expected together with it. If several match the same text, then all
    // that may follow any of them are expected next.
    let mut rivals = vec![Set::alloc(lexemes.len()); lexemes.len()];
    let mut is_changed = true;
    at_start.iter().for_each(|lexeme| rivals[lexeme as usize] = at_start.clone());
    while std::mem::take(&mut is_changed) {
        for one in 0..lexemes.len() {
            let mut expected = lexemes[one].next.clone();
            budget.spend(10 + lexemes.len() / 32 + 3 * rivals[one].num_set())?;
            for other in rivals[one].iter().map(|other| other as usize) {
                if may_begin_with(one, other) && may_begin_with(other, one) {
                    merge(&mut expected, &lexemes[other].next, budget)?;
                }
            }
            for lexeme in expected.iter() {
                is_changed |= merge(&mut rivals[lexeme as usize], &expected, budget)?;
            }
        }
    }

    // An overrun is a text of one lexeme and a byte that may follow it. A rival that matches one is too greedy.
    let (mut suspects, mut overruns) = (Vec::new(), Vec::new());
    for (shorter, lexeme) in lexemes.iter().enumerate() {
        let mut next_bytes = Set::alloc(256);
        lexeme.next.iter().for_each(|next| next_bytes.or(&lexemes[next as usize].first_bytes));
        if next_bytes.is_zero() {
            continue;
        }
        let text = regexes.and(&[lexeme.regex, ExprRef::NON_EMPTY_BYTE_STRING]);
        let next_byte = regexes.build(RegexAst::ByteSet(next_bytes.as_slice()[..8].to_vec()));
        let overrun = regexes.concat(&[text, next_byte, ExprRef::ANY_BYTE_STRING]);
        let overrun = regexes.condition(overrun, true);
        for longer in rivals[shorter].iter().map(|longer| longer as usize) {
            if !is_character[longer]
                && may_begin_with(longer, shorter)
                && (longer != shorter || texts[longer].is_none())
            {
                suspects.push(longer);
                overruns.push(regexes.and(&[overrun, lexemes[longer].regex]));
            }
        }
        budget.spend(10)?;
    }
    let mut is_greedy = vec![false; lexemes.len()];
    for (suspect, is_found) in suspects.into_iter().zip(regexes.match_anything(&overruns)?) {
        is_greedy[suspect] |= is_found;
    }
    Ok(lexemes
        .into_iter()
        .zip(is_greedy)
        .filter(|(_, is_greedy)| *is_greedy)
        .flat_map(|(lexeme, _)| lexeme.nodes)
        .collect())
}

/// Returns the lexemes, and those with which a reply may begin. These are the FIRST and FOLLOW sets of parsing theory.
fn lexemes(grammar: &Grammar, regexes: &Regexes) -> Result<(Vec<Lexeme>, Set), String> {
    let (budget, order) = (regexes.budget, grammar.parts_first());
    let mut lexemes = Vec::<Lexeme>::new();
    let (mut indices, mut known_bytes) = (HashMap::new(), HashMap::new());
    for &node in &order {
        let Some(regex) = grammar.lexemes[node] else { continue };
        let index = *indices.entry(regex).or_insert(lexemes.len());
        if index == lexemes.len() {
            let first_bytes = first_bytes(grammar, regexes, node, &mut known_bytes);
            lexemes.push(Lexeme { regex, nodes: Vec::new(), first_bytes, next: Set::new() });
        }
        lexemes[index].nodes.push(node);
    }
    let none = Set::alloc(lexemes.len());
    budget.spend(grammar.nodes.len() * (100 + lexemes.len() / 4))?;
    let [mut first, mut follow] = [(); 2].map(|()| vec![none.clone(); grammar.nodes.len()]);
    let mut is_nullable = vec![false; grammar.nodes.len()];
    for (index, lexeme) in lexemes.iter().enumerate() {
        for &node in &lexeme.nodes {
            first[node].set(index, true);
            is_nullable[node] = regexes.is_nullable(lexeme.regex);
        }
    }
    let rules = Vec::from_iter(order.into_iter().filter(|&node| grammar.lexemes[node].is_none()));
    let mut is_changed = true;
    while std::mem::take(&mut is_changed) {
        for &node in &rules {
            let (parts, is_sequence) = (grammar.nodes[node].parts(), matches!(grammar.nodes[node], Node::Sequence(_)));
            let solid = parts.iter().position(|&part| !is_nullable[part]).filter(|_| is_sequence);
            let mut set = first[node].clone();
            for &part in &parts[..solid.map_or(parts.len(), |solid| solid + 1)] {
                is_changed |= merge(&mut set, &first[part], budget)?;
            }
            first[node] = set;
            let is_now_nullable = match grammar.nodes[node] {
                Node::Sequence(_) => solid.is_none(),
                Node::Repeat(_, 0, _) => true,
                _ => parts.iter().any(|&part| is_nullable[part]),
            };
            is_changed |= std::mem::replace(&mut is_nullable[node], is_now_nullable) != is_now_nullable;
        }
        for &node in rules.iter().rev() {
            let mut after = follow[node].clone();
            if let Node::Repeat(part, _, None | Some(2..)) = grammar.nodes[node] {
                after.or(&first[part]);
            }
            for &part in grammar.nodes[node].parts().iter().rev() {
                is_changed |= merge(&mut follow[part], &after, budget)?;
                if let Node::Sequence(_) = grammar.nodes[node] {
                    if !is_nullable[part] {
                        after.set_all(false);
                    }
                    merge(&mut after, &first[part], budget)?;
                }
            }
        }
    }
    for lexeme in &mut lexemes {
        lexeme.next = none.clone();
        lexeme.nodes.iter().for_each(|&node| lexeme.next.or(&follow[node]));
    }
    Ok((lexemes, first.swap_remove(0)))
}

/// Returns at least the bytes with which a text of a node without recursion can begin.
fn first_bytes(grammar: &Grammar, regexes: &Regexes, node: usize, known: &mut HashMap<usize, Set>) -> Set {
    if let Some(bytes) = known.get(&node) {
        return bytes.clone();
    }
    let lead = |character: char| u32::from(character.encode_utf8(&mut [0; 4]).as_bytes()[0]);
    let mut bytes = Set::alloc(256);
    match &grammar.nodes[node] {
        Node::Class(class) => class.iter().for_each(|range| bytes.allow_range(lead(range.start())..=lead(range.end()))),
        Node::Text(text) => bytes.allow_token(text.as_bytes()[0].into()),
        whole => {
            for &part in whole.parts() {
                bytes.or(&first_bytes(grammar, regexes, part, known));
                // A part that has been split elsewhere has lost its expression, and is taken to be nullable.
                if matches!(whole, Node::Sequence(_))
                    && grammar.lexemes[part].is_some_and(|regex| !regexes.is_nullable(regex))
                {
                    break;
                }
            }
        }
    }
    known.insert(node, bytes.clone());
    bytes
}
