//! Prints a reply as it comes: the answer to stdout, and any reasoning to stderr, so that a pipe gets only the answer.

use std::io::{self, IsTerminal, Write};

use packwise_text::Part;

#[derive(Default)]
pub(super) struct ReplyPrinter {
    pub content: String,
    pub reasoning: String,
}

impl ReplyPrinter {
    pub fn print(&mut self, parts: Vec<Part>) -> io::Result<()> {
        for part in parts {
            match part {
                Part::Reasoning(text) => {
                    Self::print_dimmed(&text);
                    self.reasoning += &text;
                }
                Part::Content(text) => self.print_content(&text)?,
                Part::Call(call) => self.print_content(&format!("{}({})", call.name, call.arguments))?,
            }
        }
        Ok(())
    }

    fn print_content(&mut self, text: &str) -> io::Result<()> {
        if self.content.is_empty() && !self.reasoning.is_empty() {
            Self::print_dimmed("\n\n");
        }
        self.content += text;
        let mut stdout = io::stdout().lock();
        stdout.write_all(if stdout.is_terminal() { sanitize(text) } else { text.to_owned() }.as_bytes())?;
        stdout.flush()
    }

    /// Ends the last line.
    pub fn finish(&self) -> io::Result<()> {
        if self.content.ends_with('\n') { Ok(()) } else { writeln!(io::stdout()) }
    }

    /// Writes to stderr, dimmed in a terminal.
    pub fn print_dimmed(text: &str) {
        let mut stderr = io::stderr().lock();
        let dims = stderr.is_terminal() && std::env::var_os("NO_COLOR").is_none();
        let text = sanitize(text);
        let _ = if dims { write!(stderr, "\x1b[2m{text}\x1b[0m") } else { write!(stderr, "{text}") };
    }
}

/// Replaces control characters, since a model could write escape sequences that the terminal would obey.
fn sanitize(text: &str) -> String {
    text.replace('\r', "")
        .replace(|character: char| character.is_control() && !matches!(character, '\n' | '\t'), "\u{FFFD}")
}
