//! Model architectures, each described once.
