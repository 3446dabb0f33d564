//! Finds the fastest of several configurations from the times of real work.
//!
//! The best configuration so far is compared with one challenger at a time. They alternate on jobs of the same shape,
//! and each such pair gives a ratio of times, so a machine's drift cancels out and one disturbed job decides nothing.
//! When every challenger has been tried, the chooser waits long enough that the trials cost a small share of the time,
//! and then tries again. That corrects a choice made while the machine was busy or the file was still being read.

use std::collections::VecDeque;

use super::KernelConfig;

/// A challenger that is still undecided after this many pairs must have won most of them.
const MAX_PAIRS: usize = 15;
const WINS_NEEDED: usize = 11;
/// After `.0` pairs or more, a challenger whose median ratio is above `.1` has lost.
const EARLY_LOSS: [(usize, f64); 3] = [(2, 1.4), (4, 1.1), (8, 1.0)];
/// One that is this fast in each of its first pairs has won.
const EARLY_WIN: (usize, f64) = (5, 0.9);
/// The cooldown between rounds is this many times what the last round's trials lost, and at least this many seconds of
/// work.
const COOLDOWN_FACTOR: f64 = 200.0;
const MIN_COOLDOWN_SECONDS: f64 = 0.5;
/// Each round that changes nothing doubles the cooldown, up to this factor.
const MAX_BACKOFF: f64 = 16.0;
/// The most shapes that wait for the second sample of a pair.
const MAX_OPEN_PAIRS: usize = 16;

/// What makes two jobs comparable.
pub(super) type Shape = [usize; 2];

/// One timed job.
struct Sample {
    shape: Shape,
    by_challenger: bool,
    seconds_per_work: f64,
}

pub(super) struct Chooser {
    best: KernelConfig,
    /// The first is on trial.
    challengers: VecDeque<KernelConfig>,
    /// Every configuration that this round has queued.
    seen: Vec<KernelConfig>,
    /// Those that lost by far. Their kernel is not tried again in this round with another prefetch pattern.
    eliminated: Vec<KernelConfig>,
    unpaired: Vec<Sample>,
    /// The challenger's time over the best configuration's, for each pair.
    ratios: Vec<f64>,
    /// This round's trials: the seconds that they lost, and the work and seconds of the best configuration in them.
    lost_seconds: f64,
    best_work: f64,
    best_seconds: f64,
    backoff: f64,
    /// The work left until the next round.
    cooldown: f64,
}

impl Chooser {
    pub fn new(best: KernelConfig) -> Self {
        Self {
            best,
            challengers: VecDeque::new(),
            seen: Vec::new(),
            eliminated: Vec::new(),
            unpaired: Vec::new(),
            ratios: Vec::new(),
            lost_seconds: 0.0,
            best_work: 0.0,
            best_seconds: 0.0,
            backoff: 1.0,
            cooldown: 0.0,
        }
    }

    pub fn best(&self) -> KernelConfig {
        self.best
    }

    /// The configuration for a job, and whether its time is to be [recorded](Self::record). `neighbors` gives the
    /// configurations that differ from one in a single respect.
    pub fn next(
        &mut self,
        shape: Shape,
        work: f64,
        neighbors: impl Fn(KernelConfig) -> Vec<KernelConfig>,
    ) -> (KernelConfig, bool) {
        if self.challengers.is_empty() {
            self.cooldown -= work;
            if self.cooldown > 0.0 {
                return (self.best, false);
            }
            (self.seen, self.eliminated) = (vec![self.best], Vec::new());
            self.queue(neighbors(self.best));
        }
        let Some(&challenger) = self.challengers.front() else {
            self.cooldown = f64::INFINITY;
            return (self.best, false);
        };
        // They also alternate in going first, in case every other job of a shape is slower.
        let is_challengers_turn = match self.unpaired.iter().find(|sample| sample.shape == shape) {
            Some(sample) => !sample.by_challenger,
            None => self.ratios.len() % 2 == 1,
        };
        (if is_challengers_turn { challenger } else { self.best }, true)
    }

    pub fn record(
        &mut self,
        config: KernelConfig,
        shape: Shape,
        work: f64,
        seconds: f64,
        neighbors: impl Fn(KernelConfig) -> Vec<KernelConfig>,
    ) {
        let sample = Sample { shape, by_challenger: config != self.best, seconds_per_work: seconds.max(1e-9) / work };
        let Some(earlier) = self.unpaired.iter().position(|sample| sample.shape == shape) else {
            if self.unpaired.len() == MAX_OPEN_PAIRS {
                self.unpaired.remove(0);
            }
            self.unpaired.push(sample);
            return;
        };
        let earlier = self.unpaired.remove(earlier);
        let (challenger, best) = if sample.by_challenger { (sample, earlier) } else { (earlier, sample) };
        let ratio = challenger.seconds_per_work / best.seconds_per_work;
        self.ratios.push(ratio);
        self.best_work += work;
        self.best_seconds += best.seconds_per_work * work;
        // A job that was interrupted says nothing of what trials cost.
        self.lost_seconds += best.seconds_per_work * work * (ratio - 1.0).clamp(0.0, 3.0);
        if let Some(has_won) = self.verdict() {
            self.end_trial(has_won, neighbors);
        }
    }

    fn verdict(&mut self) -> Option<bool> {
        self.ratios.sort_by(f64::total_cmp);
        let (pairs, ratios) = (self.ratios.len(), &self.ratios);
        let median = ratios[(pairs - 1) / 2];
        if EARLY_LOSS.iter().any(|&(least_pairs, ratio)| pairs >= least_pairs && median > ratio) {
            let loser = self.challengers[0];
            if median > EARLY_LOSS[0].1 && !loser.same_kernel_as(self.best) {
                self.eliminated.push(loser);
            }
            return Some(false);
        }
        if pairs >= EARLY_WIN.0 && ratios[pairs - 1] < EARLY_WIN.1 {
            return Some(true);
        }
        (pairs == MAX_PAIRS).then(|| ratios[WINS_NEEDED - 1] < 1.0)
    }

    fn end_trial(&mut self, has_won: bool, neighbors: impl Fn(KernelConfig) -> Vec<KernelConfig>) {
        self.ratios.clear();
        self.unpaired.clear();
        if let Some(challenger) = self.challengers.pop_front().filter(|_| has_won) {
            (self.best, self.backoff) = (challenger, 1.0);
            self.queue(neighbors(challenger));
        }
        if self.challengers.is_empty() {
            let seconds = (COOLDOWN_FACTOR * self.lost_seconds).max(MIN_COOLDOWN_SECONDS) * self.backoff;
            self.cooldown = seconds * self.best_work / self.best_seconds;
            self.backoff = (2.0 * self.backoff).min(MAX_BACKOFF);
            (self.lost_seconds, self.best_work, self.best_seconds) = (0.0, 0.0, 0.0);
        }
    }

    fn queue(&mut self, configs: Vec<KernelConfig>) {
        for config in configs {
            if !self.seen.contains(&config) && !self.eliminated.iter().any(|&loser| loser.same_kernel_as(config)) {
                self.seen.push(config);
                self.challengers.push_back(config);
            }
        }
    }
}
