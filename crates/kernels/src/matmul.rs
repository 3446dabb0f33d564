//! Matrix multiplication: picks a kernel configuration for each product, quantizes the activations as those need, and
//! divides the work into tasks.

use std::cell::RefCell;
use std::ops::Range;

use packwise_simd::formats::is_packed;
use packwise_simd::kernels::{FloatKernels, PackedKernels};
use packwise_simd::matmul::{CHUNK, Chunk, InputLayout, Kernel, MatmulTask, PANEL_SETS, Weights, float};
use packwise_simd::{AlignedBuffer, Output};

use crate::tuning::{JobClass, KernelConfig, Trial};
use crate::{Cpu, Matrix, ThreadPool};

/// Each thread gets about this many tasks of a job, so that unequal cores finish together.
const TASKS_PER_THREAD: usize = 32;
/// A task has enough multiplications to hide the cost of claiming it, and few enough that a slow core is not waited
/// for.
const TASK_WORK: Range<usize> = 1 << 16..1 << 19;
/// The rows of inputs in a task are a multiple of the tiles' widths and of the terms, and within these limits.
const INPUT_STEP: usize = 12;
const TASK_INPUTS: Range<usize> = 48..264;
/// The number of int8 terms of an activation in exact mode.
const EXACT_TERMS: usize = 3;
/// A trial takes whole multiples of this many rows, which every panel divides.
const TRIAL_ROWS: usize = 64;

/// One matrix applied to some of a job's tokens.
#[derive(Clone)]
pub(crate) struct Product<'a> {
    pub weights: Weights<'a>,
    pub tokens: Range<usize>,
    /// One row for each of `tokens`.
    pub out: Output<'a>,
}

/// A job's inputs in the forms that its kernels take. The memory is kept for the next job.
#[derive(Default)]
pub(crate) struct Inputs {
    /// The layouts in use, each with the buffer at the same index in `quantized`.
    layouts: Vec<InputLayout>,
    /// All tokens' first chunks come first, which is the order that a tile reads them in.
    quantized: Vec<Vec<Chunk>>,
    packed_floats: AlignedBuffer,
}

/// Some rows of a product, which use one kernel configuration.
struct Part<'a> {
    product: Product<'a>,
    /// The length of a row of the whole product's output.
    out_stride: usize,
    config: KernelConfig,
    /// The index of the trial that its time counts towards.
    trial: Option<usize>,
}

/// How a part is cut into tasks.
struct Split<'a> {
    part: &'a Part<'a>,
    config: KernelConfig,
    /// For a block format, its kernels and the index of its input layout.
    packed: Option<(&'static dyn PackedKernels, usize)>,
    terms: usize,
    sets: usize,
    task_sets: usize,
    task_inputs: usize,
    /// The job's tasks up to and including its own.
    end: usize,
}

impl Cpu {
    /// Multiplies the rows of `x` by each matrix, in one job. Each output has a row of `matrix.rows()` values for
    /// every row of `x`.
    pub fn matmul(&mut self, x: &[f32], products: &mut [(Matrix, &mut [f32])]) {
        let Some(columns) = products.first().map(|(matrix, _)| matrix.columns()) else { return };
        let tokens = x.len() / columns;
        let products = products.iter_mut().map(|(matrix, out)| {
            assert_eq!(out.len(), tokens * matrix.rows(), "the output has the wrong size");
            Product { weights: matrix.0, tokens: 0..tokens, out: Output::new(out) }
        });
        self.multiply(x, columns, &products.collect::<Vec<_>>());
    }

