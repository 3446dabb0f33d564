//! How vocabularies represent bytes and spaces.

/// SentencePiece's stand-in for a space. GGUF's WordPiece vocabularies use it to mark the start of a word.
pub(crate) const METASPACE: &str = "\u{2581}";

/// Byte-level BPE gives each byte a visible character: its own in Latin-1, or the next free one from U+0100.
const BYTE_TO_CHAR: [char; 256] = {
    let (mut characters, mut byte, mut next_free) = (['\0'; 256], 0, 256);
    while byte < 256 {
        let visible = matches!(byte, 33..=126 | 161..=172 | 174..=255);
        characters[byte as usize] = char::from_u32(if visible { byte } else { next_free }).unwrap();
        next_free += !visible as u32;
        byte += 1;
    }
    characters
};

const CHAR_TO_BYTE: [Option<u8>; 324] = {
    let (mut bytes, mut byte) = ([None; 324], 0);
    while byte < 256 {
        bytes[BYTE_TO_CHAR[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

pub(super) fn byte_to_char(byte: u8) -> char {
    BYTE_TO_CHAR[usize::from(byte)]
}

pub(super) fn char_to_byte(character: char) -> Option<u8> {
    *CHAR_TO_BYTE.get(character as usize)?
}

/// The token for one byte of a character that is not in the vocabulary.
pub(super) fn byte_fallback_token(byte: u8) -> String {
    format!("<0x{byte:02X}>")
}

pub(crate) fn parse_byte_fallback(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
