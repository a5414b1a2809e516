//! The chat in a terminal. A refused turn or a stopped reply never ends it.

use std::future::poll_fn;
use std::io::{self, Write};

use dalsegno_runtime::{Event, Message, Reply, RequestError, Role};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use tokio::signal::unix::{SignalKind, signal};

use super::{Session, note};

const HELP: &str = "\
/clear         forget the conversation
/undo          forget the last question and its reply
/system TEXT   set the system message; without TEXT, go back to the model's own
/exit          leave, as Ctrl-D does
Ctrl-C stops a reply. End a line with \\ to go on in the next.";

pub fn chat(session: &mut Session) -> anyhow::Result<()> {
    // The editor draws on the terminal itself, so that redirected output holds only replies.
    let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
    let mut editor = DefaultEditor::with_config(config)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    note(format_args!("{} on {}; /help lists the commands", session.model.name(), session.model.device()));

    while let Some(line) = read(&mut editor)? {
        match line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), "")) {
            ("", _) => {}
            ("/exit" | "/quit" | "/bye", "") => break,
            ("/help" | "/?", "") => writeln!(io::stderr(), "{HELP}")?,
            ("/clear", "") => session.turns.clear(),
            ("/undo", "") => session.turns.truncate(session.turns.len().saturating_sub(2)),
            ("/system", text) => session.system = Some(text.trim().into()).filter(|_| !text.is_empty()),
            // A line that starts with a path, or goes on after the word, is a question.
            (word, "") if word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic)) => {
                note(format_args!("there is no command {word}; /help lists them"));
            }
            _ => match session.ask(&line) {
                Ok(reply) => {
                    let answer = runtime.block_on(follow(session, reply))?;
                    // A question that was stopped before any answer is withdrawn.
                    if !answer.is_empty() {
                        session.turns.extend([Message::new(Role::User, line), Message::new(Role::Assistant, answer)]);
                    }
                }
                Err(error @ RequestError::TooLong { .. }) => note(format_args!("{error}, or /clear the conversation")),
                Err(error @ RequestError::Prompt(_)) => note(error),
                Err(error) => return Err(error.into()),
            },
        }
    }
    Ok(())
}

/// The next message, or `None` at Ctrl-D. Ctrl-C throws away what was typed.
fn read(editor: &mut DefaultEditor) -> Result<Option<String>, ReadlineError> {
    let mut message = String::new();
    loop {
        match editor.readline(if message.is_empty() { "> " } else { ". " }) {
            Ok(line) => match line.strip_suffix('\\') {
                Some(unfinished) => message.extend([unfinished, "\n"]),
                None => return Ok(Some(message + &line)),
            },
            Err(ReadlineError::Interrupted) => {
                message.clear();
                note("Ctrl-D leaves");
            }
            Err(ReadlineError::Eof) => return Ok(None),
            Err(error) => return Err(error),
        }
    }
}

/// Shows a reply until it ends or Ctrl-C is pressed, and returns its text so far.
async fn follow(session: &Session, mut reply: Reply) -> anyhow::Result<String> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut answer = String::new();
    loop {
        let event = tokio::select! {
            event = poll_fn(|context| reply.poll_next(context)) => event.transpose()?,
            _ = interrupt.recv() => writeln!(io::stdout()).map(|()| None)?,
        };
        let Some(event) = event else { return Ok(answer) };
        session.show(&event)?;
        if let Event::Text(delta) = event {
            answer += &delta.text;
        }
    }
}
