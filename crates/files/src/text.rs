//! Bytes into text.

/// The bytes are not text in the encoding that they were read as. The caller adds the file's name.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it is not {encoding} text (see line {line}); save it as UTF-8, or convert it with iconv")]
pub struct MalformedText {
    encoding: &'static str,
    /// The first line with a replacement character.
    line: usize,
}

/// Decodes UTF-8, or the UTF-16 that a byte-order mark announces. The mark is dropped, and nothing else changes.
pub fn decode_text(bytes: &[u8]) -> Result<String, MalformedText> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let breaks = text.chars().take_while(|&c| c != char::REPLACEMENT_CHARACTER).filter(|&c| c == '\n');
        return Err(MalformedText { encoding: encoding.name(), line: breaks.count() + 1 });
    }
    Ok(text.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
        format!("\u{FEFF}{text}").encode_utf16().flat_map(order).collect()
    }

    #[test]
    fn every_form_that_windows_saves_gives_the_same_text() {
        for text in ["", "größer\r\n模型 🦀 \u{FEFF}\u{FFFD}\n"] {
            let marked = format!("\u{FEFF}{text}").into_bytes();
            for bytes in [text.into(), marked, utf16(text, u16::to_le_bytes), utf16(text, u16::to_be_bytes)] {
                assert_eq!(decode_text(&bytes).as_deref(), Ok(text));
            }
        }
    }

    #[test]
    fn malformed_text_is_refused_with_its_encoding_and_line() {
        assert_eq!(decode_text(b"one\r\ncaf\xE9\n"), Err(MalformedText { encoding: "UTF-8", line: 2 }));
        let cut = &utf16("🦀", u16::to_le_bytes)[..4];
        assert_eq!(decode_text(cut), Err(MalformedText { encoding: "UTF-16LE", line: 1 }));
    }
}