    pub(crate) fn multiply(&mut self, x: &[f32], columns: usize, products: &[Product]) {
        assert!(x.len().is_multiple_of(columns), "{} values are not rows of {columns}", x.len());
        assert!(products.iter().all(|product| product.weights.columns == columns), "the matrices differ in width");
        let terms = if self.exact { EXACT_TERMS } else { 1 };
        let mut trials = self.begin_trials(products, terms);
        let parts = assign_configs(products, &mut trials, terms);
        self.inputs.layouts.clear();
        let splits = split(&parts, terms, self.pool.threads(), &mut self.inputs.layouts);

        let Inputs { layouts, quantized, packed_floats } = &mut self.inputs;
        quantized.resize_with(quantized.len().max(layouts.len()), Vec::new);
        for (&layout, chunks) in layouts.iter().zip(&mut *quantized) {
            quantize_inputs(&self.pool, self.floats, layout, terms, x, columns, chunks);
        }
        let packs_floats = splits.iter().any(|split| split.packed.is_none() && split.config.kernel == Kernel::Gemm);
        let width = float::packed_len(columns);
        let packed_floats = packed_floats.resize(if packs_floats { x.len() / columns * width } else { 0 });
        self.pool.for_rows(packed_floats, width, |token, out| {
            self.floats.pack_floats(&x[token * columns..][..columns], out)
        });

        self.pool.for_each(splits.last().map_or(0, |split| split.end), |index| {
            thread_local!(static SCRATCH: RefCell<AlignedBuffer> = const { RefCell::new(AlignedBuffer::new()) });
            let split = &splits[splits.partition_point(|split| split.end <= index)];
            let (task, floats) = (split.task(index, x.len() / columns), split.config.level.floats);
            let run = || {
                SCRATCH.with_borrow_mut(|scratch| match (split.packed, split.config.kernel) {
                    (Some((kernels, layout)), kernel) => kernels.multiply(kernel, &task, &quantized[layout], scratch),
                    (None, Kernel::Gemm) => floats.float_gemm(&task, packed_floats, scratch),
                    (None, _) => floats.float_gemv(&task, x),
                })
            };
            split.part.trial.map_or_else(run, |trial| trials[trial].run(run));
        });
        trials.into_iter().for_each(|trial| self.tuner.end(trial));
    }

    /// One for each class among the products.
    fn begin_trials(&mut self, products: &[Product], terms: usize) -> Vec<Trial> {
        let mut classes: Vec<(JobClass, [usize; 2], usize)> = Vec::new();
        for product in products {
            let (class, work) = (product.class(terms), product.work(terms));
            match classes.iter_mut().find(|(known, ..)| *known == class) {
                Some((.., total)) => *total += work,
                None => classes.push((class, [product.weights.columns, product.weights.rows], work)),
            }
        }
        classes.into_iter().map(|(class, shape, work)| self.tuner.begin(class, shape, work)).collect()
    }
}

impl Product<'_> {
    /// Float weights take their inputs as they are.
    fn terms(&self, terms: usize) -> usize {
        if is_packed(self.weights.kind) { terms } else { 1 }
    }

    fn inputs(&self, terms: usize) -> usize {
        self.tokens.len() * self.terms(terms)
    }

    fn work(&self, terms: usize) -> usize {
        (self.weights.rows * self.weights.columns).saturating_mul(self.inputs(terms))
    }

    fn class(&self, terms: usize) -> JobClass {
        JobClass::matmul(self.weights.kind, self.weights.columns, self.inputs(terms))
    }
}

/// Gives each trial its sample of the products' rows, and the rest to the best configurations.
fn assign_configs<'a>(products: &[Product<'a>], trials: &mut [Trial], terms: usize) -> Vec<Part<'a>> {
    let mut parts = Vec::with_capacity(products.len() + trials.len());
    for product in products.iter().filter(|product| product.work(terms) > 0) {
        let (class, Weights { rows, .. }) = (product.class(terms), product.weights);
        let index = trials.iter().position(|trial| trial.class == class).expect("every class has a trial");
        let trial = &mut trials[index];
        let groups = (rows / TRIAL_ROWS).max(1);
        let taken = trial.take(groups, product.work(terms) / groups);
        let end = if taken == groups { rows } else { taken * TRIAL_ROWS };
        for (range, config, trial) in [(0..end, trial.config, Some(index)), (end..rows, trial.best, None)] {
            if !range.is_empty() {
                let (out, weights) = (product.out.skip(range.start), product.weights.slice(range));
                parts.push(Part {
                    product: Product { weights, out, ..product.clone() },
                    out_stride: rows,
                    config,
                    trial,
                });
            }
        }
    }
    parts
}

