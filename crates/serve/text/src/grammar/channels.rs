//! Writes the Lark grammar of a reply that is a series of messages: a free thought, and then the answer or calls.

use super::calls::{self, arguments_schema};
use super::lark::{ANY_TEXT, LarkWriter, literal};
use super::schema::Notation;
use super::{Calls, Shape};
use crate::messages::{CHANNEL, CONSTRAIN, FUNCTIONS, MESSAGE, Protocol, START, TO};
use crate::{Thought, ToolFormat};

/// Returns the rule for the reply, up to the marker after its last message, which is an end token.
pub(super) fn rule<'a>(
    writer: &mut LarkWriter<'a>,
    protocol: &Protocol,
    shape: Shape<'a>,
    answer: Option<String>,
) -> Result<String, String> {
    let is_harmony = shape.format == ToolFormat::Harmony;
    // A recipient is set off from the role by a space.
    let thought = format!("{}{}", if is_harmony { "" } else { " " }, protocol.thought.open);
    // The headers of calls begin with the same marker, which therefore has to be a lexeme of its own.
    let header = |header: &str| match header.strip_prefix(CHANNEL) {
        Some(name) => format!("{} {} {}", writer.marker(CHANNEL), literal(name), writer.marker(MESSAGE)),
        None => format!("{} {}", literal(header), writer.marker(MESSAGE)),
    };
    let [thought_header, answer_header, preamble_header] =
        [&thought, protocol.answer, "<|channel|>commentary"].map(header);
    let end = writer.marker(protocol.thought.close);
    let next = format!(r#"{} "assistant""#, writer.marker(START));
    let free_body = format!("{} {next}", writer.text_through(protocol.thought.close));

    let mut options = Vec::new();
    let must_call = shape.calls.is_some_and(|calls| calls.are_required);
    let is_answering = shape.thought == Thought::Answering;
    if !must_call {
        let header = if is_answering { "" } else { &answer_header };
        options.push(format!("{header} {}", answer.as_deref().unwrap_or(ANY_TEXT)));
    }
    if let Some(calls) = shape.calls.filter(|_| must_call || !is_answering) {
        let call =
            if is_harmony { harmony_call(writer, calls) } else { atem_calls(writer, calls, &format!("{end} {next}")) }?;
        options.push(if is_answering { format!("{end} {next} {call}") } else { call });
    }
    // A preamble before a call is part of the reply's text, so none is allowed if that text is constrained.
    let has_preamble = is_harmony && shape.calls.is_some() && !must_call && !is_answering && answer.is_none();
    let preamble = if has_preamble { format!("({preamble_header} {free_body})?") } else { String::new() };
    let thought = match shape.thought {
        Thought::Possible(_) => format!("({thought_header} {free_body})?"),
        Thought::Open(_) => free_body,
        Thought::None | Thought::Answering => String::new(),
    };
    Ok(format!("{thought} {preamble} ({})", options.join(" | ")))
}

/// Returns the rule for Muse's calls, each of which is a message to its tool. `gap` leads from one to the next.
fn atem_calls<'a>(writer: &mut LarkWriter<'a>, calls: Calls<'a>, gap: &str) -> Result<String, String> {
    let layout = ToolFormat::Atem.layout();
    let start = writer.marker(&[MESSAGE, layout.openers[0], layout.start].concat());
    let mut options = Vec::new();
    for tool in calls.tools {
        let call = calls::call(writer, layout, &tool.name, arguments_schema(tool, calls.are_required))?;
        options.push(format!("{} {start} {call}", literal(&format!(" {TO}{}", tool.name))));
    }
    let call = writer.define("call", "", &format!("({}) {}", options.join(" | "), writer.marker(layout.end)));
    Ok(calls::repeated(&call, gap, calls.max_calls))
}

/// Returns the rule for one call. It allows the recipient before the channel and spaces in the JSON, as the template
/// writes them, and also the other order without spaces, which the model prefers.
fn harmony_call<'a>(writer: &mut LarkWriter<'a>, calls: Calls<'a>) -> Result<String, String> {
    let [channel, constrain, message] = [CHANNEL, CONSTRAIN, MESSAGE].map(|marker| writer.marker(marker));
    let kind = writer.define("kind", "", &format!(r#"(" json" | " "? {constrain} "json")? {message}"#));
    let mut options = Vec::new();
    for tool in calls.tools {
        let arguments =
            writer.json(arguments_schema(tool, calls.are_required), Notation::FreeJson, Some(&tool.name))?;
        let recipient = format!(" {TO}{FUNCTIONS}{}", tool.name);
        let (before, after) = (literal(&recipient), literal(&format!("commentary{recipient}")));
        options.push(format!(r#"({before} {channel} "commentary" | {channel} {after}) {kind} {arguments}"#));
    }
    Ok(writer.define("call", "", &options.join(" | ")))
}
