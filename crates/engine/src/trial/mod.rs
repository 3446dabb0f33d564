//! Checks a GPU against the CPU on one model's own weights, and times both.
//!
//! A trial runs a sample of the model: the embedding, one layer of each kind, and the head. So its time does not grow
//! with the model's depth. A driver may crash or hang in it, and the caller should give it a process of its own.

mod sample;
mod workload;

use packwise_gguf::Gguf;
use packwise_gpu::{Tuning, Variant};
use packwise_graph::Op;

use self::sample::Sample;
use self::workload::Results;
use crate::backend::{check_for_gpu, relative_error};
use crate::{Device, KvType, Model, Options, Result};

/// How far from float32 a GPU may be, as a multiple of the CPU's error with its eight-bit activations, plus a margin for
/// models in which the CPU rounds nothing.
#[derive(Clone, Copy)]
struct Tolerance {
    ratio: f32,
    margin: f32,
}

impl Tolerance {
    const FLOAT32: Self = Self { ratio: 0.25, margin: 3e-3 };
    const HALF: Self = Self { ratio: 0.25, margin: 1e-2 };
    const INT8: Self = Self { ratio: 2.0, margin: 1e-2 };
    /// Any rounding can change a token's experts, so a single row is allowed more.
    const WORST_ROW: Self = Self::INT8;

    fn of(tuning: Tuning) -> Self {
        if tuning.has(Variant::Int8) {
            Self::INT8
        } else if tuning.exact() == tuning {
            Self::FLOAT32
        } else {
            Self::HALF
        }
    }

    fn allows(self, error: f32, error_of_cpu: f32) -> bool {
        error <= self.ratio * error_of_cpu + self.margin
    }
}

/// The seconds of a step of the sample.
#[derive(Clone, Copy, Debug)]
pub struct Times {
    pub prefill: f64,
    pub decode: f64,
}

/// How close a device's results are to those of the CPU in float32.
#[derive(Clone, Copy, Debug)]
pub struct Accuracy {
    /// The median over the rows of their relative error.
    pub error: f32,
    pub is_right: bool,
}

pub struct Trial {
    file: Gguf,
    options: Options,
    layers: Vec<usize>,
    on_gpu: Model,
    /// By the seed of their tokens.
    references: Vec<Reference>,
}

struct Reference {
    exact: Results,
    /// The median and the largest of the CPU's own errors.
    median: f32,
    worst: f32,
}

impl Trial {
    /// Text that is equal for two models if a trial of one holds for the other. It fails if the GPU's kernels cannot run
    /// the model. No driver is loaded.
    pub fn key(file: &Gguf, options: &Options) -> Result<String> {
        let model = whole_model(file, options)?;
        check_for_gpu(&model.program())?;
        let (family, kinds) = (model.description().model_type(), Sample::of(&model.program()).kinds);
        Ok(format!("{family} {kinds:?} on {} threads", model.threads()))
    }

    /// Puts the sample on the GPU.
    pub fn new(file: &Gguf, options: &Options) -> Result<Self> {
        // Every run has the same type of KV cache, and only the reference is exact.
        let kv_type = Some(options.kv_type.unwrap_or(if options.exact { KvType::F32 } else { KvType::F16 }));
        // A short context would leave kernels unchecked, and the result is to hold for any.
        let (context, gpu_tuning) = (None, Some(Tuning::default()));
        let options = Options { kv_type, exact: false, context, gpu_tuning, ..on(Device::Gpu, options) };
        let whole = whole_model(file, &options)?;
        let layers = Sample::of(&whole.program()).layers;
        let on_gpu = Model::load_layers(file, whole.description().clone(), &layers, &options)?;
        Ok(Self { file: file.clone(), options, layers, on_gpu, references: Vec::new() })
    }

    /// The variants of the kernels that the adapter can run.
    pub fn variants(&mut self) -> Vec<Variant> {
        let gpu = self.on_gpu.gpu().expect("the sample is on the GPU");
        Variant::ALL.into_iter().filter(|&variant| gpu.can_run(variant)).collect()
    }

