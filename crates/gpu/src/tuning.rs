//! The variants of the kernels, and which of them an adapter can run.

use std::fmt;
use std::str::FromStr;

use wgpu::{CooperativeScalarType, Features};

use crate::kernel::Cooperative;
use crate::{Error, mapping};

/// The workgroup memory of `attention_tiled.wgsl`.
const TILED_ATTENTION_BYTES: usize = 20 << 10;

/// A change to the basic kernels, which some adapters can run and on which it may be faster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// Weights are read from the mapped file, where the GPU shares the host's memory.
    Mapped,
    /// The GEMV adds its lanes' sums with subgroup operations.
    Subgroups,
    /// The GEMV rounds activations to eight bits, and uses integer dot products.
    Int8,
    /// A workgroup of the GEMV computes 8 outputs, not 4.
    Rows8,
    /// A workgroup of the GEMV has 32 lanes, not 64.
    Lanes32,
    Lanes128,
    TiledAttention,
    /// The GEMM's tiles are half precision.
    F16,
    /// The GEMM uses cooperative matrices, which is to say tensor cores, on such tiles.
    Cooperative,
    /// The GEMM's tiles have 64 tokens, not 32.
    Tile64,
}

/// A set of variants. The default is none, and needs no more than WebGPU's default limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuning(u16);

impl Variant {
    /// In the order in which they are tried.
    pub const ALL: [Self; 10] = [
        Self::Mapped,
        Self::Subgroups,
        Self::Int8,
        Self::Rows8,
        Self::Lanes32,
        Self::Lanes128,
        Self::TiledAttention,
        Self::F16,
        Self::Cooperative,
        Self::Tile64,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Mapped => "mapped",
            Self::Subgroups => "subgroups",
            Self::Int8 => "int8",
            Self::Rows8 => "rows8",
            Self::Lanes32 => "lanes32",
            Self::Lanes128 => "lanes128",
            Self::TiledAttention => "tiled-attention",
            Self::F16 => "f16",
            Self::Cooperative => "cooperative",
            Self::Tile64 => "tile64",
        }
    }

    /// Whether it changes prefill. The others change decoding.
    pub fn is_for_prefill(self) -> bool {
        matches!(self, Self::TiledAttention | Self::F16 | Self::Cooperative | Self::Tile64)
    }

    fn features(self) -> Features {
        match self {
            Self::Subgroups => Features::SUBGROUP,
            Self::F16 => Features::SHADER_F16,
            Self::Cooperative => Features::SUBGROUP | Features::SHADER_F16 | Features::EXPERIMENTAL_COOPERATIVE_MATRIX,
            _ => Features::empty(),
        }
    }

    /// A tuning has at most one of these.
    fn alternatives(self) -> &'static [Self] {
        match self {
            Self::Lanes32 | Self::Lanes128 => &[Self::Lanes32, Self::Lanes128],
            Self::F16 | Self::Cooperative => &[Self::F16, Self::Cooperative],
            _ => &[],
        }
    }
}

impl Tuning {
    pub fn has(self, variant: Variant) -> bool {
        self.0 & 1 << variant as u16 != 0
    }

    /// With this variant, in the place of any alternative to it.
    pub fn with(self, variant: Variant) -> Self {
        Self(self.without(variant.alternatives()).0 | 1 << variant as u16)
    }

    /// Without the variants that compute with less than the precision of float32.
    pub fn exact(self) -> Self {
        self.without(&[Variant::Int8, Variant::F16, Variant::Cooperative])
    }

    pub fn variants(self) -> impl Iterator<Item = Variant> {
        Variant::ALL.into_iter().filter(move |&variant| self.has(variant))
    }

    /// What a device must be opened with.
    pub(crate) fn features(self) -> Features {
        self.variants().fold(Features::empty(), |features, variant| features | variant.features())
    }

    fn without(self, variants: &[Variant]) -> Self {
        Self(variants.iter().fold(self.0, |bits, &variant| bits & !(1 << variant as u16)))
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<_> = self.variants().map(Variant::name).collect();
        if names.is_empty() { f.write_str("basic") } else { f.write_str(&names.join(",")) }
    }
}

impl FromStr for Tuning {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut names = text.split([',', ' ']).filter(|name| !matches!(*name, "" | "basic"));
        names.try_fold(Self::default(), |tuning, name| {
            let variant = Variant::ALL.into_iter().find(|variant| variant.name().eq_ignore_ascii_case(name));
            let known = || Variant::ALL.map(Variant::name).join(", ");
            Ok(tuning.with(variant.ok_or_else(|| Error::TuningSetting { name: name.to_owned(), known: known() })?))
        })
    }
}

/// What an adapter has beyond WebGPU's defaults.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    features: Features,
    pub cooperative: Option<Cooperative>,
    pub shared_bytes: usize,
    pub bindings: usize,
    can_map: bool,
}

impl Capabilities {
    pub fn of(adapter: &wgpu::Adapter) -> Self {
        let (info, limits) = (adapter.get_info(), adapter.limits());
        let mut features = adapter.features();
        if info.subgroup_min_size < 4 {
            features.remove(Features::SUBGROUP);
        }
        let lanes = 4 * info.subgroup_max_size;
        let has_cooperative = features.contains(Variant::Cooperative.features())
            && lanes <= limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        let offered = if has_cooperative { adapter.cooperative_matrix_properties() } else { Vec::new() };
        let is_offered = |&size: &u32| {
            offered.iter().any(|matrix| {
                [matrix.m_size, matrix.n_size, matrix.k_size] == [size; 3]
                    && (matrix.ab_type, matrix.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
            })
        };
        let size = [16, 8].into_iter().find(is_offered);
        Self {
            features,
            cooperative: size.map(|size| Cooperative { size: size as usize, lanes: lanes as usize }),
            shared_bytes: limits.max_compute_workgroup_storage_size as usize,
            bindings: limits.max_storage_buffers_per_shader_stage as usize,
            can_map: mapping::is_possible(adapter),
        }
    }

    pub fn has(&self, variant: Variant) -> bool {
        match variant {
            Variant::Mapped => self.can_map,
            Variant::TiledAttention => self.shared_bytes >= TILED_ATTENTION_BYTES,
            Variant::Cooperative => self.cooperative.is_some(),
            // Integer dot products need no feature. Where a driver has none, naga writes them out.
            _ => self.features.contains(variant.features()),
        }
    }
}
