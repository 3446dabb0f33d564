//! Packed matrices on the device, and products with them.

use packwise_gguf::TensorType;

use crate::kernel::{Kernel, RUN, lanes, parameters, unpacker};
use crate::memory::{PADDING_BYTES, or_placeholder};
use crate::{Activations, Buffer, Error, Gpu, Result, Routes};

/// With more input rows than this for one matrix, the GEMM is used.
pub(crate) const MAX_GEMV_ROWS: usize = 4;
/// The outputs and rows that a workgroup of the GEMM computes.
const TILE: [usize; 2] = [64, 32];

/// A matrix, or a stack of them, in the file's own blocks. One too large for a buffer is split between rows.
pub struct Matrix {
    kind: TensorType,
    pub(crate) rows: usize,
    columns: usize,
    row_bytes: usize,
    parts: Vec<Part>,
}

struct Part {
    buffer: Buffer,
    start: usize,
    rows: usize,
}

/// Some rows of a matrix, or of each matrix in a stack. The bias has a value for every row of the whole.
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    pub matrix: &'a Matrix,
    pub bias: Option<&'a Buffer>,
    pub first_row: usize,
    pub outputs: usize,
}

impl Matrix {
    /// Whether the kernels can read rows of this type and length.
    pub fn check(kind: TensorType, columns: usize) -> Result<()> {
        unpacker(kind).ok_or(Error::UnsupportedType(kind))?;
        match kind.row_bytes(columns) {
            Some(1..) if columns.is_multiple_of(RUN) => Ok(()),
            _ => Err(Error::UnsupportedShape(format!("rows of whole blocks and a multiple of {RUN}, not {columns}"))),
        }
    }
}

impl Gpu {
    pub fn upload_matrix(&mut self, kind: TensorType, columns: usize, blocks: &[u8]) -> Result<Matrix> {
        let matrix = self.allocate_matrix(kind, columns, blocks.len())?;
        self.fill_matrix(&matrix, blocks).map(|()| matrix)
    }

    /// Allocates a matrix of this many bytes. If memory runs out, the device can still be used.
    pub fn allocate_matrix(&mut self, kind: TensorType, columns: usize, bytes: usize) -> Result<Matrix> {
        Matrix::check(kind, columns)?;
        let row_bytes = kind.row_bytes(columns).expect("it was just checked");
        let (rows, max_part_rows) = (bytes / row_bytes, ((self.largest_buffer - PADDING_BYTES) / row_bytes).max(1));
        let parts = (0..rows).step_by(max_part_rows).map(|start| {
            let rows = max_part_rows.min(rows - start);
            Ok(Part { buffer: self.allocate(rows * row_bytes)?, start, rows })
        });
        Ok(Matrix { kind, rows, columns, row_bytes, parts: parts.collect::<Result<_>>()? })
    }

    pub fn fill_matrix(&mut self, matrix: &Matrix, blocks: &[u8]) -> Result<()> {
        let bytes_of = |part: &Part| &blocks[part.start * matrix.row_bytes..][..part.rows * matrix.row_bytes];
        matrix.parts.iter().try_for_each(|part| self.fill(&part.buffer, bytes_of(part)))
    }

    /// Dequantizes the rows named by the first `count` of `indices`.
    pub fn get_rows(&mut self, table: &Matrix, indices: &Buffer, count: usize, output: &mut Activations) {
        self.shape(output, count, table.columns);
        let (kernel, runs) = (Kernel::GetRows(table.kind), table.columns / RUN);
        for Part { buffer, start, rows } in &table.parts {
            let parameters = parameters![count, runs, table.row_bytes, *start, *rows];
            self.dispatch(kernel, &[buffer, buffer, indices], &[&output.buffer], parameters, lanes(count * runs));
        }
    }

    /// With routes, the output has a row for each, from its expert's matrix. The input then has a row for each route
    /// or for each token.
    pub fn project(
        &mut self,
        projection: Projection,
        input: &Activations,
        routes: Option<&Routes>,
        output: &mut Activations,
    ) {
        let Projection { matrix, bias, first_row, outputs } = projection;
        assert_eq!(input.width, matrix.columns);
        let (tokens, used, experts) = routes.map_or((input.count, 1, 1), |r| (r.tokens, r.used, r.experts));
        let (count, expert_rows) = (tokens * used, routes.map_or(0, |_| matrix.rows / experts));
        self.shape(output, count, outputs);
        let (kernel, routing, grid) = if routes.map_or(count > MAX_GEMV_ROWS, Routes::are_grouped) {
            let grid = [outputs.div_ceil(TILE[0]), experts * tokens.div_ceil(TILE[1])];
            (Kernel::Gemm(matrix.kind), routes.map(|routes| &routes.groups), grid)
        } else {
            (Kernel::Gemv(matrix.kind), routes.map(|routes| &routes.chosen), [outputs.div_ceil(4), count])
        };
        for Part { buffer, start, rows } in &matrix.parts {
            let parameters = parameters![
                count,
                matrix.columns / RUN,
                outputs,
                matrix.row_bytes,
                first_row,
                *start,
                *rows,
                bias.is_some(),
                expert_rows,
                count / input.count.max(1),
                tokens,
            ];
            let inputs = [buffer, buffer, &input.buffer, or_placeholder(bias), or_placeholder(routing)];
            self.dispatch(kernel, &inputs, &[&output.buffer], parameters, grid);
        }
    }
}
