//! Prepares a model's text for a CommonMark parser, which would take LaTeX's backslashes, underscores and bars for its
//! own, end a Markdown sample at its first inner fence, and hide a list of sources as link definitions.

use std::collections::HashSet;
use std::fmt::Write;
use std::ops::Range;

use linkify::{LinkFinder, LinkKind};
use pulldown_cmark::{Event, Options, Parser, Tag};

use super::math::Formula;

pub(super) const OPTIONS: Options =
    Options::ENABLE_TABLES.union(Options::ENABLE_STRIKETHROUGH).union(Options::ENABLE_TASKLISTS);
/// Stands on both sides of a formula's index. Unicode reserves it for a program's internal use.
pub(super) const MARK: char = '\u{FDD0}';
/// How deep blocks and spans may be nested.
const MAX_DEPTH: usize = 32;

#[derive(Debug, thiserror::Error)]
#[error("The text is nested more than {MAX_DEPTH} levels deep.")]
pub(super) struct TooDeep;

/// Markdown in which each formula is replaced by its index between two [`MARK`]s.
pub(super) struct Source<'a> {
    pub markdown: String,
    /// Each with whether it is in a block quote.
    pub formulas: Vec<(Formula<'a>, bool)>,
}

impl<'a> Source<'a> {
    /// `text` comes from [`normalize`].
    pub fn new(text: &'a str) -> Result<Self, TooDeep> {
        let Layout { is_verbatim, is_quoted, unused_definitions } = Layout::new(text)?;
        let (mut markdown, mut formulas, mut position) = (String::new(), Vec::new(), 0);
        while let Some(character) = text[position..].chars().next() {
            let rest = &text[position..];
            let length = if is_verbatim[position] {
                markdown.push(character);
                character.len_utf8()
            } else if let Some(formula) = Formula::at_start_of(rest) {
                let _ = write!(markdown, "{MARK}{}{MARK}", formulas.len());
                let length = formula.source.len();
                formulas.push((formula, is_quoted[position]));
                length
            } else if let Some(pair) = [r"\\", r"\$", "$$"].into_iter().find(|pair| rest.starts_with(pair)) {
                markdown.push_str(pair);
                pair.len()
            } else {
                if character == '[' && unused_definitions.contains(&position) {
                    markdown.push('\\');
                }
                markdown.push(character);
                character.len_utf8()
            };
            position += length;
        }
        Ok(Self { markdown, formulas })
    }
}

/// What a first parse tells of a text. The lists have an item for each byte.
struct Layout {
    /// In code or a URL, where no formula begins.
    is_verbatim: Vec<bool>,
    is_quoted: Vec<bool>,
    /// Where the link definitions begin that no link uses.
    unused_definitions: HashSet<usize>,
}

impl Layout {
    fn new(text: &str) -> Result<Self, TooDeep> {
        let (mut is_verbatim, mut is_quoted) = (vec![false; text.len()], vec![false; text.len()]);
        let (mut depth, mut used) = (0, HashSet::new());
        let mut events = Parser::new_ext(text, OPTIONS).into_offset_iter();
        for (event, range) in &mut events {
            match event {
                Event::Start(_) if depth == MAX_DEPTH => return Err(TooDeep),
                Event::Start(_) => depth += 1,
                Event::End(_) => depth -= 1,
                _ => {}
            }
            match event {
                Event::Code(_) | Event::Start(Tag::CodeBlock(_)) => is_verbatim[range].fill(true),
                Event::Start(Tag::BlockQuote(_)) => is_quoted[range].fill(true),
                Event::Start(Tag::Link { id, .. } | Tag::Image { id, .. }) => {
                    used.insert(id.to_lowercase());
                }
                _ => {}
            }
        }
        urls(text).into_iter().for_each(|url| is_verbatim[url].fill(true));
        let mut unused_definitions = HashSet::new();
        for (label, definition) in events.reference_definitions().iter() {
            if used.contains(&label.to_lowercase()) {
                is_verbatim[definition.span.clone()].fill(true);
            } else {
                unused_definitions.insert(definition.span.start);
            }
        }
        Ok(Self { is_verbatim, is_quoted, unused_definitions })
    }
}

/// Where the bare URLs are.
pub(super) fn urls(text: &str) -> Vec<Range<usize>> {
    let links = LinkFinder::new().kinds(&[LinkKind::Url]).links(text);
    links.filter(|link| may_link_to(link.as_str())).map(|link| link.start()..link.end()).collect()
}

pub(super) fn may_link_to(url: &str) -> bool {
    url.split_once(':').is_some_and(|(scheme, _)| ["http", "https", "mailto"].contains(&&*scheme.to_ascii_lowercase()))
}

/// Gives the text plain line ends and no [`MARK`], and lengthens the fences around a sample of Markdown that has fences
/// of the same length inside it. An inner block is known by its language.
pub(super) fn normalize(text: &str) -> String {
    let mut lines: Vec<String> = text.replace(MARK, "\u{FFFD}").split('\n').map(str::to_owned).collect();
    // The line and the length of the open fence, and the blocks that are open inside it.
    let (mut outer, mut holds_markdown, mut inner) = (None, false, 0);
    for index in 0..lines.len() {
        if lines[index].ends_with('\r') {
            lines[index].pop();
        }
        let line = lines[index].trim();
        let language = line.trim_start_matches('`');
        let length = line.len() - language.len();
        if length < 3 || language.contains('`') {
            continue;
        }
        match outer {
            None => {
                holds_markdown = length == 3 && ["markdown", "md"].contains(&language.trim());
                outer = Some((index, length));
            }
            Some((_, opening)) if length < opening => {}
            Some((start, _)) if holds_markdown && !language.is_empty() => {
                inner += 1;
                if !lines[start].contains("````") {
                    lines[start] = lines[start].replacen('`', "``", 1);
                }
            }
            Some(_) if !language.is_empty() => {}
            Some(_) if inner > 0 => inner -= 1,
            Some((start, _)) => {
                if holds_markdown && lines[start].contains("````") {
                    lines[index] = lines[index].replacen('`', "``", 1);
                }
                outer = None;
            }
        }
    }
    lines.join("\n")
}
