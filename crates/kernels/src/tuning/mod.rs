//! Online autotuning: chooses the instruction set, kernel and prefetch pattern for each class of job by timing the jobs
//! themselves.
//!
//! Every configuration gives bit-identical results, so a model's first steps can alternate among them. That needs no
//! warm-up and no stored profile.

mod chooser;
mod config;
#[cfg(test)]
mod tests;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use self::chooser::{Chooser, Shape};
use self::config::Entry;
pub(crate) use self::config::{JobClass, KernelConfig};
use crate::isa_level::IsaLevel;
use crate::{Error, self_check};

pub(crate) const VARIABLE: &str = "PACKWISE_TUNING";
/// Jobs of fewer multiplications are too short to time.
const MIN_TIMED_WORK: usize = 1 << 17;
/// A trial takes about this many of a larger product's multiplications, so that a slow configuration costs only
/// milliseconds.
const SAMPLE_WORK: usize = 1 << 28;

/// The time since some fixed moment.
type Clock = fn() -> Duration;

fn system_clock() -> Duration {
    static START: OnceLock<Instant> = OnceLock::new();
    START.get_or_init(Instant::now).elapsed()
}

pub(crate) struct Tuner {
    /// The instruction sets to choose from, oldest first.
    levels: &'static [IsaLevel],
    /// If `None`, nothing is timed and no configuration changes.
    clock: Option<Clock>,
    classes: Vec<(JobClass, Chooser)>,
}

/// The configuration for one class's part of a job. If it is on trial, it adds up the time that the job's tasks take.
pub(crate) struct Trial {
    pub class: JobClass,
    pub config: KernelConfig,
    /// For the part of the job that the trial does not [take](Self::take).
    pub best: KernelConfig,
    shape: Shape,
    work: usize,
    taken: Option<usize>,
    clock: Option<Clock>,
    nanoseconds: AtomicU64,
}

impl Trial {
    /// Takes some of the job's `parts`, which each have `work` multiplications, and returns how many. A job that never
    /// calls this is taken whole.
    pub fn take(&mut self, parts: usize, work: usize) -> usize {
        if self.clock.is_none() {
            return parts;
        }
        let taken = self.taken.get_or_insert(0);
        let count = parts.min(SAMPLE_WORK.saturating_sub(*taken).div_ceil(work));
        *taken += count * work;
        count
    }

    pub fn run(&self, task: impl FnOnce()) {
        let start = self.clock.map(|clock| (clock, clock()));
        task();
        if let Some((clock, start)) = start {
            self.nanoseconds.fetch_add((clock() - start).as_nanos() as u64, Relaxed);
        }
    }
}

impl Tuner {
    pub fn new(levels: &'static [IsaLevel]) -> Self {
        // Bare WebAssembly has no clock.
        let clock = cfg!(not(target_family = "wasm")).then_some(system_clock as Clock);
        Self { levels, clock, classes: Vec::new() }
    }

    pub fn is_pinned(&self) -> bool {
        self.clock.is_none()
    }

    /// Stops all timing. The classes in `text`, which may be `off`, get the given configurations, and the others their
    /// defaults.
    pub fn pin(&mut self, text: &str) -> Result<(), Error> {
        let entries = text.split(|letter: char| letter == ',' || letter.is_whitespace());
        let mut classes = Vec::new();
        for text in entries.filter(|entry| !entry.is_empty() && !entry.eq_ignore_ascii_case("off")) {
            let refusal = |reason| Error::Tuning { entry: text.to_owned(), reason };
            let Entry(class, config) = Entry::parse(text).map_err(refusal)?;
            if !self_check::passes_self_check(config.level) {
                return Err(refusal("that instruction set failed its self-check"));
            }
            classes.retain(|(earlier, _)| *earlier != class);
            classes.push((class, Chooser::new(config)));
        }
        (self.classes, self.clock) = (classes, None);
        Ok(())
    }

    /// Stops all timing, with this configuration for one class.
    pub fn pin_one(&mut self, class: JobClass, config: KernelConfig) {
        (self.classes, self.clock) = (vec![(class, Chooser::new(config))], None);
    }

    /// The best configuration so far for each class that has run, as [`Self::pin`] takes them.
    pub fn choices(&self) -> Vec<String> {
        let mut choices: Vec<String> =
            self.classes.iter().map(|(class, chooser)| Entry(*class, chooser.best()).to_string()).collect();
        choices.sort();
        choices
    }

    fn chooser(&mut self, class: JobClass) -> &mut Chooser {
        let index = self.classes.iter().position(|(known, _)| *known == class).unwrap_or_else(|| {
            self.classes.push((class, Chooser::new(class.default_config(self.levels))));
            self.classes.len() - 1
        });
        &mut self.classes[index].1
    }

    pub fn best(&mut self, class: JobClass) -> KernelConfig {
        self.chooser(class).best()
    }

    /// `work` counts multiplications. Only jobs of one `shape` are compared with each other.
    pub fn begin(&mut self, class: JobClass, shape: Shape, work: usize) -> Trial {
        let (levels, clock) = (self.levels, self.clock.filter(|_| work >= MIN_TIMED_WORK));
        let chooser = self.chooser(class);
        let (config, is_timed) = match clock {
            Some(_) => chooser.next(shape, work as f64, |config| verified_neighbors(levels, class, config)),
            None => (chooser.best(), false),
        };
        let (best, clock) = (chooser.best(), clock.filter(|_| is_timed));
        Trial { class, config, best, shape, work, taken: None, clock, nanoseconds: AtomicU64::new(0) }
    }

    pub fn end(&mut self, trial: Trial) {
        let (levels, Trial { class, config, shape, work, taken, clock, nanoseconds, .. }) = (self.levels, trial);
        if clock.is_some() {
            let work = taken.unwrap_or(work);
            let seconds = nanoseconds.into_inner() as f64 * 1e-9;
            self.chooser(class)
                .record(config, shape, work as f64, seconds, |config| verified_neighbors(levels, class, config));
        }
    }
}

fn verified_neighbors(levels: &'static [IsaLevel], class: JobClass, config: KernelConfig) -> Vec<KernelConfig> {
    let mut neighbors = class.neighbors(levels, config);
    neighbors.retain(|rival| self_check::passes_self_check(rival.level));
    neighbors
}
