//! The chat's input line.

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use super::history::{History, MAX_ENTRIES};

/// Begins and ends a message of several lines.
const QUOTES: &str = "\"\"\"";

pub(super) enum Input {
    Text(String),
    /// Ctrl-C
    Cancelled,
    /// Ctrl-D
    End,
}

pub(super) struct Editor {
    line: DefaultEditor,
    pub history: History,
}

impl Editor {
    pub fn new(history: History) -> Result<Self> {
        // PreferTerm keeps the line editor on the terminal when stdout is redirected.
        let config = Config::builder().max_history_size(MAX_ENTRIES)?.behavior(Behavior::PreferTerm).build();
        let mut line = DefaultEditor::with_config(config).context("cannot use this terminal")?;
        line.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        for entry in history.entries() {
            line.add_history_entry(entry)?;
        }
        Ok(Self { line, history })
    }

    /// A command or a message.
    pub fn read(&mut self) -> Result<Input> {
        let mut text = match self.read_line("> ")? {
            Input::Text(text) => text,
            other => return Ok(other),
        };
        // The quotes may also begin a command's argument.
        let opening = text.find(QUOTES).filter(|&at| at == 0 || (text.starts_with('/') && text[..at].ends_with(' ')));
        if let Some(at) = opening {
            while !text[at + QUOTES.len()..].contains(QUOTES) {
                match self.read_line(". ")? {
                    Input::Text(more) => text = format!("{text}\n{more}"),
                    _ => return Ok(Input::Cancelled),
                }
            }
            if let Some(inner) = text[at + QUOTES.len()..].trim_end().strip_suffix(QUOTES) {
                let inner = inner.trim_matches('\n');
                // Quoted text is never a command.
                let guard = if at == 0 && inner.starts_with('/') { " " } else { "" };
                text = format!("{}{guard}{inner}", &text[..at]);
            }
        }
        if !text.trim().is_empty() {
            self.line.add_history_entry(&text)?;
            self.history.add(&text);
        }
        Ok(Input::Text(text))
    }

    pub fn confirm(&mut self, question: &str) -> Result<bool> {
        let answer = self.read_line(&format!("{question} [y/N] "))?;
        Ok(matches!(answer, Input::Text(answer) if crate::terminal::is_yes(&answer)))
    }

    fn read_line(&mut self, prompt: &str) -> Result<Input> {
        match self.line.readline(prompt) {
            Ok(line) => Ok(Input::Text(line)),
            Err(ReadlineError::Eof) => Ok(Input::End),
            Err(ReadlineError::Interrupted) => Ok(Input::Cancelled),
            Err(error) => Err(error).context("cannot read from the terminal"),
        }
    }
}
