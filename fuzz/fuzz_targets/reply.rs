//! Any reply, in any tool-call format, must parse the same whole and in pieces, and lose no text.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| packwise_text::fuzz_reply(bytes));
