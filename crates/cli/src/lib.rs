//! The packwise command.
