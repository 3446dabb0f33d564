//! The thread that owns the models and steps their schedulers.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, mpsc};

use packwise_engine::{Job, Scheduler};
use tokio::sync::oneshot;

use crate::error::ApiError;
use crate::generation::Generation;
use crate::metrics::{ModelMetrics, locked};

pub(crate) type ModelScheduler = Scheduler<Generation>;

struct Station {
    scheduler: ModelScheduler,
    metrics: Arc<Mutex<ModelMetrics>>,
}

type Stations = BTreeMap<usize, Station>;
/// Something to do between steps.
type Task = Box<dyn FnOnce(&mut Stations) + Send>;

pub(crate) struct Worker(mpsc::Sender<Task>);

impl Worker {
    /// The receiver resolves when the thread has ended. While the worker is held, only a fault ends it.
    pub fn start() -> std::io::Result<(Self, oneshot::Receiver<()>)> {
        let ((sender, tasks), (alive, ended)) = (mpsc::channel(), oneshot::channel());
        std::thread::Builder::new().name("models".into()).spawn(move || {
            let _alive = alive;
            work(&tasks)
        })?;
        Ok((Self(sender), ended))
    }

    pub fn add(&self, model: usize, scheduler: ModelScheduler, metrics: Arc<Mutex<ModelMetrics>>) {
        self.send(move |stations| drop(stations.insert(model, Station { scheduler, metrics })));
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

    fn with_scheduler(&self, model: usize, task: impl FnOnce(&mut ModelScheduler) + Send + 'static) {
        self.send(move |stations| {
            task(&mut stations.get_mut(&model).expect("a model is added before its use").scheduler)
        });
    }

    /// If the thread is gone, the task is dropped, and so are the channels on which its requests wait.
    fn send(&self, task: impl FnOnce(&mut Stations) + Send + 'static) {
        let _ = self.0.send(Box::new(task));
    }
}

fn work(tasks: &mpsc::Receiver<Task>) -> Option<()> {
    let mut stations = Stations::new();
    loop {
        if stations.values().all(|station| station.scheduler.is_idle()) {
            tasks.recv().ok()?(&mut stations);
        }
        // Only those that have come by now, or a stream of them could keep the models from stepping.
        for task in tasks.try_iter().collect::<Vec<_>>() {
            task(&mut stations);
        }
        for Station { scheduler, metrics } in stations.values_mut().filter(|station| !station.scheduler.is_idle()) {
            locked(metrics).scheduler = scheduler.statistics();
            let over = scheduler.step().ok()?;
            // A client that has its answer must find it counted.
            let mut counts = locked(metrics);
            (counts.scheduler, counts.cache) = (scheduler.statistics(), scheduler.model().usage());
            for (job, outcome) in over {
                let cached = job.cached_tokens();
                counts.count_guesses(job.draft_stats());
                job.client.finish(outcome, cached, &mut counts);
            }
        }
    }
}
