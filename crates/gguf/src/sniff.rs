//! Recognizes files that are commonly mistaken for GGUF, for the error message.

use crate::FormatError;

/// What is wrong with `bytes`, which do not begin with the GGUF magic.
pub(crate) fn diagnose(bytes: &[u8]) -> FormatError {
    const CONVERT: &str = "get the model as GGUF or safetensors";
    const UNPACK: &str = "unpack it first";
    const DOWNLOAD: &str = "the download failed or needs a login; try `packwise pull`";

    let start = &bytes[..bytes.len().min(512)];
    let text = start.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(start).trim_ascii_start().to_ascii_lowercase();
    let begins = |prefixes: &[&[u8]]| prefixes.iter().any(|prefix| start.starts_with(prefix));
    let (what, remedy) = if bytes.is_empty() {
        return FormatError::Empty;
    } else if b"GGUF".starts_with(bytes) {
        return FormatError::TruncatedHeader { size: bytes.len(), inside: "the header".into() };
    } else if text.starts_with(b"version https://git-lfs") {
        ("a Git LFS pointer", "run `git lfs pull` to fetch the real file")
    } else if start.get(4..10) == Some(b"\0\0\0\0{\"") {
        ("a safetensors file", "give the folder that holds it and its config.json")
    } else if text.starts_with(b"<") {
        ("an HTML or XML web page", DOWNLOAD)
    } else if text.starts_with(b"{") {
        ("JSON text", "give the model's own file, or its folder")
    } else if begins(&[b"lmgg", b"fmgg", b"tjgg", b"algg"]) {
        ("a model in the old GGML format", CONVERT)
    } else if begins(&[b"PK\x03\x04"]) {
        ("a zip archive or a PyTorch checkpoint", CONVERT)
    } else if begins(&[b"\x1F\x8B", b"\x28\xB5\x2F\xFD", b"\xFD7zXZ", b"BZh", b"7z\xBC\xAF"]) {
        ("a compressed archive", UNPACK)
    } else if start.iter().all(|&byte| byte == 0) {
        ("a run of zeros", "the download is incomplete; fetch it again")
    } else {
        return FormatError::NotGguf;
    };
    FormatError::OtherFormat { what, remedy }
}
