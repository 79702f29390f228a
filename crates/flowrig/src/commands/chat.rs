//! `flowrig chat` holds a conversation in the terminal.

use std::io::{IsTerminal, Write};
use std::sync::Arc;

use anyhow::{Result, bail};
use flowrig_runtime::Launch;
use flowrig_server::{Caller, Chat, Ending, Output, Service, ServiceOptions};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::{Value, json};

use crate::cli::ChatOptions;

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
    }
    let opening = Vec::from_iter(options.system_prompt.iter().map(|text| message("system", text)));
    let mut messages = opening.clone();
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
            "/clear" => messages.clone_from(&opening),
            question => {
                let asked = [&messages[..], &[message("user", question)]].concat();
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

fn start(service: &Arc<Service>, messages: Vec<Value>) -> Result<Output> {
    Ok(Output::start(service, Chat::of(messages).into_job(&service.model)?, Caller::now())?)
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
