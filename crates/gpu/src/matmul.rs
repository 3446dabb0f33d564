//! Products with packed matrices: choosing between GEMV and GEMM, and what a GEMV can take on beside its product.

use packwise_gguf::TensorType;

use crate::kernel::{Gemm, Gemv, Kernel, MAX_MATRICES, RUN, lanes, parameters};
use crate::matrix::Part;
use crate::memory::or_placeholder;
use crate::{Activations, Buffer, Error, Function, Gpu, Matrix, Routes, Variant};

/// The GEMV reads the weights once for up to this many tokens. For more, the GEMM is used.
const MAX_GEMV_TOKENS: usize = 8;
/// The workgroup memory that every adapter has.
const MIN_SHARED_BYTES: usize = 16 << 10;

/// Some rows of a matrix, or of each matrix in a stack. The bias has a value for every row of the whole.
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    pub matrix: &'a Matrix,
    pub bias: Option<&'a Buffer>,
    pub first_row: usize,
    pub outputs: usize,
}

/// Which matrix of a stack each row of input is multiplied by.
#[derive(Clone, Copy)]
pub enum Stack<'a> {
    /// There is only one.
    Single,
    /// A token's row is this many heads, each with its own matrix.
    Heads(usize),
    /// The output has a row for each route, from its expert's matrix. The input has one for each route or each token.
    Experts(&'a Routes),
}

/// What is done around the products, in the same dispatch.
#[derive(Clone, Copy, Default)]
pub struct Fusion<'a> {
    /// The weight and the epsilon of an RMS norm of the input.
    pub norm: Option<(&'a Buffer, f32)>,
    /// Makes one output of two products, as [`Gpu::map`] would.
    pub gate: Option<Function>,
    /// Whether the products are added to the outputs.
    pub adds: bool,
}

/// One call's products of one input.
#[derive(Clone, Copy)]
struct Products<'a> {
    projections: &'a [Projection<'a>],
    input: &'a Activations,
    stack: Stack<'a>,
    fusion: Fusion<'a>,
}

impl Stack<'_> {
    pub(crate) fn matrices(self) -> usize {
        match self {
            Self::Single => 1,
            Self::Heads(heads) => heads,
            Self::Experts(routes) => routes.experts,
        }
    }

    fn takes_gemv(self, input: &Activations) -> bool {
        match self {
            Self::Experts(routes) => !routes.are_grouped(),
            Self::Single | Self::Heads(_) => input.count <= MAX_GEMV_TOKENS,
        }
    }
}

impl Products<'_> {
    fn tokens(&self) -> usize {
        if let Stack::Experts(routes) = self.stack { routes.tokens } else { self.input.count }
    }

    /// A head counts as a row here.
    fn rows_per_token(&self) -> usize {
        if let Stack::Experts(routes) = self.stack { routes.used } else { self.stack.matrices() }
    }

    /// The `Parameters` of `matmul_common.wgsl`.
    fn parameters(&self, part: Option<&Part>) -> Vec<u32> {
        let fields: [&dyn Fn(&Projection) -> usize; 4] = [
            &|projection| projection.outputs,
            &|projection| projection.first_row,
            &|projection| projection.matrix.rows / self.stack.matrices(),
            &|projection| projection.bias.is_some().into(),
        ];
        let mut words = Vec::new();
        for field in fields {
            words.extend((0..MAX_MATRICES).map(|index| self.projections.get(index).map_or(0, field) as u32));
        }
        let (is_routed, input_rows) = match self.stack {
            Stack::Experts(_) => (true, self.input.count),
            stack => (false, self.input.count * stack.matrices()),
        };
        let (function, a, b) = self.fusion.gate.map_or((0, 0.0, 0.0), Function::encode);
        words.extend(parameters![
            self.projections[0].matrix.runs(),
            self.tokens(),
            self.stack.matrices(),
            is_routed,
            self.tokens() * self.rows_per_token() / input_rows.max(1),
            part.map_or(0, |part| part.start),
            part.map_or(usize::MAX, |part| part.rows),
            self.fusion.adds,
            function,
            a,
            b,
            self.fusion.norm.map_or(0.0, |(_, epsilon)| epsilon),
        ]);
        words
    }
}

