use packwise_gguf::TensorType::*;

use super::{LARGEST_BUFFER, gpu, open};
use crate::{Attention, Error, Function, KvShape, Matrix, Pages, Settings};

fn one_head(dim: usize) -> KvShape {
    KvShape { heads: 1, key_dim: dim, value_dim: dim, ratio: 1 }
}

#[test]
fn other_types_and_shapes_are_refused() {
    assert!(Matrix::check(Q8_K).unwrap_err().to_string().contains("no kernel for Q8_K"));
    assert!(Attention::check_latent(100).unwrap_err().to_string().contains("not 100"));
    assert!(matches!(Pages::new(F16, one_head(1040)), Err(Error::UnsupportedShape(_))));
}

#[test]
fn weights_that_do_not_fit_leave_the_device_usable_and_a_cache_that_does_not_is_an_error() {
    let mut gpu = open(Settings { memory: Some(100_000), ..Settings::default() });
    assert!(matches!(gpu.upload(&[0; 200_000]), Err(Error::OutOfMemory { .. })));
    assert!(matches!(gpu.upload(&vec![0; LARGEST_BUFFER]), Err(Error::BufferSize { .. })));
    drop(gpu.upload(&[0; 90_000]).unwrap());
    assert_eq!(gpu.memory_used(), 0);

    let (rows, mut values) = (gpu.rows(&[1.0, 2.0], 2), Vec::new());
    assert_eq!(gpu.values(&rows), [1.0, 2.0]);
    gpu.prepare_page(&mut Pages::new(F16, one_head(32)).unwrap(), 100, None);
    assert!(matches!(gpu.read(&rows, &mut values), Err(Error::OutOfMemory { .. })));
    assert!(values.is_empty());
}

#[test]
fn a_pass_that_the_device_drops_in_silence_is_an_error() {
    let (mut gpu, mut values) = (open(Settings::default()), Vec::new());
    let mut rows = gpu.rows(&[1.0, 2.0], 2);
    gpu.map(Function::Multiply(2.0), &mut rows, None);
    assert_eq!(gpu.values(&rows), [2.0, 4.0]);
    gpu.passes += 1;
    gpu.map(Function::Multiply(2.0), &mut rows, None);
    assert!(matches!(gpu.read(&rows, &mut values), Err(Error::Lost(_))));
    assert!(values.is_empty());
}

#[test]
fn a_write_comes_after_the_dispatches_recorded_before_it() {
    let mut gpu = gpu();
    let (mut sum, mut term) = (gpu.rows(&[1.0], 1), gpu.rows(&[10.0], 1));
    gpu.map(Function::Add, &mut sum, Some(&term));
    gpu.write_rows(&[100.0], 1, &mut term);
    gpu.map(Function::Add, &mut sum, Some(&term));
    assert_eq!(gpu.values(&sum), [111.0]);
}

#[test]
fn a_lost_device_is_an_error() {
    let (mut gpu, mut values) = (open(Settings::default()), Vec::new());
    let mut rows = gpu.rows(&[1.0, 2.0], 2);
    gpu.device.destroy();
    gpu.map(Function::Silu, &mut rows, None);
    let outcome = gpu.read(&rows, &mut values);
    assert!(matches!(outcome, Err(Error::Lost(_))), "{outcome:?}");
    assert!(values.is_empty());
}
