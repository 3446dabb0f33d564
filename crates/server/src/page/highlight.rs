//! Syntax highlighting. The HTML has a span for each scope, with classes that `markdown.css` gives colours.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use syntect::html::{ClassStyle, ClassedHTMLGenerator};
use syntect::parsing::{SyntaxReference, SyntaxSet};

/// For all the code in one text.
const MAX_BYTES: usize = 64 << 10;
const MAX_TIME: Duration = Duration::from_secs(10);
/// The grammars' regular expressions backtrack, so their time grows faster than a line's length.
const MAX_LINE_BYTES: usize = 500;
const MAX_CACHE_BYTES: usize = 4 << 20;

static SYNTAXES: LazyLock<SyntaxSet> = LazyLock::new(SyntaxSet::load_defaults_newlines);
/// An answer is rendered again and again while it streams, and its finished blocks do not change.
static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Cache {
    html: HashMap<(&'static str, String), String>,
    bytes: usize,
}

/// Highlights the code blocks of one text, within its limits.
pub(super) struct Highlighter {
    bytes_left: usize,
    deadline: Instant,
}

impl Highlighter {
    pub fn new() -> Self {
        Self { bytes_left: MAX_BYTES, deadline: Instant::now() + MAX_TIME }
    }

    /// `None` if the language is unknown, or the code is over a limit.
    pub fn html(&mut self, language: &str, code: &str) -> Option<String> {
        let syntax = syntax(language)?;
        if code.lines().any(|line| line.len() > MAX_LINE_BYTES) {
            return None;
        }
        self.bytes_left = self.bytes_left.checked_sub(code.len())?;
        let key = (syntax.name.as_str(), code.to_owned());
        let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(html) = cache.html.get(&key) {
            return Some(html.clone());
        }
        let html = self.parse(syntax, code)?;
        if cache.bytes > MAX_CACHE_BYTES {
            *cache = Cache::default();
        }
        cache.bytes += size_of::<((&str, String), String)>() + code.len() + html.len();
        cache.html.insert(key, html.clone());
        Some(html)
    }

    fn parse(&self, syntax: &SyntaxReference, code: &str) -> Option<String> {
        let style = ClassStyle::SpacedPrefixed { prefix: "hl-" };
        let mut generator = ClassedHTMLGenerator::new_with_class_style(syntax, &SYNTAXES, style);
        for line in code.split_inclusive('\n') {
            if Instant::now() > self.deadline {
                return None;
            }
            generator.parse_html_for_line_which_includes_newline(line).ok()?;
        }
        Some(generator.finalize())
    }
}

fn syntax(language: &str) -> Option<&'static SyntaxReference> {
    let language = language.to_ascii_lowercase();
    let nearest = match language.as_str() {
        "" => return None,
        "typescript" | "ts" | "tsx" | "jsx" | "mjs" => "js",
        "shell" | "console" => "sh",
        "csharp" => "cs",
        "golang" => "go",
        "cuda" => "cpp",
        "jsonc" | "jsonl" => "json",
        "python3" => "py",
        other => other,
    };
    SYNTAXES.find_syntax_by_token(nearest)
}
