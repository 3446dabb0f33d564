//! The public items of `packwise-engine` 0.1.0, with its `gpu` feature.

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};

use packwise_arch::{Adapter, Description};
use packwise_engine::{
    Client, Device, Error, Feed, Guesses, Job, KvType, Limits, Model, Observer, Options, Outcome, PAGE_TOKENS, Result,
    Sampler, Sampling, Scheduler, Sequence, Speculation, Statistics, Usage, Want, log_probabilities,
};
use packwise_gguf::{Gguf, Metadata, TensorType};

implements!(Model, Scheduler<Minimal> => Send + Unpin);
implements!(Error => std::error::Error + Send + Sync + Unpin);
implements!(Error => From<packwise_arch::Error> + From<packwise_kernels::Error> + From<packwise_gpu::Error>);
implements!(Device, Guesses, Job<Minimal>, KvType, Limits, Options, Sampler, Sampling, Sequence, Speculation, Statistics,
    Usage, Want => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
implements!(Feed<'static> => Debug + Send + Sync + Unpin + RefUnwindSafe);
implements!(Device, Guesses, KvType, Usage, Want => Copy + Debug + Eq);
implements!(Limits, Statistics => Copy + Debug);
implements!(Options, Sampling, Sequence, Speculation => Clone + Debug);
implements!(Device, Guesses, Limits, Options, Sampling, Speculation, Statistics, Usage => Default);

signatures! {
    PAGE_TOKENS => usize;
    None::<Result<u8>> => Option<std::result::Result<u8, Error>>;
    None::<Outcome<u8>> => Option<(Job<u8>, Result<()>)>;
    log_probabilities => fn(&[f32], u32, usize) -> (f32, Vec<(u32, f32)>);

    [Want::Nothing, Want::Last, Want::All] => [Want; 3];
    [Device::Auto, Device::Cpu, Device::Gpu] => [Device; 3];
    [KvType::F32, KvType::F16, KvType::Q8_0, KvType::Q4_0] => [KvType; 4];
    [Speculation::Off, Speculation::Ngram, Speculation::Mtp] => [Speculation; 3];
    Speculation::Draft => fn(Gguf) -> Speculation;

    Feed::new => fn(&'static mut Sequence, &'static [u32], Want) -> Feed<'static>;
    Feed::last => fn(&'static mut Sequence, &'static [u32]) -> Feed<'static>;

    Model::load => fn(&Gguf, &Options) -> Result<Model>;
    Model::description => fn(&Model) -> &Description;
    Model::vocabulary => fn(&Model) -> usize;
    Model::context => fn(&Model) -> usize;
    Model::threads => fn(&Model) -> usize;
    Model::device => fn(&Model) -> String;
    Model::has_logits => fn(&Model) -> bool;
    Model::can_always_truncate => fn(&Model) -> bool;
    Model::sequence => fn(&Model) -> Sequence;
    Model::usage => fn(&Model) -> Usage;
    Model::forward => for<'a> fn(&'a mut Model, &mut [Feed]) -> Result<&'a [f32]>;
    Model::forward_each =>
        fn(&mut Model, &mut [Feed], Option<&mut (dyn Observer + '_)>, fn(usize, usize, &[f32])) -> Result<()>;
    Model::embed => fn(&mut Model, &[&[u32]]) -> Result<Vec<Vec<f32>>>;

    Sequence::len => fn(&Sequence) -> usize;
    Sequence::is_empty => fn(&Sequence) -> bool;
    Sequence::can_truncate => fn(&Sequence, usize) -> bool;
    Sequence::truncate => fn(&mut Sequence, usize) -> Result<()>;
    Sequence::bytes => fn(&Sequence) -> usize;
    Sequence::bytes_to_extend => fn(&Sequence, usize) -> usize;

    Sampling::recommended => fn(&Metadata) -> Sampling;
    Sampling::check => fn(&Sampling) -> std::result::Result<(), String>;
    Sampler::new => fn(Sampling, &[u32]) -> Sampler;
    Sampler::sample => fn(&mut Sampler, &[f32]) -> Option<u32>;

    // A job's methods ask nothing of its client's type.
    Job::new => fn(Vec<u32>, u8) -> Job<u8>;
    Job::cached_tokens => fn(&Job<u8>) -> usize;
    Job::guesses => fn(&Job<u8>) -> Guesses;
}

/// A client need not be `Send` or `'static`.
fn scheduler<C: Client>() {
    let _: fn(Model, Limits) -> Scheduler<C> = Scheduler::new;
    let _: fn(Scheduler<C>, &Speculation, &Gguf, &Options) -> Result<Scheduler<C>> = Scheduler::speculating;
    let _: fn(&mut Scheduler<C>) -> &mut Model = Scheduler::model;
    let _: fn(&Scheduler<C>) -> usize = Scheduler::context;
    let _: fn(&Scheduler<C>) -> Statistics = Scheduler::statistics;
    let _: fn(&Scheduler<C>) -> bool = Scheduler::is_idle;
    let _: fn(&mut Scheduler<C>, Job<C>) = Scheduler::submit;
    let _: fn(&mut Scheduler<C>) -> Result<Vec<Outcome<C>>> = Scheduler::step;
}

fields!(Feed<'static> { sequence: &'static mut Sequence, tokens: &'static [u32], want: Want });
fields!(Guesses { checked: usize, accepted: usize });
fields!(Job<u8> { client: u8, boundaries: Vec<usize>, scores_prompt: bool });
fields!(Limits { memory: usize, batch: usize, prefixes: usize });
fields!(Statistics { running: usize, waiting: usize, prefixes: usize, preemptions: u64 });
fields!(Usage { pages: usize, states: usize, bytes: usize });
fields!(Options {
    threads: Option<usize>,
    exact: bool,
    kv_type: Option<KvType>,
    context: Option<usize>,
    device: Device,
    adapter: Option<Adapter>,
});
fields!(Sampling {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
    bias: Vec<(u32, f32)>,
    seed: Option<u64>,
});

/// Implements only the required methods.
struct Minimal;

impl Observer for Minimal {}

impl Client for Minimal {
    fn next_token(&mut self, _logits: &[f32]) -> Option<u32> {
        None
    }
}

/// Implements the provided methods too.
struct Complete;

impl Observer for Complete {
    fn matmul_input(&mut self, _tensor: &str, _expert: Option<usize>, _rows: &[f32]) {}

    fn stream(&mut self, _layers: usize, _rows: &[f32]) {}
}

impl Client for Complete {
    fn next_token(&mut self, _logits: &[f32]) -> Option<u32> {
        None
    }

    fn has_ended(&mut self) -> bool {
        true
    }

    fn prompt_token(&mut self, _token: u32, _logits: &[f32]) {}

    fn is_cancelled(&self) -> bool {
        true
    }
}

fn clients_can_be_trait_objects(_: &dyn Client) {}

fn errors(size: usize, kind: TensorType, name: fn() -> String, cause: packwise_gpu::Error) {
    let _: fn(packwise_arch::Error) -> Error = Error::Architecture;
    let _: fn(packwise_kernels::Error) -> Error = Error::Kernels;
    let _: fn(packwise_gpu::Error) -> Error = Error::Gpu;
    let _: fn(Box<Error>) -> Error = Error::Draft;
    let _ = [
        Error::GpuTensor { name: name(), cause },
        Error::GpuTooSmall { used: size },
        Error::BuiltWithoutGpu,
        Error::TensorType { name: name(), kind },
        Error::KvType { kind, head_dim: size },
        Error::Positions { asked: size, learned: size },
        Error::Context { tokens: size, context: size },
        Error::Token { token: 0_u32, vocabulary: size },
        Error::NoTokens,
        Error::NoLogits,
        Error::NoPredictor,
        Error::DraftVocabulary,
        Error::ForeignSequence,
        Error::Truncation { length: size, target: size },
    ];
}
