//! The kinds of work that are tuned separately, the configurations for each, and their text in `PACKWISE_TUNING`.

use std::fmt;

use packwise_gguf::TensorType;
use packwise_simd::formats::{is_packed, supports};
use packwise_simd::matmul::small_batch::MAX_INPUTS;
use packwise_simd::matmul::{Kernel, Prefetch};

use crate::isa_level::IsaLevel;

/// The most tokens in each class but the last.
const TOKEN_LIMITS: [usize; 8] = [1, 2, 3, 4, 6, 8, 12, MAX_INPUTS];
/// With fewer columns, storing the results is much of the work.
const NARROW_COLUMNS: usize = 1024;
const DISTANCES: [usize; 4] = [1024, 256, 512, 2048];
const STREAMS: [usize; 4] = [8, 4, 2, 1];
const KERNELS: [(Kernel, &str); 3] =
    [(Kernel::Gemv, "gemv"), (Kernel::SmallBatch, "small-batch"), (Kernel::Gemm, "gemm")];

/// Jobs that share a configuration.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct JobClass {
    operation: Operation,
    /// The index in [`TOKEN_LIMITS`].
    token_bucket: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Matmul { kind: TensorType, is_narrow: bool },
    Attention,
}

/// One way to do a job. All give the same bits. Attention uses only the level.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct KernelConfig {
    pub level: &'static IsaLevel,
    pub kernel: Kernel,
    pub prefetch: Prefetch,
}

impl KernelConfig {
    pub fn new(level: &'static IsaLevel, kernel: Kernel) -> Self {
        let prefetch = match kernel {
            Kernel::Gemm => Prefetch::NextSet { streams: 8 },
            Kernel::Gemv | Kernel::SmallBatch => Prefetch::Bands { distance: 512 },
        };
        Self { level, kernel, prefetch }
    }

    /// Whether the two differ at most in their prefetch patterns.
    pub fn same_kernel_as(self, other: Self) -> bool {
        self.level == other.level && self.kernel == other.kernel
    }
}

impl JobClass {
    fn new(operation: Operation, tokens: usize) -> Self {
        Self { operation, token_bucket: TOKEN_LIMITS.partition_point(|&limit| limit < tokens) }
    }

    /// In exact mode each of a token's three terms counts as a token.
    pub fn matmul(kind: TensorType, columns: usize, tokens: usize) -> Self {
        Self::new(Operation::Matmul { kind, is_narrow: columns < NARROW_COLUMNS }, tokens)
    }

    /// For sequences of up to `tokens` queries.
    pub fn attention(tokens: usize) -> Self {
        Self::new(Operation::Attention, if tokens > MAX_INPUTS { tokens } else { 1 })
    }

    fn max_tokens(self) -> usize {
        TOKEN_LIMITS.get(self.token_bucket).copied().unwrap_or(usize::MAX)
    }

    /// The kernels that are worth trying on a level, the likeliest first.
    fn kernels(self, level: &IsaLevel) -> &'static [Kernel] {
        use Kernel::{Gemm, Gemv, SmallBatch};
        let (Operation::Matmul { kind, is_narrow }, tokens) = (self.operation, self.max_tokens()) else {
            return &[Gemv];
        };
        let max_small_batch = if is_narrow { 4 } else { 6 };
        match (is_packed(kind), tokens) {
            (_, 1) => &[Gemv],
            (true, _) if level.packed(Gemm, kind).is_none() => &[Gemv],
            (_, usize::MAX) => &[Gemm],
            (true, _) if tokens <= max_small_batch => &[SmallBatch, Gemm],
            (true, _) => &[Gemm, SmallBatch],
            (false, ..=4) => &[Gemv, Gemm],
            (false, _) => &[Gemm, Gemv],
        }
    }

    /// Those of `levels` that have code of their own for a kernel, or else the only one.
    fn distinct_levels(self, levels: &'static [IsaLevel], kernel: Kernel) -> impl Iterator<Item = &'static IsaLevel> {
        levels.iter().rev().filter(move |level| match self.operation {
            _ if levels.len() == 1 => true,
            Operation::Matmul { kind, .. } if is_packed(kind) => level.has_own(kernel, kind),
            _ => level.has_own_floats,
        })
    }

    fn config_with(self, levels: &'static [IsaLevel], kernel: Kernel) -> KernelConfig {
        let newest = &levels[levels.len() - 1];
        KernelConfig::new(self.distinct_levels(levels, kernel).next().unwrap_or(newest), kernel)
    }

    /// What is used until something else has proved faster.
    pub fn default_config(self, levels: &'static [IsaLevel]) -> KernelConfig {
        self.config_with(levels, self.kernels(&levels[levels.len() - 1])[0])
    }

    /// The configurations that differ from `config` in one respect, the largest differences first.
    pub fn neighbors(self, levels: &'static [IsaLevel], config: KernelConfig) -> Vec<KernelConfig> {
        let mut neighbors: Vec<KernelConfig> =
            self.kernels(config.level).iter().map(|&kernel| self.config_with(levels, kernel)).collect();
        neighbors.extend(self.distinct_levels(levels, config.kernel).map(|level| KernelConfig { level, ..config }));
        if self.operation != Operation::Attention {
            let bands = DISTANCES.map(|distance| Prefetch::Bands { distance });
            let bands = if config.kernel == Kernel::Gemm { &[] } else { &bands[..] };
            let next_set = STREAMS.map(|streams| Prefetch::NextSet { streams });
            neighbors.extend(next_set.iter().chain(bands).map(|&prefetch| KernelConfig { prefetch, ..config }));
        }
        neighbors
    }
}

