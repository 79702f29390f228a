//! `flowrig chat` holds a conversation in the terminal.

use std::fs::File;
use std::io::{IsTerminal, Read, Write};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flowrig_media::{data_url, limits};
use flowrig_runtime::Launch;
use flowrig_server::{Caller, Chat, Ending, Output, Service, ServiceOptions};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::{Value, json};

use crate::cli::ChatOptions;

const ATTACH: &str = "/image";

pub fn run(options: &ChatOptions, launch: &Launch) -> Result<()> {
    options.model.check()?;
    let service = flowrig_runtime::load(&options.model.settings(), Some(launch), ServiceOptions::default())?;
    if let Some(pooler) = &service.model.pooler {
        bail!("{}: {} Use `flowrig serve` for those.", service.model.name(), pooler.refusal("a chat"));
    }
    if let Err(reason) = &service.model.dialect {
        bail!("{}: {reason}; use an instruction-tuned model, or `flowrig serve` for completions", service.model.name());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut editor = DefaultEditor::new()?;
    let is_terminal = std::io::stdin().is_terminal();
    if is_terminal {
        eprintln!("Ctrl-C stops a reply, /clear starts again, and Ctrl-D or /exit leaves.");
        if service.model.pictures.is_ok() {
            eprintln!("/image FILE attaches an image to your next message.");
        }
    }
    let opening = Vec::from_iter(options.system_prompt.iter().map(|text| message("system", text)));
    let mut messages = opening.clone();
    let mut attached = Vec::new();
    loop {
        let line = match editor.readline(if is_terminal { "> " } else { "" }) {
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Interrupted) => continue,
            line => line?,
        };
        editor.add_history_entry(&line)?;
        match line.trim() {
            "" => {}
            "/exit" => return Ok(()),
            "/clear" => {
                messages.clone_from(&opening);
                attached.clear();
            }
            command if command.split_whitespace().next() == Some(ATTACH) => {
                match image_part(&service, command[ATTACH.len()..].trim()) {
                    Ok(part) => attached.push(part),
                    Err(error) if is_terminal => eprintln!("{error:#}"),
                    Err(error) => return Err(error),
                }
            }
            question => {
                let asked = [&messages[..], &[user_message(std::mem::take(&mut attached), question)]].concat();
                match start(&service, asked.clone()) {
                    Ok(output) => {
                        messages = asked;
                        messages.push(message("assistant", &runtime.block_on(print(output, is_terminal))?));
                    }
                    Err(error) if is_terminal => eprintln!("{error}\nType /clear to start again."),
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn user_message(mut parts: Vec<Value>, text: &str) -> Value {
    if parts.is_empty() {
        return message("user", text);
    }
    parts.push(json!({"type": "text", "text": text}));
    json!({"role": "user", "content": parts})
}

/// Reads a picture as a part of a message. The file is the user's own, so no flag has to allow it.
fn image_part(service: &Service, path: &str) -> Result<Value> {
    let model = &service.model;
    let pictures = model.pictures.as_ref().map_err(|reason| anyhow!("{} takes no images: {reason}", model.name()))?;
    ensure!(!path.is_empty(), "write the path of a file after {ATTACH}");
    let read = || -> Result<_> {
        // A terminal quotes the path of a file that is dropped on it.
        let file = File::open(path).or_else(|error| match shlex::split(path).as_deref() {
            Some([unquoted]) => File::open(unquoted),
            _ => Err(error),
        })?;
        let mut bytes = Vec::new();
        file.take(limits::PICTURE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        let url = data_url(&bytes)?;
        pictures.processor(None)?.open(bytes)?;
        Ok(json!({"type": "image_url", "image_url": {"url": url}}))
    };
    read().with_context(|| format!("cannot attach {path}"))
}

fn start(service: &Arc<Service>, messages: Vec<Value>) -> Result<Output> {
    let job = Chat::of(messages).into_job(&service.model)?.with_chat_sampling(&service.model);
    Ok(Output::start(service, job, Caller::now())?)
}

/// Prints a reply until it ends or the user stops it, and returns it. Its thought goes to standard error.
async fn print(mut output: Output, is_terminal: bool) -> Result<String> {
    let mut stdout = std::io::stdout();
    let mut reply = String::new();
    let mut is_cut = false;
    let mut has_thought = false;
    // Once it is polled, this handles Ctrl-C for good. So it is polled only in a terminal, and scripts stay
    // interruptible.
    let mut interrupt = std::pin::pin!(tokio::signal::ctrl_c());
    while let Some(delta) =
        tokio::select! { delta = output.next() => delta?, _ = &mut interrupt, if is_terminal => None }
    {
        // A model's text must not send escape sequences to the terminal.
        let plain =
            |text: &str| text.replace(|character: char| character.is_control() && !"\n\t".contains(character), "");
        let thought = delta.parts.reasoning();
        let text = delta.parts.text();
        has_thought |= !thought.is_empty();
        let gap = if has_thought && reply.is_empty() && !text.is_empty() { "\n\n" } else { "" };
        write!(std::io::stderr(), "{}{gap}", plain(&thought))?;
        write!(stdout, "{}", plain(&text))?;
        stdout.flush()?;
        reply += &text;
        is_cut = delta.ending == Some(Ending::Length);
    }
    writeln!(stdout, "\n")?;
    if is_cut {
        eprintln!("The reply has reached the length limit.");
    }
    Ok(reply)
}
