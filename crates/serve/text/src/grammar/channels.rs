//! Writes the Lark grammar of a reply in gpt-oss's harmony format: a free analysis, and then the answer or a call.

use super::calls::arguments_schema;
use super::lark::{ANY_TEXT, LarkWriter, literal};
use super::schema::Spacing;
use super::{Calls, Shape};
use crate::Thought;
use crate::harmony::{CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, START, TO};

/// Returns the rule for the reply, up to the last message's `<|return|>` or `<|call|>`, which are end tokens.
pub(super) fn rule<'a>(
    writer: &mut LarkWriter<'a>,
    shape: Shape<'a>,
    answer: Option<String>,
) -> Result<String, String> {
    let [start, channel, message, end] = [START, CHANNEL, MESSAGE, END].map(|marker| writer.marker(marker));
    let header = |name: &str| format!(r#"{channel} "{name}" {message}"#);
    let next = format!(r#"{start} "assistant""#);
    let free_body = format!("{} {next}", writer.text_through(END));

    let mut options = Vec::new();
    let must_call = shape.calls.is_some_and(|calls| calls.are_required);
    let is_answering = shape.thought == Thought::Answering;
    if !must_call {
        let header = if is_answering { String::new() } else { header("final") };
        options.push(format!("{header} {}", answer.as_deref().unwrap_or(ANY_TEXT)));
    }
    if let Some(calls) = shape.calls.filter(|_| must_call || !is_answering) {
        let call = call(writer, calls)?;
        options.push(if is_answering { format!("{end} {next} {call}") } else { call });
    }
    // A preamble before a call is part of the reply's text, so none is allowed if that text is constrained.
    let has_preamble = shape.calls.is_some() && !must_call && !is_answering && answer.is_none();
    let preamble = if has_preamble { format!("({} {free_body})?", header("commentary")) } else { String::new() };
    let thought = match shape.thought {
        Thought::Possible(_) => format!("({} {free_body})?", header("analysis")),
        Thought::Open(_) => free_body,
        Thought::None | Thought::Answering => String::new(),
    };
    Ok(format!("{thought} {preamble} ({})", options.join(" | ")))
}

/// Returns the rule for one call. It allows the recipient before the channel and spaces in the JSON, as the template
/// writes them, and also the other order without spaces, which the model prefers.
fn call<'a>(writer: &mut LarkWriter<'a>, calls: Calls<'a>) -> Result<String, String> {
    let [channel, constrain, message] = [CHANNEL, CONSTRAIN, MESSAGE].map(|marker| writer.marker(marker));
    let kind = writer.define("kind", "", &format!(r#"(" json" | " "? {constrain} "json")? {message}"#));
    let mut options = Vec::new();
    for tool in calls.tools {
        let arguments = writer.json(arguments_schema(tool, calls.are_required), Spacing::Free, Some(&tool.name))?;
        let recipient = format!(" {TO}{FUNCTIONS}{}", tool.name);
        let (before, after) = (literal(&recipient), literal(&format!("commentary{recipient}")));
        options.push(format!(r#"({before} {channel} "commentary" | {channel} {after}) {kind} {arguments}"#));
    }
    Ok(writer.define("call", "", &options.join(" | ")))
}
