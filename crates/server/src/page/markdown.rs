//! A model's Markdown as HTML. HTML in the text is escaped, and an image becomes a link, so nothing runs or loads.

use std::collections::HashSet;
use std::ops::Range;

use math_core::MathDisplay;
use pulldown_cmark::{CodeBlockKind, Event, HeadingLevel, LinkType, Parser, Tag, TagEnd, TextMergeWithOffset, html};

use super::highlight::Highlighter;
use super::math::{self, Formula};
use super::source::{self, MARK, OPTIONS, Source, TooDeep};

/// How a formula begins that has a line to itself, with no break before or after it.
const DISPLAYED_MATH: &str = r#"<math display="block""#;

pub(super) fn to_html(text: &str) -> Result<String, TooDeep> {
    let text = source::normalize(text);
    let source = Source::new(&text)?;
    let mut writer = Writer {
        source: &source,
        events: Vec::new(),
        highlighter: Highlighter::new(),
        open_links: 0,
        taken: HashSet::new(),
    };
    writer.write(&mut TextMergeWithOffset::new(Parser::new_ext(&source.markdown, OPTIONS).into_offset_iter()));
    Ok(events_html(writer.events))
}

fn events_html<'a>(events: impl IntoIterator<Item = Event<'a>>) -> String {
    let mut output = String::new();
    html::push_html(&mut output, events.into_iter());
    output
}

/// For an element's content, or an attribute's value in double quotes.
fn escape(text: &str) -> String {
    events_html([Event::Text(text.into())]).replace('"', "&quot;")
}

/// Turns the parser's events into those that are safe to write.
struct Writer<'a> {
    source: &'a Source<'a>,
    events: Vec<Event<'a>>,
    highlighter: Highlighter,
    open_links: usize,
    /// The indices of the formulas that have been written.
    taken: HashSet<usize>,
}

