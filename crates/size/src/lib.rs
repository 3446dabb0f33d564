//! Parses sizes such as `4GiB`, so that every flag and environment variable takes the same ones.

#![forbid(unsafe_code)]

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("give a size such as 3GB, 2.5GiB or 800MB")]
pub struct InvalidSize;

/// A positive number of bytes, with no unit, a decimal one (`3GB`, `3G`) or a binary one (`3GiB`), in any case.
pub fn parse_size(text: &str) -> Result<u64, InvalidSize> {
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let (prefix, base) = match unit.strip_suffix("IB") {
        Some(prefix) => (prefix, 1024_f64),
        None => (unit.trim_end_matches('B'), 1000.0),
    };
    let power = ["", "K", "M", "G", "T"].iter().position(|&known| known == prefix);
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number > 0.0 && number.is_finite() => {
            Ok((number * base.powi(power as i32)).round() as u64)
        }
        _ => Err(InvalidSize),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_decimal_unless_they_say_otherwise() {
        for (text, bytes) in [
            ("3GB", 3_000_000_000),
            ("1.5 gib", 3 << 29),
            ("800M", 800_000_000),
            ("1TiB", 1 << 40),
            ("2e3KB", 2_000_000),
            ("12B", 12),
            ("12", 12),
        ] {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["", "GB", "-1GB", "0", "3,5GB", "3 gigs", "NaN", "inf GB"] {
            assert_eq!(parse_size(text), Err(InvalidSize), "{text}");
        }
    }
}
