//! The thread that owns the models and steps their schedulers.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, mpsc};

use packwise_engine::{Job, Scheduler};
use tokio::sync::oneshot;

use crate::error::ApiError;
use crate::generation::Generation;
use crate::metrics::{ModelMetrics, locked};

pub(crate) type ModelScheduler = Scheduler<Generation>;

struct ModelRunner {
    scheduler: ModelScheduler,
    metrics: Arc<Mutex<ModelMetrics>>,
}

type ModelRunners = BTreeMap<usize, ModelRunner>;
/// Something to do between steps.
type Command = Box<dyn FnOnce(&mut ModelRunners) + Send>;

pub(crate) struct Worker(mpsc::Sender<Command>);

impl Worker {
    /// The receiver resolves when the thread has ended. While the worker is held, only a fault ends it.
    pub fn start() -> std::io::Result<(Self, oneshot::Receiver<()>)> {
        let ((sender, commands), (alive, ended)) = (mpsc::channel(), oneshot::channel());
        std::thread::Builder::new().name("models".into()).spawn(move || {
            let _alive = alive;
            work(&commands)
        })?;
        Ok((Self(sender), ended))
    }

    pub fn add(&self, model: usize, scheduler: ModelScheduler, metrics: Arc<Mutex<ModelMetrics>>) {
        self.send(move |runners| drop(runners.insert(model, ModelRunner { scheduler, metrics })));
    }

    pub fn submit(&self, model: usize, jobs: Vec<Job<Generation>>) {
        self.with_scheduler(model, |scheduler| jobs.into_iter().for_each(|job| scheduler.submit(job)));
    }

    pub async fn embed(&self, model: usize, texts: Vec<Vec<u32>>) -> Result<Vec<Vec<f32>>, ApiError> {
        let (sender, vectors) = oneshot::channel();
        self.with_scheduler(model, move |scheduler| {
            if !sender.is_closed() {
                let _ = sender.send(scheduler.model().embed(&texts.iter().map(Vec::as_slice).collect::<Vec<_>>()));
            }
        });
        vectors.await.map_err(ApiError::internal)?.map_err(|error| ApiError::invalid("input", error))
    }

    fn with_scheduler(&self, model: usize, command: impl FnOnce(&mut ModelScheduler) + Send + 'static) {
        self.send(move |runners| {
            command(&mut runners.get_mut(&model).expect("a model is added before its use").scheduler)
        });
    }

    /// If the thread is gone, the task is dropped, and so are the channels on which its requests wait.
    fn send(&self, command: impl FnOnce(&mut ModelRunners) + Send + 'static) {
        let _ = self.0.send(Box::new(command));
    }
}

fn work(commands: &mpsc::Receiver<Command>) -> Option<()> {
    let mut runners = ModelRunners::new();
    loop {
        if runners.values().all(|runner| runner.scheduler.is_idle()) {
            commands.recv().ok()?(&mut runners);
        }
        // Only those that have come by now, or a stream of them could keep the models from stepping.
        for command in commands.try_iter().collect::<Vec<_>>() {
            command(&mut runners);
        }
        for ModelRunner { scheduler, metrics } in runners.values_mut().filter(|runner| !runner.scheduler.is_idle()) {
            locked(metrics).scheduler = scheduler.statistics();
            let over = scheduler.step().ok()?;
            // A client that has its answer must find it counted.
            let mut counts = locked(metrics);
            (counts.scheduler, counts.cache) = (scheduler.statistics(), scheduler.model().usage());
            for (job, outcome) in over {
                let cached = job.cached_tokens();
                counts.count_guesses(job.guesses());
                job.client.finish(outcome, cached, &mut counts);
            }
        }
    }
}