/// A class with its configuration, such as `Q4_K/5-6=avx2:small-batch:bands:512`.
pub(super) struct Entry(pub JobClass, pub KernelConfig);

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self(class, config) = self;
        let fewest = class.token_bucket.checked_sub(1).map_or(1, |below| TOKEN_LIMITS[below] + 1);
        let tokens = match (class.operation, class.max_tokens()) {
            (_, usize::MAX) => format!("{fewest}+"),
            (Operation::Attention, _) => format!("1-{MAX_INPUTS}"),
            (_, most) if most == fewest => most.to_string(),
            (_, most) => format!("{fewest}-{most}"),
        };
        let Operation::Matmul { kind, is_narrow } = class.operation else {
            return write!(f, "attention/{tokens}={}", config.level.name);
        };
        let kernel = KERNELS.iter().find(|(kernel, _)| *kernel == config.kernel).map_or("", |(_, name)| name);
        write!(f, "{kind}{}/{tokens}={}:{kernel}:", if is_narrow { "-narrow" } else { "" }, config.level.name)?;
        match config.prefetch {
            Prefetch::Bands { distance } => write!(f, "bands:{distance}"),
            Prefetch::NextSet { streams } => write!(f, "streams:{streams}"),
        }
    }
}

impl Entry {
    /// The error says what is wrong with the text.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        const FORM: &str = "it does not have the form Q4_K/1=avx2:gemv:bands:512";
        let (class, config) = text.split_once('=').ok_or(FORM)?;
        let (operation, tokens) = class.split_once('/').ok_or(FORM)?;
        let fewest = tokens.split(['-', '+']).next().and_then(|count| count.parse::<usize>().ok()).ok_or(FORM)?;
        let fields: Vec<&str> = config.split(':').collect();
        let level = IsaLevel::named(fields[0]).ok_or("this processor lacks that instruction set")?;
        if operation == "attention" && fields.len() == 1 {
            return Ok(Self(JobClass::attention(fewest), KernelConfig::new(level, Kernel::Gemv)));
        }

        let [_, kernel, pattern, number] = fields[..] else { return Err(FORM) };
        let name = operation.strip_suffix("-narrow").unwrap_or(operation);
        let kind = TensorType::from_name(name).filter(|&kind| supports(kind)).ok_or("there is no such format")?;
        let class = JobClass::new(Operation::Matmul { kind, is_narrow: name != operation }, fewest);
        let kernel = KERNELS.iter().find(|(_, name)| *name == kernel).map(|(kernel, _)| *kernel);
        let kernel = kernel.filter(|kernel| class.kernels(level).contains(kernel));
        let kernel = kernel.ok_or("there is no such kernel for that format and number of tokens")?;
        let prefetch = match (pattern, number.parse()) {
            ("bands", _) if kernel == Kernel::Gemm => return Err("the GEMM takes streams, not bands"),
            ("bands", Ok(distance @ ..=65_536)) => Prefetch::Bands { distance },
            ("streams", Ok(streams @ (1 | 2 | 4 | 8 | 16))) => Prefetch::NextSet { streams },
            _ => return Err("it must end in bands:0 to bands:65536, or in streams:1, 2, 4, 8 or 16"),
        };
        Ok(Self(class, KernelConfig { level, kernel, prefetch }))
    }
}
