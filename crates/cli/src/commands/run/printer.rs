//! Prints a reply as it comes: the answer to stdout, and any thinking to stderr, so that a pipe gets only the answer.

use std::io::{self, IsTerminal, Write};

use packwise_text::Part;

#[derive(Default)]
pub(super) struct Screen {
    pub content: String,
    pub reasoning: String,
}

impl Screen {
    pub fn show(&mut self, parts: Vec<Part>) -> io::Result<()> {
        for part in parts {
            match part {
                Part::Reasoning(text) => {
                    Self::aside(&text);
                    self.reasoning += &text;
                }
                Part::Content(text) => self.show_content(&text)?,
                Part::Call(call) => self.show_content(&format!("{}({})", call.name, call.arguments))?,
            }
        }
        Ok(())
    }

    fn show_content(&mut self, text: &str) -> io::Result<()> {
        if self.content.is_empty() && !self.reasoning.is_empty() {
            Self::aside("\n\n");
        }
        self.content += text;
        let mut stdout = io::stdout().lock();
        stdout.write_all(if stdout.is_terminal() { harmless(text) } else { text.to_owned() }.as_bytes())?;
        stdout.flush()
    }

    /// Ends the last line.
    pub fn finish(&self) -> io::Result<()> {
        if self.content.ends_with('\n') { Ok(()) } else { writeln!(io::stdout()) }
    }

    /// Writes to stderr, dimmed in a terminal.
    pub fn aside(text: &str) {
        let mut stderr = io::stderr().lock();
        let dims = stderr.is_terminal() && std::env::var_os("NO_COLOR").is_none();
        let text = harmless(text);
        let _ = if dims { write!(stderr, "\x1b[2m{text}\x1b[0m") } else { write!(stderr, "{text}") };
    }
}

/// A model can be talked into writing escape sequences, which a terminal would obey.
fn harmless(text: &str) -> String {
    text.replace('\r', "")
        .replace(|character: char| character.is_control() && !matches!(character, '\n' | '\t'), "\u{FFFD}")
}