impl<'a> Writer<'a> {
    fn write(&mut self, events: &mut impl Iterator<Item = (Event<'a>, Range<usize>)>) {
        let markdown = self.source.markdown.as_str();
        // What ends each open element.
        let mut closers = Vec::new();
        let mut last_cell_end = 0;
        while let Some((event, range)) = events.next() {
            match event {
                Event::Start(Tag::CodeBlock(kind)) => {
                    let texts = events.by_ref().map_while(|(event, _)| match event {
                        Event::Text(text) => Some(text.into_string()),
                        _ => None,
                    });
                    let code = self.restore(&texts.collect::<String>());
                    self.code_block(&kind, &code, &markdown[range]);
                }
                Event::Start(tag) => {
                    let (opener, closer) = self.element(tag, range);
                    self.events.extend(opener);
                    closers.push(closer);
                }
                Event::End(tag) => {
                    match tag {
                        TagEnd::Link | TagEnd::Image => self.open_links -= 1,
                        TagEnd::TableCell => last_cell_end = range.end,
                        TagEnd::TableRow => self.extra_cells(markdown.get(last_cell_end..range.end).unwrap_or("")),
                        _ => {}
                    }
                    self.events.extend(closers.pop().unwrap_or_default());
                }
                Event::InlineHtml(tag) if ["<br>", "<br/>", "<br />"].contains(&&*tag) => self.html("<br>"),
                Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => self.text(&text),
                Event::Code(code) => {
                    let code = self.restore(&code);
                    self.events.push(Event::Code(code.into()));
                }
                Event::SoftBreak | Event::HardBreak => self.line_break(),
                Event::TaskListMarker(is_done) => self.text(if is_done { "☑ " } else { "☐ " }),
                other => self.events.push(other),
            }
        }
    }

    /// The events before and after an element's content.
    fn element(&mut self, tag: Tag<'a>, range: Range<usize>) -> (Vec<Event<'a>>, Vec<Event<'a>>) {
        let markdown = self.source.markdown.as_str();
        let text = |text: &str| vec![Event::Text(text.to_owned().into())];
        let html = |html: &str| Event::InlineHtml(html.to_owned().into());
        let tag = match tag {
            Tag::Emphasis | Tag::Strong | Tag::Strikethrough => {
                if let Some(marks) = literal_marks(&tag, markdown, range) {
                    return (text(marks), text(marks));
                }
                tag
            }
            Tag::Link { link_type, dest_url, title, id } | Tag::Image { link_type, dest_url, title, id } => {
                self.open_links += 1;
                let (url, title) = (self.restore(&dest_url), self.restore(&title));
                if link_type == LinkType::Autolink && !source::may_link_to(&url) {
                    return (text("<"), text(">"));
                }
                let is_safe = link_type == LinkType::Email || source::may_link_to(&url);
                if !is_safe || self.open_links > 1 {
                    return (text("["), text(&format!("]({url})")));
                }
                let link = Tag::Link { link_type, dest_url: url.as_str().to_owned().into(), title: title.into(), id };
                if markdown[range].trim_start_matches('!').starts_with("[]") {
                    return (vec![Event::Start(link), Event::Text(url.into())], vec![Event::End(TagEnd::Link)]);
                }
                link
            }
            // The page has the only `h1`.
            Tag::Heading { level, id, classes, attrs } => {
                let level = HeadingLevel::try_from(level as usize + 1).unwrap_or(level);
                Tag::Heading { level, id, classes, attrs }
            }
            Tag::HtmlBlock => return (vec![html(r#"<p class="verbatim">"#)], vec![html("</p>")]),
            Tag::Table(_) => {
                let opener = vec![html(r#"<div class="table">"#), Event::Start(tag)];
                return (opener, vec![Event::End(TagEnd::Table), html("</div>")]);
            }
            other => other,
        };
        let end = Event::End(tag.to_end());
        (vec![Event::Start(tag)], vec![end])
    }

    /// The parser drops what a row has beyond the columns of its table's head.
    fn extra_cells(&mut self, rest_of_row: &str) {
        let extra = rest_of_row.trim().trim_matches('|').trim();
        if !extra.is_empty() {
            self.html("<td>");
            self.text(extra);
            self.html("</td>");
        }
    }

    fn code_block(&mut self, kind: &CodeBlockKind, code: &str, written: &str) {
        let language = match kind {
            CodeBlockKind::Fenced(info) => self.restore(info.split([' ', ',']).next().unwrap_or_default()),
            CodeBlockKind::Indented => String::new(),
        };
        if language == "math"
            && let Ok(mathml) = math::to_mathml(code, MathDisplay::Block)
        {
            return self.html(format!("<p>{mathml}</p>"));
        }
        // A block that is still coming is left plain, as parsing it at every token would slow the model.
        let is_closed = written.trim_end().ends_with("```") || written.trim_end().ends_with("~~~");
        let highlighted = if is_closed { self.highlighter.html(&language, code) } else { None };
        let (language, code) = (escape(&language), highlighted.unwrap_or_else(|| escape(code)));
        self.html(format!(r#"<div class="code" data-language="{language}"><pre><code>{code}</code></pre></div>"#));
    }

    /// Writes text, with its formulas typeset and its URLs as links.
    fn text(&mut self, text: &str) {
        for (index, piece) in text.split(MARK).enumerate() {
            match self.take_formula(index, piece) {
                Some((formula, is_quoted)) => self.formula(formula, *is_quoted),
                None if piece.is_empty() => {}
                None => self.prose(piece),
            }
        }
    }

    fn formula(&mut self, formula: &Formula, is_quoted: bool) {
        let html = formula.mathml(is_quoted).unwrap_or_else(|error| {
            let (reason, source) = (escape(&error.to_string()), escape(formula.source));
            format!(r#"<span class="verbatim" title="{reason}">{source}</span>"#)
        });
        if html.starts_with(DISPLAYED_MATH) && self.events.last() == Some(&Event::HardBreak) {
            self.events.pop();
        }
        self.html(html);
    }

    /// Lines are kept as they were written, as in a poem.
    fn line_break(&mut self) {
        if !matches!(self.events.last(), Some(Event::InlineHtml(html)) if html.starts_with(DISPLAYED_MATH)) {
            self.events.push(Event::HardBreak);
        }
    }

    fn prose(&mut self, text: &str) {
        let mut written = 0;
        for range in if self.open_links == 0 { source::urls(text) } else { Vec::new() } {
            let (before, url) = (escape(&text[written..range.start]), escape(&text[range.clone()]));
            self.html(format!(r#"{before}<a href="{url}">{url}</a>"#));
            written = range.end;
        }
        self.html(escape(&text[written..]));
    }

    fn html(&mut self, html: impl Into<String>) {
        self.events.push(Event::InlineHtml(html.into().into()));
    }

    /// The formula that the piece at `index` of a text split at each [`MARK`] stands for. Each is given out once, as a
    /// character reference can spell the mark.
    fn take_formula(&mut self, index: usize, piece: &str) -> Option<&'a (Formula<'a>, bool)> {
        let number = piece.parse().ok().filter(|&number| index % 2 == 1 && self.taken.insert(number))?;
        self.source.formulas.get(number)
    }

    /// The text as it was written, for places that cannot hold a formula.
    fn restore(&mut self, text: &str) -> String {
        let mut restored = String::new();
        for (index, piece) in text.split(MARK).enumerate() {
            restored += self.take_formula(index, piece).map_or(piece, |(formula, _)| formula.source);
        }
        restored
    }
}

/// The marks of an emphasis that is really arithmetic (`2*3*4`), a range (`1~2`) or a name (`__init__.py`).
fn literal_marks<'a>(tag: &Tag, markdown: &'a str, range: Range<usize>) -> Option<&'a str> {
    let (before, written, after) = (&markdown[..range.start], &markdown[range.clone()], &markdown[range.end..]);
    let is_double = *tag == Tag::Strong || written.starts_with("~~");
    let marks = written.get(..1 + usize::from(is_double))?;
    let is_literal = match marks {
        "*" | "**" => before.ends_with(|last: char| last.is_ascii_alphanumeric() || last == ')' || last == ']'),
        "__" => before.ends_with(['.', '/']) || after.starts_with('(') || after.starts_with(".py"),
        _ => marks == "~",
    };
    is_literal.then_some(marks)
}
