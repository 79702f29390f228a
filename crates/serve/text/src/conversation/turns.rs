//! Puts a conversation's turns into an order that its chat template accepts.
//!
//! Each function moves a message only into its neighbour. A conversation that grows therefore keeps its earlier turns,
//! and their tokens stay in the prefix cache.

use serde_json::{Value, json};

use super::content::{append, extend, prepend, text};
use super::probe::Accepts;

/// The gap between the texts of two messages that become one.
const PARAGRAPH: &str = "\n\n";

pub(super) fn has_calls(message: &Value) -> bool {
    message["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty())
}

fn is_instruction(message: &Value) -> bool {
    message["role"] == "system" || message["role"] == "developer"
}

fn turn(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

/// Merges each system or developer message that the template would refuse or drop into a message beside it.
pub(super) fn place_instructions(messages: Vec<Value>, accepts: &Accepts) -> Vec<Value> {
    let mut turns = Vec::<Value>::new();
    let mut waiting = Value::Null;
    let mut is_late = false;
    for mut message in messages {
        let keeps_role = if turns.is_empty() { accepts.developer } else { accepts.later_developer };
        if message["role"] == "developer" && !keeps_role {
            message["role"] = "system".into();
        }
        is_late |= !is_instruction(&message);
        if is_instruction(&message) {
            match turns.last_mut() {
                Some(_) if message["role"] == "developer" => turns.push(message),
                None if message["role"] == "developer" || accepts.system => turns.push(message),
                Some(first) if !is_late && !accepts.second_system => append(first, PARAGRAPH, &text(&message)),
                Some(_) if !is_late || accepts.late_system => turns.push(message),
                _ => extend(&mut waiting, PARAGRAPH, &text(&message)),
            }
            continue;
        }
        // Nothing may come between a call and its results.
        if message["role"] != "tool" {
            place_as_text(waiting.take(), &mut turns, Some(&mut message), accepts);
        }
        turns.push(message);
    }
    place_as_text(waiting, &mut turns, None, accepts);
    turns
}

/// Puts the text of instructions, if there is any, between `turns` and the `next` message.
fn place_as_text(instructions: Value, turns: &mut Vec<Value>, next: Option<&mut Value>, accepts: &Accepts) {
    let Some(text) = instructions.as_str().filter(|text| !text.is_empty()) else { return };
    let takes_text = |last: &&mut Value| {
        last["role"] == "user" || last["role"] == "tool" && accepts.results && !accepts.keeps_prefix_after_result
    };
    match (turns.last_mut().filter(takes_text), next.filter(|next| next["role"] == "user")) {
        (Some(last), _) => append(last, PARAGRAPH, text),
        (None, Some(next)) => prepend(next, text, PARAGRAPH),
        (None, None) => turns.push(turn("user", text)),
    }
}

/// Joins consecutive assistant messages, if the template does not take them in a row.
pub(super) fn join_replies(messages: Vec<Value>, accepts: &Accepts) -> Vec<Value> {
    let mut turns = Vec::<Value>::new();
    for message in messages {
        let must_join = |last: &&mut Value| {
            last["role"] == "assistant"
                && message["role"] == "assistant"
                && !accepts.two_assistants[usize::from(has_calls(last))][usize::from(has_calls(&message))]
        };
        match turns.last_mut().filter(must_join) {
            // Joining would hide the text from a template that shows only the calls of a message.
            Some(last)
                if !accepts.text_beside_call && !has_calls(last) && has_calls(&message) && !text(last).is_empty() =>
            {
                turns.extend([turn("user", accepts.filler), message]);
            }
            Some(last) => join_reply(last, message),
            None => turns.push(message),
        }
    }
    turns
}

fn join_reply(earlier: &mut Value, mut later: Value) {
    append(earlier, PARAGRAPH, &text(&later));
    for field in ["reasoning", "reasoning_content", "thinking"] {
        if let Some(thought) = later[field].as_str() {
            extend(&mut earlier[field], PARAGRAPH, thought);
        }
    }
    if let Value::Array(calls) = later["tool_calls"].take() {
        match &mut earlier["tool_calls"] {
            Value::Array(earlier_calls) => earlier_calls.extend(calls),
            none => *none = calls.into(),
        }
    }
}

/// Makes the user and the assistant take turns, as far as the template insists. `continues` says that the last message
/// must stay as it is.
pub(super) fn alternate(messages: Vec<Value>, continues: bool, accepts: &Accepts) -> Vec<Value> {
    let (mut turns, count) = (Vec::<Value>::new(), messages.len());
    for (index, mut message) in messages.into_iter().enumerate() {
        let is_continued = continues && index + 1 == count;
        if message["role"] == "assistant" && !has_calls(&message) && !is_continued && text(&message).is_empty() {
            message["content"] = accepts.filler.into();
        }
        let Some(last) = turns.last_mut().filter(|_| message["role"] == "user") else {
            turns.push(message);
            continue;
        };
        let lacks_reply = !accepts.user_after_result && (last["role"] == "tool" || has_calls(last));
        if last["role"] == "user" && !accepts.two_users
            || last["role"] == "tool" && lacks_reply && !accepts.keeps_prefix_after_result
        {
            append(last, PARAGRAPH, &text(&message));
        } else {
            turns.extend(lacks_reply.then(|| turn("assistant", accepts.filler)));
            turns.push(message);
        }
    }
    let first = turns.iter().take_while(|message| is_instruction(message)).count();
    let needs_user = match turns.get(first) {
        Some(message) if message["role"] == "assistant" && !accepts.assistant_first => true,
        None if continues => false,
        _ => !accepts.no_user && turns.iter().all(|message| message["role"] != "user"),
    };
    if needs_user {
        turns.insert(first, turn("user", accepts.filler));
    }
    turns
}

/// Moves the system message into the last user turn, for a template that puts it there itself, but only while that turn
/// is the last message. The requests of a tool loop then keep it, and share their prefix.
pub(super) fn keep_system_shown(messages: &mut Vec<Value>, accepts: &Accepts) {
    let last_user = messages.iter().rposition(|message| message["role"] == "user");
    let Some(index) = last_user.filter(|index| index + 1 < messages.len()) else { return };
    if !accepts.system_without_last_user && messages[0]["role"] == "system" {
        let system = messages.remove(0);
        prepend(&mut messages[index - 1], &text(&system), PARAGRAPH);
    }
}