impl Gpu {
    pub fn project(&mut self, projection: Projection, input: &Activations, stack: Stack, output: &mut Activations) {
        self.project_fused(&[projection], input, stack, Fusion::default(), &mut [output]);
    }

    /// Whether one dispatch can multiply this input by all the projections, with any [`Fusion`].
    pub fn can_fuse(&self, projections: &[Projection], input: &Activations, stack: Stack) -> bool {
        let bindings = |Projection { matrix, .. }: &Projection| matrix.bindings(&matrix.parts[0]).len() + 2;
        stack.takes_gemv(input)
            && projections.len() <= MAX_MATRICES
            && projections.iter().all(|projection| projection.matrix.parts.len() == 1 && !projection.matrix.is_padded())
            && 3 + projections.iter().map(bindings).sum::<usize>() <= self.capabilities.bindings
    }

    /// There is an output for each projection, or one for two with a gate. Several projections, a norm and a gate need
    /// [`can_fuse`](Self::can_fuse).
    pub fn project_fused(
        &mut self,
        projections: &[Projection],
        input: &Activations,
        stack: Stack,
        fusion: Fusion,
        outputs: &mut [&mut Activations],
    ) {
        let products = Products { projections, input, stack, fusion };
        let heads = if let Stack::Heads(heads) = stack { heads } else { 1 };
        assert!(projections.iter().all(|projection| input.width == heads * projection.matrix.columns));
        for (projection, output) in projections.iter().zip(outputs.iter_mut()) {
            self.shape(output, products.tokens() * products.rows_per_token() / heads, heads * projection.outputs);
        }
        let outputs: Vec<&Buffer> = outputs.iter().map(|output| &output.buffer).collect();
        if self.can_fuse(projections, input, stack) {
            return self.gemv(products, None, &outputs);
        }
        assert!(projections.len() == 1 && fusion.norm.is_none(), "these products cannot be fused");
        let matrix = projections[0].matrix;
        self.with_padded(input, matrix.columns, |gpu, input| {
            let products = Products { input, ..products };
            if stack.takes_gemv(input) {
                matrix.parts.iter().for_each(|part| gpu.gemv(products, Some(part), &outputs));
            } else {
                gpu.gemm(products, &outputs);
            }
        });
    }

    /// Multiplies each head by `outputs` rows of its own matrix, which has a row for each input.
    pub fn project_transposed(
        &mut self,
        projection: Projection,
        input: &Activations,
        heads: usize,
        output: &mut Activations,
    ) {
        let Projection { matrix, first_row, outputs: rows, .. } = projection;
        let [part] = &matrix.parts[..] else {
            return self.fail(Error::BufferSize { bytes: matrix.rows * matrix.row_bytes, limit: self.largest_buffer });
        };
        let (runs, inputs) =
            (input.count * heads * matrix.runs(), [matrix.bindings(part), vec![&input.buffer]].concat());
        let parameters =
            parameters![runs, heads, matrix.runs(), rows, first_row, matrix.rows / heads, matrix.row_bytes];
        self.work.weight_bytes += input.len() * matrix.row_bytes;
        self.charge(runs * RUN * rows);
        self.unpadding(output, matrix.columns, |gpu, output| {
            gpu.shape(output, input.count, heads * matrix.runs() * RUN);
            gpu.dispatch(Kernel::GemvTransposed(matrix.kind), &inputs, &[&output.buffer], parameters, lanes(runs));
        });
    }

    /// Without a `part`, every matrix has only one.
    fn gemv(&mut self, products: Products, part: Option<&Part>, outputs: &[&Buffer]) {
        let Products { projections, input, stack, fusion } = products;
        // Each route has its own matrix, so the tokens of experts share no weights.
        let (routes, tokens, grid_rows) = match stack {
            Stack::Experts(routes) => (Some(&routes.chosen), 1, routes.tokens * routes.used),
            _ => (None, input.count, stack.matrices()),
        };
        let kernel = self.gemv_kernel(products, tokens);
        let mut inputs = vec![&input.buffer, or_placeholder(routes), or_placeholder(fusion.norm.map(|norm| norm.0))];
        let (mut weights, mut bytes) = (0, 0);
        for Projection { matrix, bias, outputs, .. } in projections {
            inputs.extend(matrix.bindings(part.unwrap_or(&matrix.parts[0])));
            inputs.push(or_placeholder(*bias));
            let rows = grid_rows * outputs * part.map_or(matrix.rows, |part| part.rows) / matrix.rows;
            weights += rows * matrix.columns;
            bytes += rows * matrix.row_bytes;
        }
        let groups = projections[..outputs.len()].iter().map(|projection| projection.outputs.div_ceil(kernel.rows));
        let (grid, parameters) = ([groups.sum(), grid_rows], products.parameters(part));
        self.work.weight_bytes += bytes;
        // It waits for memory, and so takes as long for one token as for several.
        self.dispatch_sliced(Kernel::Gemv(kernel), &inputs, outputs, &parameters, grid, weights * MAX_GEMV_TOKENS);
    }

