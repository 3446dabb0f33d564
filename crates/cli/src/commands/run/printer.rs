//! Prints a reply as it streams: content to stdout and reasoning to stderr, so that a pipe gets only the answer.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use packwise_generation::{Logprob, Sink};
use packwise_text::{Delta, Message, Role};

use crate::terminal::printable;

pub(super) struct ReplyPrinter {
    /// What has been printed.
    reply: Message,
    /// The first failure to write to stdout, which cancels the generation.
    error: Option<io::Error>,
    interrupted: Arc<AtomicBool>,
}

impl ReplyPrinter {
    /// Setting `interrupted` cancels the generation.
    pub fn new(interrupted: Arc<AtomicBool>) -> Self {
        Self { reply: Message::new(Role::Assistant, ""), error: None, interrupted }
    }

    /// Ends the last line, and returns the reply.
    pub fn finish(self) -> io::Result<Message> {
        if let Some(error) = self.error {
            return Err(error);
        }
        if !self.reply.content.ends_with('\n') {
            writeln!(io::stdout())?;
        }
        Ok(self.reply)
    }

    fn print(&mut self, delta: Delta) -> io::Result<()> {
        match delta {
            Delta::Reasoning(text) => {
                print_dimmed(&text);
                self.reply.reasoning += &text;
                Ok(())
            }
            Delta::Content(text) => self.print_content(&text),
            Delta::CallName(_) | Delta::CallArguments(_) => Ok(()),
            Delta::CallEnd(call) => self.print_content(&format!("{}({})", call.name, call.arguments)),
        }
    }

    fn print_content(&mut self, text: &str) -> io::Result<()> {
        if self.reply.content.is_empty() && !self.reply.reasoning.is_empty() {
            print_dimmed("\n\n");
        }
        self.reply.content += text;
        let mut stdout = io::stdout().lock();
        let text = if stdout.is_terminal() { &sanitize(text) } else { text };
        stdout.write_all(text.as_bytes())?;
        stdout.flush()
    }
}

impl Sink for ReplyPrinter {
    fn output(&mut self, deltas: Vec<Delta>, _logprob: Option<Logprob>) {
        if self.error.is_none() {
            self.error = deltas.into_iter().try_for_each(|delta| self.print(delta)).err();
        }
    }

    fn is_cancelled(&self) -> bool {
        self.error.is_some() || self.interrupted.load(Ordering::Relaxed)
    }
}

/// Writes to stderr, dimmed in a terminal.
pub(super) fn print_dimmed(text: &str) {
    let mut stderr = io::stderr().lock();
    let dims = stderr.is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let text = sanitize(text);
    let _ = if dims { write!(stderr, "\x1b[2m{text}\x1b[0m") } else { write!(stderr, "{text}") };
}

/// A carriage return is dropped, since its line feed may come in the next piece.
fn sanitize(text: &str) -> String {
    printable(&text.replace('\r', ""))
}
