//! A fingerprint of a tree of modules, cheap enough to check at every call.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use pyo3::{ffi, intern};

/// A hash of the identity of every value in `dicts`, of the class of each of `modules` and that class's `forward`,
/// and of where each of `tensors` keeps its data. The caller keeps the values alive, so that no address is reused.
/// Any other object in `dicts` stands for its current `__dict__`.
#[pyfunction]
pub fn fingerprint(dicts: &Bound<PyList>, modules: &Bound<PyList>, tensors: &Bound<PyList>) -> PyResult<u64> {
    let py = dicts.py();
    let mut hash = 0_u64;
    let mut mix = |word: usize| hash = (hash.rotate_left(23) ^ word as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    for dict in dicts {
        let dict = if dict.is_instance_of::<PyDict>() { dict } else { dict.getattr(intern!(py, "__dict__"))? };
        let dict = dict.cast_into::<PyDict>()?;
        let (mut position, mut key, mut value) = (0, null_mut(), null_mut());
        // The safe iterator would count a reference to each value, and so miss the processor's cache once for each.
        // SAFETY: this is a dict, the GIL is held, and the pointers are compared but never followed.
        while unsafe { ffi::PyDict_Next(dict.as_ptr(), &mut position, &mut key, &mut value) } != 0 {
            mix(key as usize);
            mix(value as usize);
        }
        mix(1);
    }
    for module in modules {
        mix(module.get_type_ptr() as usize);
        mix(module.get_type().getattr(intern!(py, "forward"))?.as_ptr() as usize);
    }
    for tensor in tensors {
        mix(tensor.call_method0(intern!(py, "data_ptr"))?.extract()?);
    }
    Ok(hash)
}
