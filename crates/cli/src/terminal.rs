//! Keeps escape sequences in file names, metadata, templates and answers from reaching the terminal.
//!
//! Everything for stderr passes through [`printable`] in `logging`. Commands write their results to [`stdout`].

use std::io::{self, IsTerminal, Write};

/// Replaces every control character but a line break and a tab, since a terminal would obey it.
pub(crate) fn printable(text: &str) -> String {
    text.replace("\r\n", "\n")
        .replace(|character: char| character.is_control() && !matches!(character, '\n' | '\t'), "\u{FFFD}")
}

/// The same for a name that must stay on its line.
pub(crate) fn one_line(text: &str) -> String {
    text.replace(char::is_control, "\u{FFFD}")
}

/// Whether this answer to a question with `[y/N]` agrees.
pub(crate) fn is_yes(answer: &str) -> bool {
    ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}

/// Standard output. A pipe or a file gets the text unchanged, and a terminal gets it [`printable`].
pub(crate) fn stdout() -> impl Write {
    Stdout { is_terminal: io::stdout().is_terminal() }
}

struct Stdout {
    is_terminal: bool,
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.is_terminal {
            return io::stdout().write(bytes);
        }
        io::stdout().write_all(printable(&String::from_utf8_lossy(bytes)).as_bytes())?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