/// Cuts the parts into tasks, and collects the layouts of inputs that they need.
fn split<'a>(parts: &'a [Part], terms: usize, threads: usize, layouts: &mut Vec<InputLayout>) -> Vec<Split<'a>> {
    let job_work = parts.iter().map(|part| part.product.work(terms)).fold(0, usize::saturating_add);
    let task_work = (job_work / (threads * TASKS_PER_THREAD)).clamp(TASK_WORK.start, TASK_WORK.end);
    let job_rows: usize = parts.iter().map(|part| part.product.weights.rows).sum();
    let (mut splits, mut end) = (Vec::with_capacity(parts.len()), 0);
    for part @ Part { product, .. } in parts {
        let (weights, inputs) = (product.weights, product.inputs(terms));
        let (mut config, floats) = (part.config, part.config.level.floats);
        let packed = config.level.packed(config.kernel, weights.kind).map(|kernels| {
            let layout = kernels.input_layout(weights.kind);
            let index = layouts.iter().position(|&known| known == layout).unwrap_or_else(|| {
                layouts.push(layout);
                layouts.len() - 1
            });
            (kernels, index)
        });
        if packed.is_none() && weights.rows < floats.lanes() {
            config.kernel = Kernel::Gemv;
        }
        let (set_rows, panel_sets) = match (packed, config.kernel) {
            (_, Kernel::Gemm) => (floats.lanes(), PANEL_SETS),
            (Some(_), _) => (floats.lanes(), 1),
            (None, _) => (floats.tiles().float_gemv_rows, 1),
        };
        // Where the rows alone are too few to keep every thread busy, the tokens are divided too.
        let wanted_blocks = (2 * threads * set_rows * panel_sets).div_ceil(job_rows);
        let blocks = wanted_blocks.min(inputs / TASK_INPUTS.start).max(inputs.div_ceil(TASK_INPUTS.end));
        let task_inputs = inputs.div_ceil(blocks).next_multiple_of(INPUT_STEP).min(inputs);
        let task_sets = task_work.div_ceil(set_rows * weights.columns * task_inputs).next_multiple_of(panel_sets);
        let (sets, terms) = (weights.sets(set_rows), product.terms(terms));
        end += sets.div_ceil(task_sets) * inputs.div_ceil(task_inputs);
        splits.push(Split { part, config, packed, terms, sets, task_sets, task_inputs, end });
    }
    splits
}

impl Split<'_> {
    /// The job's task `index`. Neighbouring tasks take the same inputs and neighbouring rows.
    fn task(&self, index: usize, job_tokens: usize) -> MatmulTask<'_> {
        let Self { part: Part { product, out_stride, .. }, terms, sets, task_sets, task_inputs, .. } = *self;
        let (inputs, across) = (product.tokens.len() * terms, sets.div_ceil(task_sets));
        let index = index + across * inputs.div_ceil(task_inputs) - self.end;
        let (first_set, first_input) = (index % across * task_sets, index / across * task_inputs);
        let start = product.tokens.start * terms;
        MatmulTask {
            weights: product.weights,
            sets: first_set..sets.min(first_set + task_sets),
            inputs: start + first_input..start + inputs.min(first_input + task_inputs),
            terms,
            all_inputs: job_tokens * terms,
            prefetch: self.config.prefetch,
            out: product.out.skip(first_input / terms * out_stride),
            out_stride: *out_stride,
        }
    }
}

fn quantize_inputs(
    pool: &ThreadPool,
    kernels: &dyn FloatKernels,
    layout: InputLayout,
    terms: usize,
    x: &[f32],
    columns: usize,
    chunks: &mut Vec<Chunk>,
) {
    const TASK_CHUNKS: usize = 16 * EXACT_TERMS;
    let tokens = x.len() / columns;
    let count = tokens * terms * columns.div_ceil(CHUNK);
    if chunks.len() < count {
        chunks.resize(count, Chunk::ZERO);
    }
    let values = |index: usize| {
        let (row, start) = (&x[index % tokens * columns..][..columns], index / tokens * CHUNK);
        row.get(start..columns.min(start + CHUNK)).unwrap_or_default()
    };
    pool.for_chunks(&mut chunks[..count], TASK_CHUNKS, |task, chunks| {
        for (index, terms) in (task * TASK_CHUNKS / terms..).zip(chunks.chunks_exact_mut(terms)) {
            kernels.quantize_inputs(layout, values(index), values(index + 1), terms);
        }
    });
}
