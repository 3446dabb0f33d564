//! Turns model names into local files.
