//! The names of a file that was cut into raw bytes for upload: `model.gguf.part1of2`, or `model.gguf-split-a`.
//!
//! Unlike shards, such parts are not GGUF files, and have to be joined before use.

/// A file name, or a path, that marks one part of several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartName<'a> {
    whole: &'a str,
    /// `None` for lettered parts, whose names do not say how many there are.
    count: Option<u8>,
}

impl<'a> PartName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (whole, suffix) = name.split_at(name.to_ascii_lowercase().rfind(".gguf")? + ".gguf".len());
        if let Some([b'a'..=b'z']) = suffix.strip_prefix("-split-").map(str::as_bytes) {
            return Some(Self { whole, count: None });
        }
        let (number, count) = suffix.strip_prefix(".part")?.split_once("of")?;
        let (number, count): (u8, u8) = (number.parse().ok()?, count.parse().ok()?);
        (1..=count).contains(&number).then_some(Self { whole, count: Some(count) })
    }

    /// The name of the file that the parts make.
    pub fn whole(&self) -> &'a str {
        self.whole
    }

    /// A glob for all the parts, quoted for the shell.
    pub fn quoted_glob(&self) -> String {
        quoted(&format!("{}{}*", self.whole, if self.count.is_some() { ".part" } else { "-split-" }))
    }

    /// The shell command that joins the parts.
    pub fn join_command(&self) -> String {
        let whole = quoted(self.whole);
        let parts = match self.count {
            Some(count) => (1..=count).map(|number| quoted(&format!("{}.part{number}of{count}", self.whole))).collect(),
            None if cfg!(windows) => vec![self.quoted_glob()],
            None => vec![format!("{whole}-split-?")],
        };
        match cfg!(windows) {
            true => format!("cmd /c copy /b {} {whole}", parts.join(" + ").replace('/', "\\")),
            false => format!("cat {} > {whole}", parts.join(" ")),
        }
    }
}

/// A path as one word of a command, which cannot be taken for a flag.
fn quoted(path: &str) -> String {
    let path = if path.starts_with('-') { format!("./{path}") } else { path.to_owned() };
    if path.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c)) {
        path
    } else if cfg!(windows) {
        format!("\"{path}\"")
    } else {
        format!("'{}'", path.replace('\'', r"'\''"))
    }
}
