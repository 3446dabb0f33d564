//! Checks a GPU against the CPU on one model's own weights, and times both.
//!
//! A trial runs a sample of the model: the embedding, one layer of each kind, and the head. So its time does not grow
//! with the model's depth. A driver may crash or hang in it, and the caller should give it a process of its own.

mod sample;
mod workload;

use packwise_gguf::Gguf;
use packwise_gpu::{Tuning, Variant};

use self::sample::Sample;
use self::workload::Results;
use crate::backend::check_for_gpu;
use crate::{Device, KvType, Model, Options, Result};

/// A GPU may be this many times as far from float32 as the CPU is with its eight-bit activations.
const ERROR_RATIO: f32 = 2.0;
/// It may be further by this much, which allows for half precision where the CPU rounds nothing.
const ERROR_MARGIN: f32 = 3e-3;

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
    reference: Option<Reference>,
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
        Ok(format!("{:?} on {} threads", Sample::of(&model.program()).kinds, model.threads()))
    }

    /// Puts the sample on the GPU.
    pub fn new(file: &Gguf, options: &Options) -> Result<Self> {
        // Every run has the same type of KV cache, and only the reference is exact.
        let kv_type = Some(options.kv_type.unwrap_or(if options.exact { KvType::F32 } else { KvType::F16 }));
        let options =
            Options { kv_type, exact: false, gpu_tuning: Some(Tuning::default()), ..on(Device::Gpu, options) };
        let whole = whole_model(file, &options)?;
        let layers = Sample::of(&whole.program()).layers;
        let on_gpu = Model::load_layers(file, whole.description().clone(), &layers, &options)?;
        Ok(Self { file: file.clone(), options, layers, on_gpu, reference: None })
    }

    /// The variants of the kernels that the adapter can run.
    pub fn variants(&mut self) -> Vec<Variant> {
        let gpu = self.on_gpu.gpu().expect("the sample is on the GPU");
        Variant::ALL.into_iter().filter(|&variant| gpu.can_run(variant)).collect()
    }

    /// Computes the reference, and returns the CPU's own median error and its times. This does not use the driver.
    pub fn run_on_cpu(&mut self) -> Result<(f32, Times)> {
        let exact = workload::results(&mut self.load(&Options { exact: true, ..on(Device::Cpu, &self.options) })?)?;
        let mut on_cpu = self.load(&on(Device::Cpu, &self.options))?;
        let errors = errors(&exact, &workload::results(&mut on_cpu)?).concat();
        let (median, worst) = (median(&errors), errors.iter().copied().fold(0.0, f32::max));
        self.reference = Some(Reference { exact, median, worst });
        Ok((median, workload::times(&mut on_cpu)?))
    }

    pub fn time(&mut self, tuning: Tuning) -> Result<Times> {
        self.tune(tuning)?;
        workload::times(&mut self.on_gpu)
    }

    /// The GPU is right if no row is much worse than the CPU's worst, no kind of step is much worse than the CPU's
    /// median, and its top-k is exact. Panics before [`run_on_cpu`](Self::run_on_cpu).
    pub fn check(&mut self, tuning: Tuning) -> Result<Accuracy> {
        self.tune(tuning)?;
        let reference = self.reference.as_ref().expect("the CPU has run");
        let errors = errors(&reference.exact, &workload::results(&mut self.on_gpu)?);
        let is_within = |error: f32, of_cpu: f32| error <= ERROR_RATIO * of_cpu + ERROR_MARGIN;
        // Where the CPU's own results are not finite, nothing can be shown.
        let is_right = reference.worst < f32::MAX
            && errors.iter().flatten().all(|&error| is_within(error, reference.worst))
            && errors.iter().all(|group| is_within(median(group), reference.median))
            && workload::has_right_top_k(&mut self.on_gpu)?;
        Ok(Accuracy { error: median(&errors.concat()), is_right })
    }

    fn load(&self, options: &Options) -> Result<Model> {
        Model::load_layers(&self.file, self.on_gpu.description().clone(), &self.layers, options)
    }

    fn tune(&mut self, tuning: Tuning) -> Result<()> {
        if self.on_gpu.gpu().is_some_and(|gpu| gpu.switch_to(tuning)) {
            return Ok(());
        }
        self.on_gpu.options.gpu_tuning = Some(tuning);
        self.on_gpu.reload(Device::Gpu)
    }
}

/// The model as the GPU would run it, but on the CPU, where loading costs next to nothing.
fn whole_model(file: &Gguf, options: &Options) -> Result<Model> {
    Model::load_as(file, Model::describe(file, &on(Device::Gpu, options))?, &on(Device::Cpu, options))
}

fn on(device: Device, options: &Options) -> Options {
    Options { device, ..options.clone() }
}

/// For each row, the size of its error relative to its own size. An error that is not finite is the largest float.
fn errors(expected: &Results, found: &Results) -> Vec<Vec<f32>> {
    let error = |(expected, found): (&Vec<f32>, &Vec<f32>)| {
        let square = |value: f32| f64::from(value) * f64::from(value);
        let difference: f64 = expected.iter().zip(found).map(|(expected, found)| square(expected - found)).sum();
        let size: f64 = expected.iter().map(|&value| square(value)).sum();
        let error = (difference / size.max(f64::MIN_POSITIVE)).sqrt() as f32;
        if error.is_finite() { error } else { f32::MAX }
    };
    expected.iter().zip(found).map(|(expected, found)| expected.iter().zip(found).map(error).collect()).collect()
}

/// Of an even number of values, the lower of the middle two.
fn median(values: &[f32]) -> f32 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f32::total_cmp);
    sorted[(sorted.len() - 1) / 2]
}
