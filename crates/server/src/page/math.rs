//! Finds LaTeX formulas in text, and turns them into MathML.

use std::sync::LazyLock;

use math_core::{LatexToMathML, MathCoreConfig, MathDisplay};

/// This also bounds the depth of the converter's recursion.
const MAX_BYTES: usize = 4096;
const MAX_BRACE_DEPTH: usize = 32;
const MAX_ENVIRONMENT_NAME: usize = 16;

/// Commands that models write and the converter lacks. It can draw no box, so `\boxed` marks its content with a colour
/// that is then exchanged for a class.
const MACROS: [(&str, &str); 3] = [
    ("boxed", r"{\color[RGB]{1,2,3}#1}"),
    ("substack", r"\begin{subarray}{c}#1\end{subarray}"),
    ("textcolor", r"{\color{#1}#2}"),
];
/// Names that a macro cannot give, each with one that the converter knows.
const SYNONYMS: [(&str, &str); 3] =
    [(r"\mbox{", r"\text{"), (r"\begin{split}", r"\begin{aligned}"), (r"\end{split}", r"\end{aligned}")];
const BOX_MARK: &str = r#"<mrow style="color:#010203;"#;
const BOX: &str = r#"<mrow class="boxed" style=""#;

static CONVERTER: LazyLock<LatexToMathML> = LazyLock::new(|| {
    let macros = MACROS.map(|(name, definition)| (name.to_owned(), definition.to_owned())).into();
    LatexToMathML::new(MathCoreConfig { macros, ..MathCoreConfig::default() }).expect("the macros are valid")
});

#[derive(Debug, thiserror::Error)]
pub(super) enum MathError {
    #[error("The formula is not closed")]
    Unclosed,
    #[error("The formula is over the limit of {MAX_BYTES} bytes or {MAX_BRACE_DEPTH} levels of braces")]
    TooLarge,
    #[error("The formula cannot be typeset: {0}")]
    Latex(Box<math_core::LatexError>),
}

pub(super) struct Formula<'a> {
    /// With its delimiters.
    pub source: &'a str,
    /// `None` if the closing delimiter is missing.
    latex: Option<&'a str>,
    display: MathDisplay,
}

impl<'a> Formula<'a> {
    /// The formula with which `text` begins, if any.
    pub fn at_start_of(text: &'a str) -> Option<Self> {
        if text.starts_with(r"\(") {
            Some(Self::delimited(text, r"\)", MathDisplay::Inline))
        } else if text.starts_with(r"\[") {
            Some(Self::delimited(text, r"\]", MathDisplay::Block))
        } else if text.starts_with("$$") {
            Some(Self::delimited(text, "$$", MathDisplay::Block)).filter(|formula| formula.latex.is_some())
        } else if let Some(rest) = text.strip_prefix('$') {
            let latex = &rest[..find_closer(rest, "$", false).ok()?];
            let (source, after) = text.split_at(latex.len() + 2);
            is_math(latex, after).then_some(Self { source, latex: Some(latex), display: MathDisplay::Inline })
        } else {
            let rest = text.strip_prefix(r"\begin{")?;
            let name = &rest[..rest.bytes().take(MAX_ENVIRONMENT_NAME).position(|byte| byte == b'}')?];
            let closer = format!(r"\end{{{name}}}");
            let end = find_closer(text, &closer, true).map(|start| start + closer.len());
            let source = &text[..end.unwrap_or_else(|limit| limit)];
            Some(Self { source, latex: end.is_ok().then_some(source), display: MathDisplay::Block })
        }
    }

    /// A formula whose delimiters have two bytes each.
    fn delimited(text: &'a str, closer: &str, display: MathDisplay) -> Self {
        match find_closer(&text[2..], closer, true) {
            Ok(length) => Self { source: &text[..length + 4], latex: Some(&text[2..length + 2]), display },
            Err(limit) => Self { source: &text[..limit + 2], latex: None, display },
        }
    }

    /// In a block quote, each further line of a formula begins with the quote's marks.
    pub fn mathml(&self, is_quoted: bool) -> Result<String, MathError> {
        let latex = self.latex.ok_or(MathError::Unclosed)?;
        if !is_quoted {
            return to_mathml(latex, self.display);
        }
        let lines: Vec<&str> = latex.lines().map(|line| line.trim_start_matches(['>', ' '])).collect();
        to_mathml(&lines.join("\n"), self.display)
    }
}

pub(super) fn to_mathml(latex: &str, display: MathDisplay) -> Result<String, MathError> {
    if latex.len() > MAX_BYTES || brace_depth(latex) > MAX_BRACE_DEPTH {
        return Err(MathError::TooLarge);
    }
    let latex = SYNONYMS.iter().fold(latex.to_owned(), |latex, (name, known)| latex.replace(name, known));
    let converted = CONVERTER.convert_with_local_state(&latex, display).map_err(MathError::Latex)?;
    Ok(converted.mathml.replace(BOX_MARK, BOX))
}

fn brace_depth(latex: &str) -> usize {
    let (mut depth, mut deepest) = (0_usize, 0);
    for byte in latex.bytes() {
        match byte {
            b'{' => depth += 1,
            b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

/// Where `closer` begins, or else where the search ended: at a backtick, or at the end of the paragraph or line.
fn find_closer(text: &str, closer: &str, spans_lines: bool) -> Result<usize, usize> {
    let mut is_escaped = false;
    for (index, character) in text.char_indices() {
        let rest = &text[index..];
        if character == '\n' {
            let next_line = rest[1..].trim_start_matches([' ', '\t']);
            if !spans_lines || next_line.is_empty() || next_line.starts_with(['\n', '`', '~']) {
                return Err(index);
            }
        } else if character == '`' {
            return Err(index);
        } else if !is_escaped && rest.starts_with(closer) {
            return Ok(index);
        }
        is_escaped = !is_escaped && character == '\\';
    }
    Err(text.len())
}

/// Tells maths between single dollars from prices and shell variables. `after` is the text after the second dollar.
fn is_math(latex: &str, after: &str) -> bool {
    let word = &after[..after.find(|next: char| !next.is_ascii_alphanumeric()).unwrap_or(after.len())];
    let ends_word = ["", "s", "st", "nd", "rd", "th"].contains(&word) && !after.starts_with('{');
    let fits_spacing = match (latex.starts_with(' '), latex.ends_with(' ')) {
        (false, false) => !latex.starts_with([',', '.', ')']) && !latex.ends_with(['(', '/']),
        (true, true) => latex.contains(['\\', '^', '_', '=']) || matches!(latex.trim().as_bytes(), [b'A'..=b'z']),
        _ => false,
    };
    ends_word && fits_spacing
}
