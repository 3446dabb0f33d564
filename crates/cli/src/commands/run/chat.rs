//! The interactive loop.

use std::io;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use packwise_text::ChatInput;
use rustyline::error::ReadlineError;
use rustyline::{Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use super::session::Session;

const HELP: &str = "Ctrl-C stops an answer, Alt-Enter breaks a line, /clear starts over, and Ctrl-D or /exit leaves.";

pub(super) fn run(session: &mut Session, initial: ChatInput) -> Result<()> {
    // PreferTerm keeps the line editor on the terminal when stdout is redirected.
    let config = Config::builder().auto_add_history(true).behavior(rustyline::Behavior::PreferTerm).build();
    let mut editor = DefaultEditor::with_config(config).context("cannot use this terminal")?;
    editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
    signal_hook::flag::register(signal_hook::consts::SIGINT, session.interrupted.clone())?;
    tracing::info!("{HELP}");
    let mut chat = initial.clone();
    loop {
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Interrupted) => "/help".to_owned(),
            Err(error) => return Err(error).context("cannot read from the terminal"),
        };
        session.interrupted.store(false, Ordering::Relaxed);
        match line.trim() {
            "" => {}
            "/exit" | "/quit" | "/bye" => return Ok(()),
            "/clear" => chat = initial.clone(),
            "/help" | "/?" => tracing::info!("{HELP}"),
            _ => match session.answer(&mut chat, &line) {
                Err(error) if !error.is::<io::Error>() => {
                    tracing::error!("{error:#}\nThat message was not kept; /clear starts over.")
                }
                outcome => outcome?,
            },
        }
    }
}
