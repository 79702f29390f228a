//! `flowrig chat`

use std::io::{IsTerminal, Write};
use std::sync::Arc;

use anyhow::{Result, bail};
use flowrig_server::{Caller, Chat, Ending, Output, Service, ServiceOptions};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::{Value, json};

use crate::cli::ChatOptions;
use crate::load::{Launch, load};

pub fn run(options: &ChatOptions, launch: &Launch) -> Result<()> {
    let service = load(&options.model, Some(launch), ServiceOptions::default())?;
    if let Err(reason) = &service.model.dialect {
        bail!("{}: {reason}; use an instruction-tuned model, or `flowrig serve` for completions", service.model.name());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (mut editor, is_terminal) = (DefaultEditor::new()?, std::io::stdin().is_terminal());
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
                        messages =
                            [asked, vec![message("assistant", &runtime.block_on(print(output, is_terminal))?)]].concat()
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
    let (mut reply, mut stdout, mut is_cut, mut has_thought) = (String::new(), std::io::stdout(), false, false);
    // Once polled, this takes the signal for good. A script must stay interruptible.
    let mut interrupt = std::pin::pin!(tokio::signal::ctrl_c());
    while let Some(delta) =
        tokio::select! { delta = output.next() => delta?, _ = &mut interrupt, if is_terminal => None }
    {
        // A model's text must not command the terminal.
        let plain =
            |text: &str| text.replace(|character: char| character.is_control() && !"\n\t".contains(character), "");
        let (thought, text) = (delta.parts.reasoning(), delta.parts.text());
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
