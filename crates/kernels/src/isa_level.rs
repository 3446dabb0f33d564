//! The instruction sets that this processor has.

use std::sync::OnceLock;

use packwise_gguf::TensorType;
use packwise_isa_portable::Portable;
use packwise_simd::isa::Isa;
use packwise_simd::kernels::{BlockKernels, FloatKernels, PackedKernels};
use packwise_simd::matmul::Kernel;

/// One instruction set. Kernels that it does not improve on come from an older one.
pub(crate) struct IsaLevel {
    pub name: &'static str,
    /// Its own matmul kernels, then those that it falls back on.
    packed: Vec<&'static dyn PackedKernels>,
    pub floats: &'static dyn FloatKernels,
    pub has_own_floats: bool,
    pub blocks: &'static dyn BlockKernels,
    /// Whether it has passed the self-check, once that has run.
    pub passes_self_check: OnceLock<bool>,
}

impl PartialEq for IsaLevel {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

/// An `Isa` token has no size, so leaking it allocates nothing.
fn detect<I: Isa>() -> Option<&'static I> {
    I::detect().map(|isa| &*Box::leak(Box::new(isa)))
}

impl IsaLevel {
    fn new(
        name: &'static str,
        packed: &'static dyn PackedKernels,
        floats: &'static dyn FloatKernels,
        blocks: &'static dyn BlockKernels,
    ) -> Self {
        Self { name, packed: vec![packed], floats, has_own_floats: true, blocks, passes_self_check: OnceLock::new() }
    }

    /// An extension of this level that adds only matmul kernels.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn extended(&self, name: &'static str, packed: &'static dyn PackedKernels) -> Self {
        let packed = [&[packed], &self.packed[..]].concat();
        Self { name, packed, has_own_floats: false, passes_self_check: OnceLock::new(), ..*self }
    }

    /// Every instruction set that this processor has, oldest first. The first is the portable one.
    pub fn available() -> &'static [Self] {
        static LEVELS: OnceLock<Vec<IsaLevel>> = OnceLock::new();
        LEVELS.get_or_init(|| {
            let mut levels = vec![Self::new("portable", &Portable, &Portable, &Portable)];
            add_vector_levels(&mut levels);
            levels
        })
    }

    pub fn portable() -> &'static Self {
        &Self::available()[0]
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        Self::available().iter().find(|level| name.eq_ignore_ascii_case(level.name))
    }

    pub fn packed(&self, kernel: Kernel, kind: TensorType) -> Option<&'static dyn PackedKernels> {
        self.packed.iter().copied().find(|packed| packed.has(kernel, kind))
    }

    /// Whether it has this matmul kernel itself, and not only an older level's.
    pub fn has_own(&self, kernel: Kernel, kind: TensorType) -> bool {
        self.packed[0].has(kernel, kind)
    }
}

#[cfg(target_arch = "x86_64")]
fn add_vector_levels(levels: &mut Vec<IsaLevel>) {
    use packwise_isa_avx2::Avx2;
    use packwise_isa_avx512::Avx512;

    let Some(avx2) = detect::<Avx2<false>>() else { return };
    #[cfg(not(feature = "emulated-isa"))]
    levels.push(IsaLevel::new("avx2", avx2, avx2, avx2));
    if let Some(vnni) = detect::<Avx2<true>>() {
        let has_own_floats = cfg!(feature = "emulated-isa");
        levels.push(IsaLevel { has_own_floats, ..IsaLevel::new("avx-vnni", vnni, avx2, avx2) });
    }
    if let Some(avx512) = detect::<Avx512<false>>() {
        let level = IsaLevel::new("avx512-vnni", avx512, avx512, avx2);
        let vbmi = detect::<Avx512<true>>().map(|vbmi| level.extended("avx512-vbmi", vbmi));
        levels.push(level);
        levels.extend(vbmi);
    }
}

#[cfg(target_arch = "aarch64")]
fn add_vector_levels(levels: &mut Vec<IsaLevel>) {
    use packwise_isa_neon::Neon;

    let Some(neon) = detect::<Neon<false>>() else { return };
    let level = IsaLevel::new("neon", neon, neon, neon);
    let i8mm = detect::<Neon<true>>().map(|i8mm| level.extended("neon-i8mm", i8mm));
    levels.push(level);
    levels.extend(i8mm);
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn add_vector_levels(_levels: &mut Vec<IsaLevel>) {
    #[cfg(target_arch = "wasm32")]
    _levels.extend(detect::<packwise_isa_wasm::Simd128>().map(|simd| IsaLevel::new("simd128", simd, simd, simd)));
}