    fn gemv_kernel(&self, products: Products, tokens: usize) -> Gemv {
        let has = |variant| self.tuning.has(variant);
        let kinds: [_; MAX_MATRICES] = std::array::from_fn(|index| Some(products.projections.get(index)?.matrix.kind));
        let mut kernel = Gemv {
            kinds,
            gated: products.fusion.gate.is_some(),
            normed: products.fusion.norm.is_some(),
            tokens: tokens.next_power_of_two(),
            rows: if has(Variant::Rows8) && tokens <= 4 { 8 } else { 4 },
            lanes: 64,
            int8: has(Variant::Int8) && kinds.iter().flatten().any(|kind| kind.block_values() > 1),
            subgroups: has(Variant::Subgroups),
        };
        if has(Variant::Lanes32) {
            kernel.lanes = 32;
        } else if has(Variant::Lanes128) {
            kernel.lanes = 128;
        }
        while kernel.shared_bytes() > MIN_SHARED_BYTES {
            kernel.lanes /= 2;
        }
        kernel
    }

    fn gemm(&mut self, products: Products, outputs: &[&Buffer]) {
        let (Projection { matrix, bias, outputs: width, .. }, input) = (products.projections[0], products.input);
        let kernel = self.gemm_kernel(matrix.kind);
        let mut factors = std::mem::take(&mut self.row_factors);
        if kernel.is_half {
            let rows = input.len() / (matrix.runs() * RUN);
            self.reserve(&mut factors, 4 * rows);
            let parameters = parameters![rows, matrix.runs() * RUN / 4];
            self.dispatch(Kernel::RowFactors, &[&input.buffer], &[&factors], parameters, [rows, 1]);
        }

        let queues = if let Stack::Experts(routes) = products.stack { Some(&routes.groups) } else { None };
        let tiles = products.tokens().div_ceil(kernel.rows);
        let grid = [width.div_ceil(Gemm::OUTPUTS), products.stack.matrices() * tiles];
        // For experts this is an estimate, in which each has a tile at least.
        let busy_tiles = (tiles * products.rows_per_token()).max(products.stack.matrices());
        self.work.weight_bytes += busy_tiles * width * matrix.row_bytes;
        for part in &matrix.parts {
            let inputs = [&[&input.buffer, or_placeholder(queues), &factors], &matrix.bindings(part)[..]].concat();
            let (inputs, parameters) = ([inputs, vec![or_placeholder(bias)]].concat(), products.parameters(Some(part)));
            let cost = busy_tiles * kernel.rows * width * matrix.columns;
            self.dispatch_sliced(Kernel::Gemm(kernel), &inputs, outputs, &parameters, grid, cost);
        }
        self.row_factors = factors;
    }

    fn gemm_kernel(&self, kind: TensorType) -> Gemm {
        let has = |variant| self.tuning.has(variant);
        let basic = Gemm { kind, rows: 32, is_half: false, cooperative: None };
        // Float32 matrices, such as routers and adapters, keep their precision.
        let is_half = kind != TensorType::F32 && (has(Variant::F16) || has(Variant::Cooperative));
        let cooperative = self.capabilities.cooperative.filter(|_| is_half && has(Variant::Cooperative));
        let kernel = Gemm { is_half, cooperative, ..basic };
        let preferred = Gemm { rows: if has(Variant::Tile64) { 64 } else { 32 }, ..kernel };
        let fits = |kernel: &Gemm| kernel.shared_bytes() <= self.capabilities.shared_bytes;
        [preferred, kernel].into_iter().find(fits).unwrap_or(basic)
    }
}
