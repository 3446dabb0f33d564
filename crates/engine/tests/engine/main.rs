//! Properties that hold for every family. Agreement with other engines is tested from Python.

#[cfg(feature = "gpu")]
mod gpu;
mod hostile;
mod inputs;
mod sequences;
mod settings;
mod speculation;
mod tiny;
