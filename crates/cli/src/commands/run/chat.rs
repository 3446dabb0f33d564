//! The interactive loop.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use anyhow::Result;
use packwise_text::ImageData;

use super::commands;
use super::editor::{Editor, Input};
use super::history::History;
use super::session::Session;
use super::transcript::Transcript;

const GREETING: &str = "Ctrl-C stops an answer, Ctrl-D or /exit leaves, and /help lists the commands.";

pub(super) struct Chat {
    pub session: Session,
    pub transcript: Transcript,
    /// These go with the next message.
    pub images: Vec<ImageData>,
    pub editor: Editor,
    /// The file that this conversation was last saved to, which `/save` replaces without asking.
    pub saved_to: Option<PathBuf>,
}

/// `images` go with the first message.
pub(super) fn run(session: Session, transcript: Transcript, images: Vec<ImageData>, history: History) -> Result<()> {
    let mut chat = Chat { session, transcript, images, editor: Editor::new(history)?, saved_to: None };
    signal_hook::flag::register(signal_hook::consts::SIGINT, chat.session.interrupted.clone())?;
    tracing::info!("{GREETING}");
    loop {
        let line = match chat.editor.read()? {
            Input::Text(line) => line,
            Input::End => return Ok(()),
            Input::Cancelled => {
                tracing::info!("{GREETING}");
                continue;
            }
        };
        chat.session.interrupted.store(false, Ordering::Relaxed);
        match commands::parse(&line) {
            Some(("exit" | "quit" | "bye", _)) => return Ok(()),
            Some((name, argument)) => {
                chat.run_command(name, argument).unwrap_or_else(|error| tracing::error!("{error:#}"))
            }
            None if line.trim().is_empty() => {}
            None => {
                let text = line.strip_prefix(' ').filter(|rest| rest.starts_with('/')).unwrap_or(&line);
                match chat.session.answer(&mut chat.transcript, text, &std::mem::take(&mut chat.images)) {
                    Err(error) if !error.is::<io::Error>() => {
                        tracing::error!("{error:#}\nThat message was not kept; the up arrow brings it back.")
                    }
                    outcome => outcome?,
                }
            }
        }
    }
}
