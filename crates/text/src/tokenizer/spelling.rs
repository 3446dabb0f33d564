//! How vocabularies spell bytes and spaces.

/// SentencePiece's stand-in for a space. GGUF's WordPiece vocabularies use it to mark the start of a word.
pub(crate) const SPACE_MARK: &str = "\u{2581}";

/// Byte-level BPE gives each byte a visible character: its own in Latin-1, or the next free one from U+0100.
const BYTE_CHARACTERS: [char; 256] = {
    let (mut characters, mut byte, mut next_free) = (['\0'; 256], 0, 256);
    while byte < 256 {
        let visible = matches!(byte, 33..=126 | 161..=172 | 174..=255);
        characters[byte as usize] = char::from_u32(if visible { byte } else { next_free }).unwrap();
        next_free += !visible as u32;
        byte += 1;
    }
    characters
};

const CHARACTER_BYTES: [Option<u8>; 324] = {
    let (mut bytes, mut byte) = ([None; 324], 0);
    while byte < 256 {
        bytes[BYTE_CHARACTERS[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

pub(super) fn character_of(byte: u8) -> char {
    BYTE_CHARACTERS[usize::from(byte)]
}

pub(super) fn byte_of(character: char) -> Option<u8> {
    *CHARACTER_BYTES.get(character as usize)?
}

/// The token that stands for a byte where a vocabulary of characters has no better one.
pub(super) fn fallback_token(byte: u8) -> String {
    format!("<0x{byte:02X}>")
}

pub(crate) fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
