use std::fs;
use std::path::Path;

use naga::back::msl;
use naga::valid::{Capabilities, ValidationFlags, Validator};
use packwise_gguf::TensorType::*;

use super::{LARGEST_BUFFER, gpu, kinds, open};
use crate::kernel::Kernel::{self, *};
use crate::{Error, Function, Matrix, Pages};

#[test]
fn every_shader_translates_to_metal() {
    let net = DeltaNet { key_dim: 128 };
    let plain = [
        AttentionMerge,
        Hadamard,
        SignedColumns,
        ScaleProducts,
        MoeRoute,
        MoeGroup,
        MoeCombine,
        Elementwise,
        CopyStrided,
        InitSlot,
        Norm,
        Rope,
        CausalConv,
        CountPasses,
        net,
    ];
    let products = kinds().flat_map(|kind| [GetRows(kind), Gemv(kind), Gemm(kind)]);
    let caches = [F32, F16, Q8_0, Q4_0].into_iter().flat_map(|kind| [WriteKv(kind), Attention(kind)]);
    let kernels: Vec<Kernel> = plain.into_iter().chain(products).chain(caches).collect();

    let sources: Vec<String> = kernels.iter().map(|kernel| kernel.source()).collect();
    for (kernel, source) in kernels.iter().zip(&sources) {
        to_metal(source).unwrap_or_else(|fault| panic!("{kernel:?}: {fault}"));
    }

    // The bundle for real cards has no source tree, and this much has been checked where it was built.
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/shaders");
    if std::env::var_os("PACKWISE_TEST_CARD").is_none() {
        let entries = [folder.join("formats"), folder].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
        for path in entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file()) {
            let text = fs::read_to_string(&path).unwrap();
            assert!(sources.iter().any(|source| source.contains(&text)), "{path:?} is in no kernel listed here");
        }
    }
}

/// Allows no capability that a Mac might lack.
fn to_metal(source: &str) -> Result<(), String> {
    let module = naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))?;
    let capabilities = Capabilities::IMMEDIATES;
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
    let info = info.map_err(|error| error.emit_to_string(source))?;
    let options = msl::Options { lang_version: (2, 4), fake_missing_bindings: true, ..Default::default() };
    let (metal, translation) =
        msl::write_string(&module, &info, &options, &Default::default()).map_err(|error| error.to_string())?;
    let entry = translation.entry_point_names[0].as_ref().map_err(|error| error.to_string())?;
    metal.contains(&format!("kernel void {entry}(")).then_some(()).ok_or(metal)
}

#[test]
fn other_types_and_shapes_are_refused() {
    assert!(Matrix::check(IQ2_XS, 256).unwrap_err().to_string().contains("no kernel for IQ2_XS"));
    assert!(Matrix::check(F16, 100).unwrap_err().to_string().contains("not 100"));
    assert!(matches!(Pages::new(F16, 1, 100), Err(Error::UnsupportedShape(_))));
}

#[test]
fn weights_that_do_not_fit_leave_the_device_usable_and_a_cache_that_does_not_is_an_error() {
    let mut gpu = open(Some(100_000));
    assert!(matches!(gpu.upload(&[0; 200_000]), Err(Error::OutOfMemory { .. })));
    assert!(matches!(gpu.upload(&vec![0; LARGEST_BUFFER]), Err(Error::BufferSize { .. })));
    drop(gpu.upload(&[0; 90_000]).unwrap());
    assert_eq!(gpu.memory_used(), 0);

    let (rows, mut values) = (gpu.rows(&[1.0, 2.0], 2), Vec::new());
    assert_eq!(gpu.values(&rows), [1.0, 2.0]);
    gpu.prepare_page(&mut Pages::new(F16, 1, 32).unwrap(), 100, None);
    assert!(matches!(gpu.read(&rows, &mut values), Err(Error::OutOfMemory { .. })));
    assert!(values.is_empty());
}

#[test]
fn a_pass_that_the_device_drops_in_silence_is_an_error() {
    let (mut gpu, mut values) = (open(None), Vec::new());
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
    let (mut gpu, mut values) = (open(None), Vec::new());
    let mut rows = gpu.rows(&[1.0, 2.0], 2);
    gpu.device.destroy();
    gpu.map(Function::Silu, &mut rows, None);
    let outcome = gpu.read(&rows, &mut values);
    assert!(matches!(outcome, Err(Error::Lost(_))), "{outcome:?}");
    assert!(values.is_empty());
}