    /// Computes the reference, and returns the CPU's own median error and its times. This does not use the driver.
    pub fn run_on_cpu(&mut self) -> Result<(f32, Times)> {
        let times = workload::times(&mut self.load(&on(Device::Cpu, &self.options))?)?;
        Ok((self.reference(0)?.median, times))
    }

    pub fn time(&mut self, tuning: Tuning) -> Result<Times> {
        self.prepare(tuning, false)?;
        workload::times(&mut self.on_gpu)
    }

    /// The GPU is right if its top-k is exact, and each kind of step is within its tolerances. Where rounding may by
    /// chance have changed a token's experts, a kind of step that fails is right if it passes on two other texts.
    pub fn check(&mut self, tuning: Tuning) -> Result<Accuracy> {
        self.prepare(tuning, true)?;
        let (error, mut passes) = self.compare(tuning, 0)?;
        let has_experts = self.on_gpu.program().steps().any(|step| matches!(step.op, Op::Moe(_)));
        if has_experts && passes.contains(&false) {
            let (second, third) = (self.compare(tuning, 1)?.1, self.compare(tuning, 2)?.1);
            for (passes, others) in passes.iter_mut().zip(second.into_iter().zip(third)) {
                *passes |= others == (true, true);
            }
        }
        Ok(Accuracy { error, is_right: !passes.contains(&false) && workload::has_right_top_k(&mut self.on_gpu)? })
    }

    /// The median error on one text, and for each kind of step whether its rows and their median are close enough.
    fn compare(&mut self, tuning: Tuning, seed: usize) -> Result<(f32, Vec<bool>)> {
        let found = workload::results(&mut self.on_gpu, seed)?;
        let reference = self.reference(seed)?;
        let errors = errors(&reference.exact, &found);
        // Where the CPU's own results are not finite, nothing can be shown.
        let passes = |group: &Vec<f32>| {
            reference.worst < f32::MAX
                && group.iter().all(|&error| Tolerance::WORST_ROW.allows(error, reference.worst))
                && Tolerance::of(tuning).allows(median(group), reference.median)
        };
        Ok((median(&errors.concat()), errors.iter().map(passes).collect()))
    }

    fn reference(&mut self, seed: usize) -> Result<&Reference> {
        for seed in self.references.len()..=seed {
            let results =
                |exact| workload::results(&mut self.load(&Options { exact, ..on(Device::Cpu, &self.options) })?, seed);
            let exact = results(true)?;
            let errors = errors(&exact, &results(false)?).concat();
            let (median, worst) = (median(&errors), errors.iter().copied().fold(0.0, f32::max));
            self.references.push(Reference { exact, median, worst });
        }
        Ok(&self.references[seed])
    }

    fn load(&self, options: &Options) -> Result<Model> {
        Model::load_layers(&self.file, self.on_gpu.description().clone(), &self.layers, options)
    }

    /// Layers that do not fit run on the CPU. For a check they are exact, so that their error is not taken for the GPU's.
    fn prepare(&mut self, tuning: Tuning, is_for_check: bool) -> Result<()> {
        if !self.on_gpu.gpu().is_some_and(|gpu| gpu.switch_to(tuning)) {
            self.on_gpu.options.gpu_tuning = Some(tuning);
            self.on_gpu.reload(Device::Gpu)?;
        }
        self.on_gpu.set_exact_on_cpu(is_for_check);
        Ok(())
    }
}

/// The model as the GPU would run it, but on the CPU, where loading costs next to nothing.
fn whole_model(file: &Gguf, options: &Options) -> Result<Model> {
    Model::load_as(file, Model::describe(file, &on(Device::Gpu, options))?, &on(Device::Cpu, options))
}

fn on(device: Device, options: &Options) -> Options {
    Options { device, ..options.clone() }
}

/// The relative error of each row.
fn errors(expected: &Results, found: &Results) -> Vec<Vec<f32>> {
    let error = |(expected, found): (&Vec<f32>, &Vec<f32>)| relative_error(expected, found);
    expected.iter().zip(found).map(|(expected, found)| expected.iter().zip(found).map(error).collect()).collect()
}

/// Of an even number of values, the lower of the middle two.
fn median(values: &[f32]) -> f32 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f32::total_cmp);
    sorted[(sorted.len() - 1) / 2]
}
