//! The fixed text around a call's name and arguments, and a cursor that matches it in a reply that is still arriving.

/// The most bytes that one pattern may span, whitespace included. It keeps parsing time linear.
pub(crate) const MAX_LOOKAHEAD: usize = 1024;

#[derive(Clone, Copy)]
pub(crate) enum Piece {
    /// Whitespace is ignored when this is read.
    Text(&'static str),
    /// The name of a function or a parameter.
    Name,
    /// Any text on one line up to the next piece, such as a call's id. It is written as the text given.
    Any(&'static str),
}

pub(crate) type Pattern = &'static [Piece];

pub(super) fn write(pattern: &[Piece], name: &str) -> String {
    let text = |piece: &Piece| match *piece {
        Piece::Text(text) | Piece::Any(text) => text,
        Piece::Name => name,
    };
    pattern.iter().map(text).collect()
}

/// The text that a pattern starts with, without whitespace around it.
pub(super) fn first_text(pattern: &[Piece]) -> &'static str {
    if let [Piece::Text(text), ..] = pattern { text.trim() } else { "" }
}

/// Why reading cannot go on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stop {
    /// More text may complete it.
    Incomplete,
    Malformed,
}

#[derive(Default)]
pub(super) struct Captures<'a> {
    pub name: &'a str,
    pub any: &'a str,
}

/// A position in the reply. A match that fails leaves it where it was.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub text: &'a str,
    pub position: usize,
    /// Whether the reply has ended.
    pub is_last: bool,
}

impl<'a> Input<'a> {
    pub fn rest(&self) -> &'a str {
        &self.text[self.position..]
    }

    /// What it means to run out of text.
    pub fn shortage(&self) -> Stop {
        if self.is_last { Stop::Malformed } else { Stop::Incomplete }
    }

    /// The same position, with the text cut off after [`MAX_LOOKAHEAD`] bytes.
    pub(super) fn window(&self) -> Self {
        let end = self.text.floor_char_boundary(self.position + MAX_LOOKAHEAD);
        Self { text: &self.text[..end], position: self.position, is_last: self.is_last || end < self.text.len() }
    }

    /// Skips whitespace, and returns the character after it without taking that.
    pub(super) fn peek(&mut self) -> Result<char, Stop> {
        let window = self.window();
        let rest = window.rest().trim_start();
        let next = rest.chars().next().ok_or(window.shortage())?;
        self.position = window.text.len() - rest.len();
        Ok(next)
    }

    /// Whether only whitespace is left of the reply.
    pub(super) fn is_at_end(&self) -> Result<bool, Stop> {
        match { *self }.peek() {
            Ok(_) => Ok(false),
            Err(Stop::Incomplete) => Err(Stop::Incomplete),
            Err(Stop::Malformed) => Ok(self.window().text.len() == self.text.len()),
        }
    }

    /// Takes this text if it comes next. The only error is `Incomplete`.
    pub fn accept(&mut self, text: &'static str) -> Result<bool, Stop> {
        Ok(self.accept_pattern(&[Piece::Text(text)])?.is_some())
    }

    pub(super) fn accept_pattern(&mut self, pattern: &[Piece]) -> Result<Option<Captures<'a>>, Stop> {
        match self.expect(pattern) {
            Err(Stop::Malformed) => Ok(None),
            result => result.map(Some),
        }
    }

    pub(super) fn expect(&mut self, pattern: &[Piece]) -> Result<Captures<'a>, Stop> {
        let (mut window, mut captures) = (self.window(), Captures::default());
        for (index, piece) in pattern.iter().enumerate() {
            let following = first_text(&pattern[index + 1..]);
            match piece {
                Piece::Text(text) => window.take_text(text)?,
                Piece::Name => captures.name = window.take_name(following)?,
                Piece::Any(_) => captures.any = window.take_any(following)?,
            }
        }
        self.position = window.position;
        Ok(captures)
    }

    fn take_text(&mut self, text: &str) -> Result<(), Stop> {
        for wanted in text.chars().filter(|character| !character.is_whitespace()) {
            if self.peek()? != wanted {
                return Err(Stop::Malformed);
            }
            self.position += wanted.len_utf8();
        }
        Ok(())
    }

    /// With no text to follow it, a name ends at whitespace or a bracket.
    fn take_name(&mut self, following: &str) -> Result<&'a str, Stop> {
        self.peek()?;
        let ends_name = |character: char| match following.chars().next() {
            Some(first) => character == first || matches!(character, '\n' | '<'),
            None => character.is_whitespace() || "<({[".contains(character),
        };
        let length = self.rest().find(ends_name).ok_or(self.shortage())?;
        let name = self.rest()[..length].trim_end();
        self.position += length;
        if name.is_empty() { Err(Stop::Malformed) } else { Ok(name) }
    }

    fn take_any(&mut self, following: &str) -> Result<&'a str, Stop> {
        let (line, is_whole_line) = self.rest().split_once('\n').map_or((self.rest(), false), |(line, _)| (line, true));
        let length = line.find(following).ok_or(if is_whole_line { Stop::Malformed } else { self.shortage() })?;
        self.position += length;
        Ok(&line[..length])
    }
}
