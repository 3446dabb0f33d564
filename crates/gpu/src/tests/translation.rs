//! Every kernel, in every variant, translates to Metal and to HLSL.

use std::fs;
use std::path::Path;

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use packwise_gguf::TensorType::{self, *};

use super::kinds;
use crate::kernel::Kernel::{self, *};
use crate::kernel::{self, Cooperative};

const BASIC_GEMV: kernel::Gemv = kernel::Gemv {
    kinds: [None; 4],
    gated: false,
    normed: false,
    tokens: 1,
    rows: 4,
    lanes: 64,
    int8: false,
    subgroups: false,
};

fn gemm(kind: TensorType) -> kernel::Gemm {
    kernel::Gemm { kind, rows: 32, is_half: false, cooperative: None }
}

fn kernels() -> Vec<Kernel> {
    let mut kernels = vec![
        RowFactors,
        AttentionMerge,
        TopK,
        Hadamard,
        SignedColumns,
        ScaleProducts,
        MoeRoute,
        MoeGroup,
        MoeCombine,
        Elementwise,
        CopyStrided,
        Transpose,
        InitSlot,
        Norm,
        Rope,
        CausalConv,
        Compress,
        CombineStreams,
        MatchStreams,
        StreamWeights,
        CountPasses,
        DeltaNet { key_dim: 128 },
        Scan { state_size: 128 },
        GemvTransposed(Q8_0),
    ];
    for kind in kinds() {
        kernels.extend([GetRows(kind), Gemv(kernel::Gemv { kinds: [Some(kind), None, None, None], ..BASIC_GEMV })]);
        kernels.push(Gemm(gemm(kind)));
    }
    for kind in [F32, F16, Q8_0, Q4_0] {
        kernels.extend([WriteKv(kind), Attention(kind), TiledAttention { kind, chunks: 2 }, IndexScores(kind)]);
    }
    let four = kernel::Gemv { kinds: [Q4_K, IQ2_S, Q6_K, F16].map(Some), normed: true, ..BASIC_GEMV };
    let gated = kernel::Gemv { kinds: [Some(Q4_K), Some(IQ4_XS), None, None], gated: true, ..four };
    for gemv in [four, gated] {
        let varied = kernel::Gemv { int8: true, subgroups: true, rows: 8, lanes: 32, tokens: 4, ..gemv };
        kernels
            .extend([gemv, kernel::Gemv { tokens: 8, ..gemv }, kernel::Gemv { lanes: 128, ..gemv }, varied].map(Gemv));
    }
    let sizes = [None, Some(8), Some(16)].map(|size| size.map(|size| Cooperative { size, lanes: 128 }));
    for (cooperative, is_half) in sizes.map(|size| (size, true)).into_iter().chain([(None, false)]) {
        kernels.extend([32, 64].map(|rows| Gemm(kernel::Gemm { rows, is_half, cooperative, ..gemm(Q4_K) })));
    }
    kernels
}

/// A basic kernel is allowed no capability that an adapter might lack.
fn capabilities(kernel: Kernel) -> Capabilities {
    let mut capabilities = Capabilities::IMMEDIATES;
    match kernel {
        Gemv(gemv) => capabilities.set(Capabilities::SUBGROUP, gemv.subgroups),
        Gemm(gemm) => {
            capabilities.set(Capabilities::SHADER_FLOAT16, gemm.is_half);
            capabilities.set(Capabilities::SUBGROUP | Capabilities::COOPERATIVE_MATRIX, gemm.cooperative.is_some());
        }
        _ => {}
    }
    capabilities
}

fn to_metal(module: &naga::Module, info: &ModuleInfo) -> Result<(), String> {
    let options = msl::Options { lang_version: (2, 4), fake_missing_bindings: true, ..Default::default() };
    let (metal, translation) =
        msl::write_string(module, info, &options, &Default::default()).map_err(|error| error.to_string())?;
    let entry = translation.entry_point_names[0].as_ref().map_err(|error| error.to_string())?;
    metal.contains(&format!("kernel void {entry}(")).then_some(()).ok_or(metal)
}

fn to_hlsl(module: &naga::Module, info: &ModuleInfo) -> Result<(), String> {
    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V6_4,
        immediates_target: Some(Default::default()),
        fake_missing_bindings: true,
        ..Default::default()
    };
    let (mut text, pipeline) = (String::new(), Default::default());
    let reflection = hlsl::Writer::new(&mut text, &options, &pipeline).write(module, info, None);
    let reflection = reflection.map_err(|error| error.to_string())?;
    let entry = reflection.entry_point_names[0].as_ref().map_err(|error| error.to_string())?;
    text.contains(&format!("void {entry}(")).then_some(()).ok_or(text)
}

fn translate(kernel: Kernel, source: &str) -> Result<(), String> {
    let module = naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))?;
    let info = Validator::new(ValidationFlags::all(), capabilities(kernel)).validate(&module);
    let info = info.map_err(|error| error.emit_to_string(source))?;
    // wgpu offers cooperative matrices only of 8 by 8 on Metal, and none on DX12.
    let size = if let Gemm(gemm) = kernel { gemm.cooperative.map(|cooperative| cooperative.size) } else { None };
    if size != Some(16) {
        to_metal(&module, &info)?;
    }
    if size.is_none() { to_hlsl(&module, &info) } else { Ok(()) }
}

#[test]
fn every_kernel_translates_to_metal_and_hlsl() {
    let (mut sources, mut faults) = (String::new(), Vec::new());
    for kernel in kernels() {
        let source = kernel.source();
        faults.extend(translate(kernel, &source).err().map(|fault| format!("{kernel:?}: {fault}")));
        sources += &source;
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));

    // The bundle for real cards has no source tree, and this much has been checked where it was built.
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/shaders");
    if std::env::var_os("PACKWISE_TEST_CARD").is_none() {
        let entries = [folder.join("formats"), folder].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
        for path in entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file()) {
            let text = fs::read_to_string(&path).unwrap();
            let heading = text.lines().next().filter(|line| line.starts_with("// ")).expect("a file says what it is");
            assert!(sources.contains(heading), "{path:?} is in no kernel listed here");
        }
    }
}
