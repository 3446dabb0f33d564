//! `packwise._native`: the kernels, the GGUF reader and the command, for Python.
//!
//! It does not link libtorch. Tensors arrive as Python objects. [`tensor`] checks them and reads their memory in
//! place, and Python allocates the results. Every kernel runs without the GIL.

/// Returns a `ValueError` unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(crate::refusal(format!($($message)*)));
        }
    };
}

mod attention;
mod experts;
mod export;
mod file;
mod fingerprint;
mod fusion;
mod mask;
mod ops;
mod packed;
mod tensor;
mod worker;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

fn refusal(reason: impl ToString) -> PyErr {
    PyValueError::new_err(reason.to_string())
}

#[pymodule(name = "_native")]
mod native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::export::Export;
    #[pymodule_export]
    use crate::file::{File, architectures, huge_pages_suit, projector_file, shard_names};
    #[pymodule_export]
    use crate::fingerprint::fingerprint;
    #[pymodule_export]
    use crate::fusion::{FusedModule, FusionSite, fusion_sites, run_fused};
    #[pymodule_export]
    use crate::ops::{attention, block_size, dequantize, experts, gather, matmul, quantize};
    #[pymodule_export]
    use crate::worker::borrow_threads;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `packwise` command and returns its exit code.
    #[pyfunction]
    fn main(py: Python, arguments: Vec<OsString>) -> PyResult<u8> {
        let python: Option<OsString> = py.import("sys")?.getattr("executable")?.extract()?;
        // `-P` keeps a folder named packwise in the working directory from being imported.
        packwise_cli::set_launcher(vec![python.unwrap_or_default(), "-P".into(), "-m".into(), "packwise".into()]);
        Ok(py.detach(|| packwise_cli::main(arguments)))
    }
}
