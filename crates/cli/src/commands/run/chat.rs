//! The interactive loop.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use packwise_text::{ChatInput, ImageData};
use rustyline::error::ReadlineError;
use rustyline::{Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use super::session::Session;
use crate::input;

const HELP: &str = "Ctrl-C stops an answer, Alt-Enter breaks a line, /image FILE adds a picture to the next message, \
                    /clear starts over, and Ctrl-D or /exit leaves.";

/// `images` go with the first message.
pub(super) fn run(session: &mut Session, initial: ChatInput, mut images: Vec<ImageData>) -> Result<()> {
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
            "/clear" => (chat, images) = (initial.clone(), Vec::new()),
            "/help" | "/?" => tracing::info!("{HELP}"),
            command if command == "/image" || command.starts_with("/image ") => {
                match read_image(session, command["/image".len()..].trim()) {
                    Ok(image) => {
                        images.push(image);
                        tracing::info!("That picture goes with your next message.");
                    }
                    Err(error) => tracing::error!("{error:#}"),
                }
            }
            _ => match session.answer(&mut chat, &line, &std::mem::take(&mut images)) {
                Err(error) if !error.is::<io::Error>() => {
                    tracing::error!("{error:#}\nThat message was not kept; /clear starts over.")
                }
                outcome => outcome?,
            },
        }
    }
}

/// `typed` is a path as it is, or as a shell would take it. A terminal quotes the path of a file that is dropped on it.
fn read_image(session: &mut Session, typed: &str) -> Result<ImageData> {
    ensure!(!typed.is_empty(), "name the picture's file, as in /image photo.jpg");
    let mut path = match shlex::split(typed).as_deref() {
        Some([unquoted]) if !PathBuf::from(typed).exists() => PathBuf::from(unquoted),
        _ => PathBuf::from(typed),
    };
    if let (Ok(rest), Some(home)) = (path.strip_prefix("~"), std::env::home_dir()) {
        path = home.join(rest);
    }
    let image = input::read_image(&path)?;
    session.check_image(&image).map(|()| image)
}
