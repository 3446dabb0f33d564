//! JSON as Python writes it.

/// Parses a config with `parse`. Python writes an infinite number as a bare word, as in Mamba-2's `time_step_limit`, and
/// that is read as the string "Infinity".
pub fn parse_python_json<T, E>(text: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<T, E> {
    parse(text).or_else(|error| parse(&text.replace(" Infinity", " \"Infinity\"")).or(Err(error)))
}
