//! Runs models: layers, paged cache and sampling.
