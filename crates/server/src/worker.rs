//! The thread that owns the models and steps their schedulers.

use std::collections::BTreeMap;
use std::sync::mpsc;

use packwise_engine::{Job, Scheduler};
use packwise_generation::Generation;
use tokio::sync::oneshot;

use crate::error::ApiError;
use crate::event::ChoiceSink;
use crate::metrics::ModelMetrics;

/// A model's index in the catalog.
pub(crate) type ModelId = usize;
pub(crate) type ModelScheduler = Scheduler<Generation<ChoiceSink>>;

struct ModelRunner {
    scheduler: ModelScheduler,
    metrics: ModelMetrics,
}

impl ModelRunner {
    fn step(&mut self) -> packwise_engine::Result<()> {
        // A step may be long, and the metrics should show the sequences that were just submitted.
        self.metrics.set_scheduler(self.scheduler.statistics());
        let ended = self.scheduler.step_in_parallel()?;
        self.metrics.set_cache(self.scheduler.model().usage());
        self.metrics.set_scheduler(self.scheduler.statistics());
        for outcome in ended {
            ChoiceSink::finish(Generation::finish(outcome), &self.metrics);
        }
        Ok(())
    }
}

type ModelRunners = BTreeMap<ModelId, ModelRunner>;
/// Something for the thread to do between steps.
type Command = Box<dyn FnOnce(&mut ModelRunners) + Send>;

/// A handle to the thread, which ends when this is dropped.
pub(crate) struct Worker(mpsc::Sender<Command>);

impl Worker {
    /// The receiver resolves when the thread has ended.
    pub fn start() -> std::io::Result<(Self, oneshot::Receiver<()>)> {
        let (sender, commands) = mpsc::channel();
        let (alive, ended) = oneshot::channel();
        std::thread::Builder::new().name("models".into()).spawn(move || {
            let _alive = alive;
            if let Err(error) = run(&commands) {
                tracing::error!("a model's step failed: {error}");
            }
        })?;
        Ok((Self(sender), ended))
    }

    pub fn add(&self, model: ModelId, scheduler: ModelScheduler, metrics: ModelMetrics) {
        self.send(move |runners| {
            runners.insert(model, ModelRunner { scheduler, metrics });
        });
    }

    pub fn submit(&self, model: ModelId, jobs: Vec<Job<Generation<ChoiceSink>>>) {
        self.with_scheduler(model, |scheduler| jobs.into_iter().for_each(|job| scheduler.submit(job)));
    }

    pub async fn embed(&self, model: ModelId, inputs: Vec<Vec<u32>>) -> Result<Vec<Vec<f32>>, ApiError> {
        let (sender, vectors) = oneshot::channel();
        self.with_scheduler(model, move |scheduler| {
            if !sender.is_closed() {
                let _ = sender.send(scheduler.model().embed(&inputs.iter().map(Vec::as_slice).collect::<Vec<_>>()));
            }
        });
        vectors.await.map_err(|_| ApiError::WorkerStopped)?.map_err(ApiError::Embedding)
    }

    fn with_scheduler(&self, model: ModelId, command: impl FnOnce(&mut ModelScheduler) + Send + 'static) {
        self.send(move |runners| {
            command(&mut runners.get_mut(&model).expect("a model is added before its use").scheduler)
        });
    }

    /// If the thread has ended, the command is dropped, which closes the channels that its request waits on.
    fn send(&self, command: impl FnOnce(&mut ModelRunners) + Send + 'static) {
        let _ = self.0.send(Box::new(command));
    }
}

fn run(commands: &mpsc::Receiver<Command>) -> packwise_engine::Result<()> {
    let mut runners = ModelRunners::new();
    loop {
        if runners.values().all(|runner| runner.scheduler.is_idle()) {
            let Ok(command) = commands.recv() else { return Ok(()) };
            command(&mut runners);
        }
        // Collected first, so that a steady stream of commands cannot keep the models from stepping.
        for command in commands.try_iter().collect::<Vec<_>>() {
            command(&mut runners);
        }
        for runner in runners.values_mut().filter(|runner| !runner.scheduler.is_idle()) {
            runner.step()?;
        }
    }
}
